"""From hidden states to tokens and their log-probabilities, all on the device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from engine.draws import uniforms
from engine.execution.transfer import download, upload
from engine.kernels.interface import Kernels
from engine.request import Guide, TopLogprobs
from engine.step import Sampled, Seated

# What is known of each seat, as arrays, so that a step's settings take no loop over its rows.
SEAT = np.dtype(
    [
        ("filters", np.float64, 4),
        ("stream", np.uint64),
        ("prompt_length", np.int64),
        ("edited_until", np.int64),  # position in the completion
        ("top", np.int64),
        ("guided", np.bool_),
    ]
)
# Looking up a byte's eight tokens is five times as fast on a CPU as testing each bit.
BYTE_BANS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf)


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
        self._guides: dict[int, Guide] = {}
        self._threads = torch.get_num_threads()
        self._pool = ThreadPoolExecutor(self._threads)

    def seat(self, seated: Seated) -> None:
        self._seated[seated.seat] = seated
        p = seated.request.params
        filters = p.temperature, p.top_k, p.top_p, p.min_p
        until = np.iinfo(np.int64).max if p.penalised else p.min_tokens
        row = filters, seated.stream, len(seated.request.prompt), until, p.logprobs or 0
        self._table[seated.seat] = (*row, seated.request.guide is not None)
        self._guides.pop(seated.seat, None)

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
            # The forward pass is only queued, so a GPU runs it while the host works out these.
            masks = self._masks(seats[part]) if rows["guided"][part].any() else []
            slices.append(self._choose(hidden[part], numbers[part], edits, masks, top))
        ids, logprobs = (torch.cat(tensors) for tensors in zip(*slices, strict=True))
        self._last_tokens[upload(seats, np.int64, device)] = ids[:, 0].int()
        return _results(ids, logprobs, rows["top"])

    def score(self, hidden: Tensor, scores: np.ndarray) -> Callable[[], Sampled]:
        """`hidden` has a row for each distinct place of the step's scores, in order."""
        places, tokens, tops = scores.T
        rows, top, slices = np.unique(places, return_inverse=True)[1], int(tops.max()), []
        for first in range(0, len(hidden), self._slice_rows):
            logits = self._logits(hidden[first : first + self._slice_rows])
            part = slice(*rows.searchsorted([first, first + self._slice_rows]))
            at, ids = upload([rows[part] - first, tokens[part]], np.int64, logits.device)[..., None]
            if top:
                ids = torch.cat((ids, _best(logits, top)[at[:, 0]]), dim=1)
            slices.append((ids, logits[at, ids] - self._kernels.logsumexp(logits)[at]))
        ids, logprobs = (torch.cat(tensors) for tensors in zip(*slices, strict=True))
        return _results(ids, logprobs, tops)

    def assist(self, hidden: Tensor) -> None:
        """A tensor rank that does not draw still has its part of the logits to give."""
        for part in hidden.split(self._slice_rows):
            self._logits(part)

    def _masks(self, seats: np.ndarray) -> list[bytes | None]:
        def mask(seat: int) -> bytes | None:
            _, request, _, tokens = self._seated[seat]
            if request.guide is None:
                return b""
            guide = self._guides.get(seat) or self._guides.setdefault(seat, request.guide())
            return guide.allowed(tokens[len(request.prompt) :])

        shares = (share.tolist() for share in np.array_split(seats, self._threads))
        return [m for share in self._pool.map(lambda s: [*map(mask, s)], shares) for m in share]

    def _choose(
        self,
        hidden: Tensor,
        numbers: np.ndarray,
        edits: list[np.ndarray],
        masks: list[bytes | None],
        top: int,
    ) -> tuple[Tensor, Tensor]:
        """Each row's token and then its `top` best, with log-probabilities from the raw logits."""
        logits = self._logits(hidden)
        settings, steered = upload(numbers, np.float64, logits.device), _edited(logits, edits)
        normalisers = self._kernels.logsumexp(logits)[:, None]
        best = [_best(logits, top)] if top else []
        values = [logits.gather(1, ids) for ids in best]
        if masks:  # in place, since a token that is drawn was not masked
            steered += _bans(masks, logits)
        ids = self._kernels.sample(steered, settings)[:, None].long()
        chosen = logits.gather(1, ids)
        if masks:  # a row with no token left fails, like one whose logits are broken
            chosen.masked_fill_(steered.gather(1, ids).isneginf(), torch.nan)
        return torch.cat((ids, *best), dim=1), torch.cat((chosen, *values), dim=1) - normalisers


def _results(ids: Tensor, logprobs: Tensor, counts: np.ndarray) -> Callable[[], Sampled]:
    """Each row has its own token first, and then at least its count of the best."""
    wait = download([ids.T, logprobs.T])

    def collect() -> Sampled:
        (tokens, *top_ids), (chosen, *top_logprobs) = wait()
        tops: list[TopLogprobs | None] = [None] * len(tokens)
        for row in np.flatnonzero(counts).tolist():
            best = zip(top_ids[: counts[row]], top_logprobs, strict=False)
            tops[row] = [(token[row], logprob[row]) for token, logprob in best]
        return Sampled(tokens, chosen, tops)

    return collect


def _bans(masks: list[bytes | None], logits: Tensor) -> Tensor:
    """0 for an allowed token, else -inf. An empty mask allows every token, and None allows none."""
    size = -(-logits.shape[1] // 8)
    rows = (bytes(size) if mask is None else mask[:size].ljust(size, b"\xff") for mask in masks)
    packed = upload(np.frombuffer(bytearray().join(rows), np.uint8), np.uint8, logits.device)
    bans = upload(BYTE_BANS, np.float32, logits.device).index_select(0, packed.int())
    return bans.view(len(masks), -1)[:, : logits.shape[1]]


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
    if count == 1:
        return logits.argmax(1, keepdim=True)
    bits, count = logits.view(torch.int32), min(count, logits.shape[1])
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long() << 32
    return ordered.sub_(torch.arange(logits.shape[1], device=logits.device)).topk(count).indices
