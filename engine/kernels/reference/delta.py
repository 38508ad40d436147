"""The reference's Gated DeltaNet."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.interface import (
    DeltaNet,
)


def delta_step(x: Tensor, state: Tensor, delta: DeltaNet) -> Tensor:
    """One token of one sequence. It updates `state` in place."""
    heads = delta.heads
    history_size = (heads.taps - 1) * heads.channels
    history = state[:history_size].view(heads.taps - 1, heads.channels)
    matrices = state[history_size:].view(heads.values, heads.key_dim, heads.value_dim)
    channels, b, a = x.split([heads.channels, heads.values, heads.values])

    inputs = torch.cat((history, channels[None]))
    history.copy_(inputs[1:])
    mixed = F.silu((inputs * delta.convolution).sum(0))

    key_width = heads.keys * heads.key_dim
    qk = mixed[: 2 * key_width].view(2, heads.keys, 1, heads.key_dim)
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(heads.values // heads.keys, dim=1)
    v = mixed[2 * key_width :].view(heads.values, 1, heads.value_dim)

    matrices *= torch.exp(-delta.decay_rates * F.softplus(a + delta.dt_bias))[:, None, None]
    matrices += k.mT * (b.sigmoid()[:, None, None] * (v - k @ matrices))
    return (q * heads.key_dim**-0.5 @ matrices).flatten()
