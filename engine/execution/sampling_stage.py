"""Hands the last stage's hidden states to the sampler: for draws, for forks and for scores."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from engine.execution.draft_rounds import DraftRounds
from engine.execution.inputs import SamplerRows
from engine.execution.ranks import Ranks
from engine.execution.sampler import Sampler
from engine.execution.transfer import upload
from engine.step import KEPT, Sampled, Score, Step


class SamplingStage:
    def __init__(self, sampler: Sampler, ranks: Ranks, last_tokens: Tensor, blank: Tensor) -> None:
        """`blank` is one row of hidden state."""
        self._sampler = sampler
        self._ranks = ranks
        self._last_tokens = last_tokens
        self._kept = blank  # of a prompt's last position, for forks that start in a later step

    def run(
        self, step: Step, rows: SamplerRows, logits_indices: np.ndarray, hidden: Tensor | None
    ) -> Callable[[], Sampled]:
        """`hidden` has a row for each of `logits_indices`, unless the step had no forward pass."""
        hidden_at = functools.partial(self._select, hidden, logits_indices)
        is_sampling_rank = self._ranks.parallel.rank == 0
        waits = []
        if len(rows.slots):
            states = hidden_at(rows.token_indices)
            if is_sampling_rank:
                drafts = DraftRounds(step, rows.slots)
                waits.append(self._sampler.sample(states, rows.slots, rows.lengths, drafts))
            else:
                self._sampler.assist(states)
            self._ranks.share(self._last_tokens)
        if step.scores:
            token_indices, scores = _by_row(step.scores)
            states = hidden_at(token_indices)
            if is_sampling_rank:
                waits.append(self._sampler.score(states, scores))
            else:
                self._sampler.assist(states)
        if step.keep is not None:
            self._kept = hidden_at(np.array([step.keep]))
        return waits[0] if len(waits) == 1 else functools.partial(_joined, waits)

    def _select(
        self, hidden: Tensor | None, logits_indices: np.ndarray, token_indices: np.ndarray
    ) -> Tensor:
        """The hidden states of these tokens."""
        if hidden is not None and token_indices is logits_indices:  # without forks or scores
            return hidden
        table = self._kept if hidden is None else torch.cat((hidden, self._kept))
        kept_row = len(logits_indices)
        rows = np.where(token_indices == KEPT, kept_row, logits_indices.searchsorted(token_indices))
        return table[upload(rows, np.int64, table.device)]


def _by_row(scores: list[Score]) -> tuple[np.ndarray, np.ndarray]:
    """Neighbours with one token index share a row of logits.

    Returns each row's token index, and the scores with rows in place of token indices.
    """
    token_indices, next_tokens, tops = np.array(scores).T
    is_new = np.append(True, token_indices[1:] != token_indices[:-1])
    rows = is_new.cumsum() - 1
    return token_indices[is_new], np.column_stack((rows, next_tokens, tops))


def _joined(waits: list[Callable[[], Sampled]]) -> Sampled:
    parts = [wait() for wait in waits]
    return Sampled(
        tokens=np.concatenate([[], *(part.tokens for part in parts)]),
        logprobs=np.concatenate([[], *(part.logprobs for part in parts)]),
        top_logprobs=[top for part in parts for top in part.top_logprobs],
    )
