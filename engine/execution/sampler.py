"""From hidden states to tokens and their log-probabilities, all on the device."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.draws import uniforms
from engine.execution.draft_rounds import DraftRounds
from engine.execution.steering import Steering
from engine.execution.transfer import download, upload
from engine.kernels.interface import Kernels
from engine.request import TopLogprobs
from engine.step import NewRequest, Sampled

# What is known of each slot, as arrays, so that a step's settings take no loop over its rows.
SLOT = np.dtype(
    [
        ("filters", np.float64, 4),  # temperature, top_k, top_p, min_p
        ("stream", np.uint64),  # the key of its random numbers
        ("prompt_length", np.int64),
        ("top", np.int64),  # how many of the best tokens to report
    ]
)


class Draws(NamedTuple):
    """A row for each token that a step samples."""

    slots: np.ndarray
    positions: np.ndarray  # in the completion
    settings: np.ndarray  # as `Kernels.sample` takes them


class Sampler:
    def __init__(
        self,
        kernels: Kernels,
        logits: Callable[[Tensor], Tensor],
        steering: Steering,
        last_tokens: Tensor,
        slice_rows: int,
    ) -> None:
        self._kernels = kernels
        self._logits = logits
        self._steering = steering
        self._last_tokens = last_tokens
        self._slice_rows = slice_rows
        self._table = np.zeros(len(last_tokens), SLOT)

    def add_requests(self, new_requests: list[NewRequest]) -> None:
        self._steering.add_requests(new_requests)
        for slot, request, stream, _ in new_requests:
            p = request.params
            filters = p.temperature, p.top_k, p.top_p, p.min_p
            self._table[slot] = (filters, stream, len(request.prompt), p.logprobs or 0)

    def sample(
        self, hidden: Tensor, slots: np.ndarray, lengths: np.ndarray, drafts: DraftRounds
    ) -> Callable[[], Sampled]:
        """Samples the token after each slot's first `lengths`, and returns what waits for them.

        A length of 0 stands for that of the slot's prompt.
        """
        rows = self._table.take(slots)
        positions = np.maximum(lengths - rows["prompt_length"], 0)
        settings = np.column_stack((rows["filters"], uniforms(rows["stream"], positions)))
        draws = Draws(slots, positions, settings)
        top = int(rows["top"].max())
        slices = []
        # In slices, so that the logits of a whole step never exist at once.
        for first in range(0, len(slots), self._slice_rows):
            part = slice(first, first + self._slice_rows)
            slices.append(self._choose(hidden, draws, part, top, drafts))
        ids, logprobs = _joined(slices)
        tokens = ids[:, 0]
        # The next step takes its input ids from here, so it need not wait for the host to see them.
        # A slot with a draft is left with any of its tokens, and the host gives the right one.
        self._last_tokens[upload(slots, np.int64, ids.device)] = tokens.int()
        return _results(ids, logprobs, rows["top"])

    def score(self, hidden: Tensor, scores: np.ndarray) -> Callable[[], Sampled]:
        """Each score is a row of `hidden`, a token, and how many of the best to report.

        Their rows are in order.
        """
        rows, tokens, tops = scores.T
        top = int(tops.max())
        slices = []
        for first in range(0, len(hidden), self._slice_rows):
            logits = self._logits(hidden[first : first + self._slice_rows])
            part = slice(*rows.searchsorted([first, first + self._slice_rows]))
            pairs = upload([rows[part] - first, tokens[part]], np.int64, logits.device)
            at, ids = pairs[..., None]  # each a column
            if top:
                ids = torch.cat((ids, _best(logits, top)[at[:, 0]]), dim=1)
            slices.append((ids, logits[at, ids] - self._kernels.logsumexp(logits)[at]))
        ids, logprobs = _joined(slices)
        return _results(ids, logprobs, tops)

    def assist(self, hidden: Tensor) -> None:
        """A tensor rank that does not draw still has its part of the logits to give."""
        for part in hidden.split(self._slice_rows):
            self._logits(part)

    def _choose(
        self, hidden: Tensor, draws: Draws, part: slice, top: int, drafts: DraftRounds
    ) -> tuple[Tensor, Tensor]:
        """Each row's token and then its `top` best, with log-probabilities from the raw logits."""
        logits = self._logits(hidden[part])
        device = logits.device
        # Rows with penalties, `min_tokens` or a guide; usually there are none. Only those are
        # widened and drawn again, so that no row depends on its neighbours.
        edited = self._steering.rows_to_edit(draws.slots[part], draws.positions[part])
        settings = draws.settings[part].copy()
        settings[edited, 0] = 0  # temperature: their first pass is only for the normaliser
        tokens, normalisers = self._kernels.sample(logits, upload(settings, np.float64, device))
        for rows in drafts.rounds(part.start + edited):
            at = upload(rows - part.start, np.int64, device)
            slots = draws.slots[rows]
            steered = self._steering.edit(logits[at], slots, draws.positions[rows], drafts.accepted)
            drawn = self._kernels.draw(steered, upload(draws.settings[rows], np.float64, device))
            # A row with no token left fails, like one whose logits are broken.
            none_left = steered.gather(1, drawn[:, None].long())[:, 0].isneginf()
            own_normalisers = normalisers[at].masked_fill(none_left, torch.nan)
            tokens[at] = drawn
            normalisers[at] = own_normalisers
            self._steering.count(slots, drawn.long())
            drafts.check(rows, drawn, own_normalisers)
        ids = tokens[:, None].long()
        if top:
            ids = torch.cat((ids, _best(logits, top)), dim=1)
        return ids, logits.gather(1, ids) - normalisers[:, None]


def _joined(slices: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    if len(slices) == 1:
        return slices[0]
    return torch.cat([ids for ids, _ in slices]), torch.cat([values for _, values in slices])


def _results(ids: Tensor, logprobs: Tensor, counts: np.ndarray) -> Callable[[], Sampled]:
    """Each row has its own token first, and then at least its count of the best."""
    wait = download([ids, logprobs])

    def collect() -> Sampled:
        all_ids, all_logprobs = wait()
        tops: list[TopLogprobs | None] = [None] * len(counts)
        for row in np.flatnonzero(counts).tolist():
            best = row, slice(1, 1 + counts[row])
            tops[row] = list(zip(all_ids[best].tolist(), all_logprobs[best].tolist(), strict=True))
        return Sampled(all_ids[:, 0], all_logprobs[:, 0], tops)

    return collect


def _best(logits: Tensor, count: int) -> Tensor:
    """The best tokens. Ties go to the lower id: `topk` alone would order them by its `k`."""
    if count == 1:
        return logits.argmax(1, keepdim=True)
    # Each token gets a distinct integer: its logit's bits, in the floats' order, and then its id.
    bits = logits.float().view(torch.int32)
    keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long() << 32
    keys -= torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(min(count, logits.shape[1])).indices
