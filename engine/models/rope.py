"""The table of rotary angles."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def rope_angles(config: Any, head_dim: int, positions: int) -> Tensor:
    """float32 [position, cosines then sines]."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        frequencies, gain = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim), 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    # The product is rounded to float32, as in training. Cosine and sine are taken in float64 so
    # that the table's bits do not follow torch's float32 approximations.
    angles = (torch.arange(positions).float()[:, None] * frequencies).double()
    return torch.cat([(wave(angles) * gain).float() for wave in (torch.cos, torch.sin)], dim=1)
