"""Extends a cache hit into the block in which a prompt parts from its neighbours.

Only whole blocks can be shared, which leaves each row half a block of its prefix to compute. Where
a row has few tokens of its own, that is much of its work. So it starts from a copy of that block.
"""

from engine.config import Limits
from engine.scheduling.cache_manager import CacheManager, Prefix
from engine.scheduling.sequence import Sequence

LEAST_SAVING = 3  # tokens. Fewer do not repay the copy


class PartialHits:
    """Requests come sorted by prefix, so one donor at a time serves nearly all of them."""

    def __init__(self, caches: CacheManager, limits: Limits) -> None:
        self._caches = caches
        self._block_size = limits.block_size
        self._step_tokens = limits.max_num_batched_tokens
        self._possible = all(kind.keeps_prefixes for kind in caches.kinds)
        self._donor: Sequence | None = None  # the last to start from whole blocks alone
        self._deferred_tokens = 0  # of the sequences that wait for this step's end

    def extend(self, sequence: Sequence, hit: Prefix) -> Prefix:
        """The hit, or a longer one whose last block is to be copied."""
        donor = self._donor
        if not self._possible or donor is None or not hit.length:
            return hit
        saving = self._tokens_in_common(sequence, donor, hit.length)
        if saving < LEAST_SAVING:
            return hit
        blocks = hit.length // self._block_size + 1
        longer = self._caches.lookup(donor.block_hashes[:blocks])
        if longer.length <= hit.length:  # the donor's block is not full, or has been evicted
            return hit
        if self._caches.still_computing(longer) and not self._can_defer(sequence):
            return hit
        return Prefix(hit.length + saving, longer.tables)

    def started(self, sequence: Sequence, hit: Prefix, deferred: bool) -> None:
        if hit.length % self._block_size == 0:
            self._donor = sequence
        if deferred:
            self._deferred_tokens += sequence.length - hit.length

    def end_step(self) -> None:
        self._deferred_tokens = 0

    def _tokens_in_common(self, sequence: Sequence, donor: Sequence, start: int) -> int:
        """In the block that begins at `start`, provided that all before it is the same."""
        index = start // self._block_size
        if donor.block_hashes[index - 1 : index] != [sequence.block_hashes[index - 1]]:
            return 0
        if sequence.request.images or donor.request.images:  # equal tokens can be different images
            return 0
        end = min(start + self._block_size - 1, sequence.max_hit_length, len(donor.tokens))
        for position in range(start, end):
            if sequence.tokens[position] != donor.tokens[position]:
                return position - start
        return end - start

    def _can_defer(self, sequence: Sequence) -> bool:
        """Whether it may wait a step for its copy, while those behind it use the budget."""
        if len(sequence.siblings.unstarted) > 1:  # its forks would hold up the queue meanwhile
            return False
        return self._deferred_tokens < self._step_tokens
