"""From hidden states to tokens and their log-probabilities, all on the device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from engine.draws import uniforms
from engine.execution.transfer import download, upload
from engine.kernels.interface import Kernels
from engine.request import TopLogprobs
from engine.step import Sampled, Seated

# What is known of each seat, as arrays, so that a step's settings take no loop over its rows.
SEAT = np.dtype(
    [
        ("filters", np.float64, 4),
        ("stream", np.uint64),
        ("prompt_length", np.int64),
        ("edited_until", np.int64),  # position in the completion
        ("top", np.int64),
    ]
)


class Sampler:
    def __init__(
        self,
        kernels: Kernels,
        logits: Callable[[Tensor], Tensor],
        last_tokens: Tensor,
        slice_rows: int,
    ) -> None:
        self._last_tokens = last_tokens
        self._kernels = kernels
        self._logits = logits
        self._slice_rows = slice_rows
        self._table = np.zeros(len(last_tokens), SEAT)
        self._seated: dict[int, Seated] = {}

    def seat(self, seated: Seated) -> None:
        self._seated[seated.seat] = seated
        p = seated.request.params
        filters = p.temperature, p.top_k, p.top_p, p.min_p
        until = np.iinfo(np.int64).max if p.penalised else p.min_tokens
        row = filters, seated.stream, len(seated.request.prompt), until, p.logprobs or 0
        self._table[seated.seat] = row

    def draw(self, hidden: Tensor, seats: np.ndarray, lengths: np.ndarray) -> Callable[[], Sampled]:
        """Samples the token after each seat's first `lengths`, and returns what waits for them."""
        device, rows = self._kernels.device, self._table.take(seats)
        positions = lengths - rows["prompt_length"]
        numbers = np.column_stack((rows["filters"], uniforms(rows["stream"], positions)))
        top, slices = int(rows["top"].max()), []
        # In slices, so that the logits of a whole step never exist at once.
        for first in range(0, len(seats), self._slice_rows):
            part = slice(first, min(first + self._slice_rows, len(seats)))
            edited = np.flatnonzero(positions[part] < rows["edited_until"][part]).tolist()
            edits = [
                _edits(i, self._seated[seats[first + i]], positions[first + i]) for i in edited
            ]
            slices.append(self._choose(hidden[part], numbers[part], edits, top))
        ids, logprobs = (torch.cat(tensors) for tensors in zip(*slices, strict=True))
        self._last_tokens[upload(seats, np.int64, device)] = ids[:, 0].int()
        wait = download([ids.T, logprobs.T])

        def collect() -> Sampled:
            (tokens, *top_ids), (chosen, *top_logprobs) = wait()
            tops: list[TopLogprobs | None] = [None] * len(tokens)
            for row in np.flatnonzero(rows["top"]).tolist():
                best = zip(top_ids[: rows["top"][row]], top_logprobs, strict=False)
                tops[row] = [(token[row], logprob[row]) for token, logprob in best]
            return Sampled(tokens, chosen, tops)

        return collect

    def assist(self, hidden: Tensor) -> None:
        """A tensor rank that does not draw still has its part of the logits to give."""
        for part in hidden.split(self._slice_rows):
            self._logits(part)

    def _choose(
        self, hidden: Tensor, numbers: np.ndarray, edits: list[np.ndarray], top: int
    ) -> tuple[Tensor, Tensor]:
        """Each row's token and then its `top` best, with log-probabilities from the raw logits."""
        logits = self._logits(hidden)
        settings = upload(numbers, np.float64, logits.device)
        ids = self._kernels.sample(_edited(logits, edits), settings)[:, None].long()
        if top:
            ids = torch.cat((ids, _best(logits, min(top, logits.shape[1]))), dim=1)
        return ids, logits.gather(1, ids) - self._kernels.logsumexp(logits)[:, None]


def _edits(row: int, seated: Seated, position: int) -> np.ndarray:
    """Penalties and `min_tokens`, as four arrays: row, token, factor, and what to subtract."""
    params = seated.request.params
    history = np.array(seated.tokens if params.penalised else [], np.int64)
    banned = np.array(params.stop_token_ids if position < params.min_tokens else [], np.int64)
    tokens, index = np.unique(np.concatenate((banned, history)), return_inverse=True)
    counts = np.bincount(index[len(banned) + len(seated.request.prompt) :], minlength=len(tokens))
    offsets = counts * float(params.frequency_penalty) + (counts > 0) * params.presence_penalty
    offsets[index[: len(banned)]] = np.inf
    return np.stack(np.broadcast_arrays(row, tokens, params.repetition_penalty, offsets))


def _edited(logits: Tensor, edits: list[np.ndarray]) -> Tensor:
    """Each operation here rounds once, alike in any batch."""
    if not edits:
        return logits
    rows, tokens, factors, offsets = upload(np.hstack(edits), np.float64, logits.device)
    where, factors = (rows.long(), tokens.long()), factors.float()
    old = logits[where]
    new = torch.where(old > 0, old / factors, old * factors) - offsets.float()
    return logits.index_put(where, new)


def _best(logits: Tensor, count: int) -> Tensor:
    """The best tokens. Ties go to the lower id: `topk` alone would order them by its `k`."""
    bits = logits.view(torch.int32)
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long() << 32
    return ordered.sub_(torch.arange(logits.shape[1], device=logits.device)).topk(count).indices
