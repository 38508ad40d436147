"""What distinguishes one decoder from another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Spec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied_head: bool
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


@dataclass(frozen=True)
class Family:
    """Maps an architecture's Transformers config and weight names onto the decoder."""

    architecture: str
    spec: Callable[[Any], Spec]
    modules: Mapping[str, str]  # the decoder's name for a module -> the checkpoint's
