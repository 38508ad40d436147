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
    windows: tuple[int | None, ...]  # for each layer, the positions that a token sees
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @property
    def layer_weights(self) -> int:
        """In the matrices of one layer."""
        heads = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden_size * (heads + 3 * self.intermediate_size)

    @property
    def weights(self) -> int:
        tables = (1 if self.tied_head else 2) * self.vocab_size * self.hidden_size
        return self.layers * self.layer_weights + tables


@dataclass(frozen=True)
class Family:
    """Maps an architecture's Transformers config and weight names onto the decoder."""

    architecture: str
    spec: Callable[[Any], Spec]
    modules: Mapping[str, str]  # the decoder's name for a module -> the checkpoint's
