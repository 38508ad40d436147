"""From logits to tokens and their log-probabilities, all on the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.draws import uniforms
from engine.execution.inputs import upload
from engine.kernels.interface import Kernels
from engine.step import Draw


class Choices(NamedTuple):
    tokens: Tensor
    logprobs: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor


def choose(kernels: Kernels, logits: Tensor, draws: list[Draw], top: int) -> Choices:
    """Log-probabilities come from the raw logits, whatever the settings do to the choice."""
    settings = np.empty((len(draws), 5))
    params = (draw.request.params for draw in draws)
    settings[:, :4] = [(p.temperature, p.top_k, p.top_p, p.min_p) for p in params]
    settings[:, 4] = uniforms([draw.stream for draw in draws], [draw.position for draw in draws])
    tokens = kernels.sample(_adjust(logits, draws), upload(settings, np.float64, logits.device))
    ids = torch.cat((tokens[:, None].long(), _best(logits, top)), dim=1)
    logprobs = logits.gather(1, ids) - kernels.logsumexp(logits)[:, None]
    return Choices(tokens, logprobs[:, 0], ids[:, 1:], logprobs[:, 1:])


def _adjust(logits: Tensor, draws: list[Draw]) -> Tensor:
    """Applies penalties and `min_tokens`. Each operation rounds once, alike in any batch."""
    edits = [
        _edits(row, draw)
        for row, draw in enumerate(draws)
        if draw.request.params.penalised or draw.position < draw.request.params.min_tokens
    ]
    if not edits:
        return logits
    rows, tokens, factors, offsets = upload(np.hstack(edits), np.float64, logits.device)
    where, factors = (rows.long(), tokens.long()), factors.float()
    old = logits[where]
    new = torch.where(old > 0, old / factors, old * factors) - offsets.float()
    return logits.index_put(where, new)


def _edits(row: int, draw: Draw) -> np.ndarray:
    """Four arrays: the row, a token, its repetition factor, and what to subtract."""
    params = draw.request.params
    history = np.array(draw.tokens if params.penalised else [], np.int64)
    banned = np.array(params.stop_token_ids if draw.position < params.min_tokens else [], np.int64)
    tokens, index = np.unique(np.concatenate((banned, history)), return_inverse=True)
    counts = np.bincount(index[len(banned) + len(draw.request.prompt) :], minlength=len(tokens))
    offsets = counts * float(params.frequency_penalty) + (counts > 0) * params.presence_penalty
    offsets[index[: len(banned)]] = np.inf
    return np.stack(np.broadcast_arrays(row, tokens, params.repetition_penalty, offsets))


def _best(logits: Tensor, count: int) -> Tensor:
    """The best tokens. Ties go to the lower id: `topk` alone would order them by its `k`."""
    if count == 0:
        return logits.new_empty((len(logits), 0), dtype=torch.int64)
    bits = logits.view(torch.int32)
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long() << 32
    return ordered.sub_(torch.arange(logits.shape[1], device=logits.device)).topk(count).indices
