"""Tables of rotary angles, and the order of a head's dimensions that suits them.

The kernels turn dimension i with the one half a head on. Any other scheme becomes that one when
queries and keys are permuted alike, which changes no score. What is not rotary turns by 0.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.models.spec import Spec


def rope_angles(config: Any, spec: Spec, kind: str | None, positions: int) -> Tensor:
    """float32 [position, cosines then sines]. `kind` names one of several kinds of layer."""
    size, rope = _rotary_size(spec), getattr(config, "rope_parameters", None) or {}
    rope = rope[kind] if kind else rope
    if rope.get("rope_type", "default") == "default":
        frequencies, gain = 1 / rope.get("rope_theta", 1) ** (torch.arange(0, size, 2) / size), 1.0
    else:
        initialise = ROPE_INIT_FUNCTIONS[rope["rope_type"]]
        frequencies, gain = initialise(config, seq_len=positions, layer_type=kind)
    # The product is rounded to float32, as in training. Cosine and sine are taken in float64 so
    # that the table's bits do not follow torch's float32 approximations.
    angles = (torch.arange(positions).float()[:, None] * frequencies).double()
    rest = (0, (spec.head_dim - size) // 2)
    waves = F.pad(angles.cos() * gain, rest, value=1), F.pad(angles.sin() * gain, rest)
    return torch.cat([wave.float() for wave in waves], dim=1)


def head_order(spec: Spec) -> list[int]:
    size, every = _rotary_size(spec), list(range(spec.head_dim))
    turned, rest = every[:size], every[size:]
    if spec.interleaved_rotary:
        turned = turned[::2] + turned[1::2]
    half = len(rest) // 2
    return turned[: size // 2] + rest[:half] + turned[size // 2 :] + rest[half:]


def _rotary_size(spec: Spec) -> int:
    return int(spec.head_dim * spec.rotary_share)
