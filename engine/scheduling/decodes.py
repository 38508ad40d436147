"""The sequences that have caught up, and compute one token a step.

They are most of a step, so what a step needs of them is kept in arrays, by slot. A sequence's own
`length` and `computed` stand still meanwhile, until `remove`.
"""

from array import array
from typing import NamedTuple

import numpy as np

from engine.config import Limits
from engine.scheduling.sequence import Sequence


class Recipients(NamedTuple):
    """Who gets each token that a step samples. Their slots may change hands before it ends."""

    sequences: np.ndarray
    request_ids: np.ndarray
    samples: np.ndarray
    is_last: np.ndarray  # the sequence has no room for another token


class Decodes:
    def __init__(self, limits: Limits) -> None:
        slots = limits.max_num_seqs
        self._block_size = limits.block_size
        self._pipelined = limits.stages > 1
        self._sequences = np.empty(slots, object)
        self._request_ids = np.empty(slots, object)
        self._samples = np.zeros(slots, np.int32)
        self._admissions = np.zeros(slots, np.int64)  # lower is older
        self._lengths = np.zeros(slots, np.int32)
        self._max_lengths = np.zeros(slots, np.int32)  # 0 in a slot that does not decode
        self._waits_for_host = np.zeros(slots, np.bool_)  # to have its last token
        # The token may still be in flight, so it goes by reference, as ~slot: `Sampler.sample`
        # leaves it in `last_tokens[slot]` on the device, and `InputBatch.batches` reads it there.
        self._last_tokens = np.zeros(slots, np.int32)

    def add(self, sequence: Sequence) -> None:
        slot = sequence.slot
        self._sequences[slot] = sequence
        self._request_ids[slot] = sequence.request.id
        self._samples[slot] = sequence.sample
        self._admissions[slot] = sequence.admission
        self._lengths[slot] = sequence.length
        self._max_lengths[slot] = sequence.max_length
        self._last_tokens[slot] = ~slot
        # With pp > 1 the last stage samples, so a token reaches the first through the host.
        self._waits_for_host[slot] = sequence.needs_history or self._pipelined

    def remove(self, sequence: Sequence) -> None:
        slot = sequence.slot
        sequence.length = self._lengths.item(slot)
        sequence.computed = sequence.length - 1
        self._max_lengths[slot] = 0
        self._sequences[slot] = None

    def ready(self) -> np.ndarray:
        """The slots that can compute a token now, oldest first."""
        is_ready = self._lengths < self._max_lengths
        waiting = np.flatnonzero(is_ready & self._waits_for_host)
        if len(waiting):
            on_host = [len(sequence.tokens) for sequence in self._sequences[waiting]]
            is_ready[waiting] = self._lengths[waiting] == on_host
        slots = np.flatnonzero(is_ready)
        return slots[self._admissions[slots].argsort()]

    def starting_a_block(self, slots: np.ndarray) -> list[Sequence]:
        """Those whose next token to compute is the first of a block."""
        positions = self._lengths[slots] - 1
        return self._sequences[slots[positions % self._block_size == 0]].tolist()

    def advance(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each one's last token and its position, and counts the token after that."""
        lengths = self._lengths[slots]
        self._lengths[slots] = lengths + 1
        if self._pipelined:
            tokens = np.array([sequence.tokens[-1] for sequence in self._sequences[slots]])
        else:
            tokens = self._last_tokens[slots]
            self._last_tokens[slots] = ~slots
        return tokens, lengths - 1

    def skip_to(self, sequence: Sequence, length: int, last_token: int) -> None:
        """After a draft, only the host knows how far it has got, and with which token."""
        self._lengths[sequence.slot] = length
        self._last_tokens[sequence.slot] = last_token

    def sequences(self, slots: "array[int]") -> list[Sequence]:
        return self._sequences.take(slots).tolist()

    def recipients(self, slots: np.ndarray) -> Recipients:
        is_last = self._lengths[slots] == self._max_lengths[slots]
        return Recipients(
            self._sequences[slots], self._request_ids[slots], self._samples[slots], is_last
        )
