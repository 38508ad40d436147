"""Edits to a row's logits before its draw: penalties, biases, `min_tokens` and a guide's mask."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from engine.execution.transfer import upload
from engine.kernels.interface import Kernels
from engine.request import GrammarMatcher
from engine.sizes import cdiv
from engine.step import NewRequest, integers

SLOT = np.dtype(
    [
        ("penalties", np.float64, 3),
        ("penalised", np.bool_),
        ("biased", np.bool_),
        ("guided", np.bool_),
        ("stops_from", np.int64),  # position in the completion
    ],
    align=True,
)
# Looking up a byte's eight tokens is five times as fast on a CPU as testing each bit.
BYTE_BANS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf)

Accepted = Mapping[int, list[int]]  # by slot: draft tokens of this step, which the host lacks yet


class Steering:
    def __init__(self, kernels: Kernels, slots: int, vocab_size: int) -> None:
        self._kernels = kernels
        self._device = kernels.device
        self._table = np.zeros(slots, SLOT)
        self._requests: dict[int, NewRequest] = {}
        self._guides: dict[int, GrammarMatcher] = {}
        self._threads = torch.get_num_threads()
        self._pool = ThreadPoolExecutor(self._threads)
        # As `Kernels.penalise` takes them: 2 for each time in the completion, 1 if in the prompt.
        # They stay on the device, so that a penalised sample need not wait for its last token to
        # reach the host. A CPU pays only for rows that it uses.
        self.counts = torch.empty((slots, vocab_size), dtype=torch.int32, device=kernels.device)

    def add_requests(self, new_requests: list[NewRequest]) -> None:
        for new in new_requests:
            p = new.request.params
            penalties = p.repetition_penalty, p.presence_penalty, p.frequency_penalty
            guided = new.request.guide is not None
            stops_from = p.min_tokens if p.stop_token_ids else 0
            self._table[new.slot] = (penalties, p.penalised, bool(p.logit_bias), guided, stops_from)
            self._requests[new.slot] = new
            self._guides.pop(new.slot, None)
        if penalised := [new for new in new_requests if new.request.params.penalised]:
            self.counts.index_fill_(0, self._upload([new.slot for new in penalised]), 0)
            slots, tokens, counts = self._upload(np.hstack([*map(_history_counts, penalised)]))
            self.counts[slots, tokens] = counts.int()

    def rows_to_edit(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        rows = self._table.take(slots)
        always = rows["penalised"] | rows["biased"] | rows["guided"]
        return np.flatnonzero(always | (positions < rows["stops_from"]))

    def edit(
        self, logits: Tensor, slots: np.ndarray, positions: np.ndarray, accepted: Accepted
    ) -> Tensor:
        """The logits in float32. It may overwrite them."""
        rows = self._table.take(slots)
        if rows["penalised"].any():  # the others' penalties change nothing, whatever their counts
            penalties = upload(rows["penalties"], np.float64, self._device)
            logits = self._kernels.penalise(logits, self.counts, self._upload(slots), penalties)
        logits = logits.float()
        if rows["biased"].any():
            self._add_biases(logits, slots)
        too_early = np.flatnonzero(positions < rows["stops_from"]).tolist()
        banned = [(row, token) for row in too_early for token in self._stop_tokens(slots[row])]
        if banned:
            places = [row * logits.shape[1] + token for row, token in banned]
            logits.view(-1).index_fill_(0, self._upload(places), -torch.inf)
        if rows["guided"].any():
            # The forward pass is only queued, so a GPU runs it while the host works out these.
            logits += _bans(self._masks(slots, accepted), logits)
        return logits

    def count(self, slots: np.ndarray, tokens: Tensor) -> None:
        """Notes the token that each slot has just drawn."""
        penalised = np.flatnonzero(self._table["penalised"][slots])
        if len(penalised):
            rows, own_slots = self._upload([penalised, slots[penalised]])
            self.counts[own_slots, tokens[rows]] += 2

    def _add_biases(self, logits: Tensor, slots: np.ndarray) -> None:
        places = []
        biases = []
        for row, slot in enumerate(slots.tolist()):
            for token, bias in self._requests[slot].request.params.logit_bias:
                places.append(row * logits.shape[1] + token)
                biases.append(bias)
        logits.view(-1)[self._upload(places)] += upload(biases, np.float32, self._device)

    def _stop_tokens(self, slot: int) -> tuple[int, ...]:
        return self._requests[slot].request.params.stop_token_ids

    def _masks(self, slots: np.ndarray, accepted: Accepted) -> list[bytes | None]:
        def mask(slot: int) -> bytes | None:
            _, request, _, tokens = self._requests[slot]
            if request.guide is None:
                return b""
            guide = self._guides.get(slot) or self._guides.setdefault(slot, request.guide())
            return guide.allowed(tokens[len(request.prompt) :] + integers(accepted.get(slot, ())))

        def masks(share: np.ndarray) -> list[bytes | None]:
            return [mask(slot) for slot in share.tolist()]

        shares = np.array_split(slots, self._threads)
        return list(chain.from_iterable(self._pool.map(masks, shares)))

    def _upload(self, indexes: list | np.ndarray) -> Tensor:
        return upload(indexes, np.int64, self._device)


def _history_counts(new: NewRequest) -> np.ndarray:
    """Three arrays: the slot, each token that the sample has so far, and its count."""
    tokens, index = np.unique(np.array(new.tokens), return_inverse=True)
    prompt_length = len(new.request.prompt)
    counts = 2 * np.bincount(index[prompt_length:], minlength=len(tokens))
    counts[index[:prompt_length]] |= 1
    return np.stack((np.full(len(tokens), new.slot), tokens, counts))


def _bans(masks: list[bytes | None], logits: Tensor) -> Tensor:
    """0 for an allowed token, else -inf. An empty mask allows every token, and None allows none."""
    size = cdiv(logits.shape[1], 8)
    rows = (bytes(size) if mask is None else mask[:size].ljust(size, b"\xff") for mask in masks)
    packed = upload(np.frombuffer(bytearray().join(rows), np.uint8), np.uint8, logits.device)
    bans = upload(BYTE_BANS, np.float32, logits.device).index_select(0, packed.int())
    return bans.view(len(masks), -1)[:, : logits.shape[1]]
