"""The reference's attention: how a batch is cut into calls, and one such call."""

from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.interface import (
    Batch,
)

GATHERED_KEYS = 1 << 16  # most cache entries copied for one attention call
SCORES = 1 << 20  # and most for each head


def last_seen_by_token(batch: Batch) -> Tensor:
    return batch.positions if batch.last_seen is None else batch.last_seen


def rectangles(batch: Batch) -> Iterator[tuple[Tensor, int]]:
    """Token indexes [sequences, queries] of equally long chunks, and a length that covers them.

    Decodes of similar length go in one call, which is what makes this usable on a GPU.
    """
    ends = batch.plan[0].tolist()
    positions = last_seen_by_token(batch).tolist()
    alike = defaultdict(list)
    for start, end in zip([0, *ends], ends, strict=False):
        step = max(1, SCORES // (positions[end - 1] + 1))
        for first in range(start, end, step):
            rows = range(first, min(end, first + step))
            alike[len(rows), positions[rows[-1]].bit_length()].append(rows)
    for (count, _), chunks in alike.items():
        length = max(positions[rows[-1]] for rows in chunks) + 1
        most = max(1, min(GATHERED_KEYS, SCORES // count) // length)
        for part in torch.tensor(chunks, device=batch.positions.device).split(most):
            yield part, length


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    scale: float,
    soft_cap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Each is [sequences, heads, tokens, width]."""
    if not soft_cap and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q.float() @ k.mT * scale
    if soft_cap:
        scores = torch.tanh(scores / soft_cap) * soft_cap
    scores = scores.masked_fill(~mask, -torch.inf)
    normalisers = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        normalisers = normalisers.logaddexp(sinks[:, None, None])
    return ((scores - normalisers).exp() @ v).to(q.dtype)
