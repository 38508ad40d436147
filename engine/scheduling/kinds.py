"""The kinds of cache. Each says which blocks a sequence needs, and how a prefix of it is shared."""

import itertools
from abc import ABC, abstractmethod

from engine.caches import CacheGroup, KvCache
from engine.config import Limits
from engine.scheduling.blocks import BlockPool, SlabPool, make_pool
from engine.scheduling.sequence import Sequence, Table
from engine.sizes import cdiv


class Kind(ABC):
    """The first `length` tokens of a sequence are a prefix, which has a table of its own."""

    keeps_prefixes: bool  # whether a running sequence still has the blocks of all its prefixes
    grows: bool  # whether decoding takes more blocks

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool = pool
        self.block_size = block_size

    @abstractmethod
    def cached_prefixes(self, block_hashes: list[bytes]) -> set[int]:
        """The lengths, in blocks, of those that are hits."""

    @abstractmethod
    def lookup(self, block_hashes: list[bytes]) -> Table:
        """The table of a prefix that is a hit."""

    @abstractmethod
    def share(self, prefix: Table, length: int) -> tuple[Table, int | None]:
        """The blocks that a sequence can share with a prefix, and any that it needs a copy of."""

    @abstractmethod
    def initial_end(self, sequence: Sequence, computed: int) -> int:
        """Where its table ends as it starts. With those blocks it can always catch up."""

    @abstractmethod
    def missing(self, table: Table, length: int) -> int:
        """The blocks that a table lacks for so many tokens."""

    @abstractmethod
    def retain(self, table: Table, length: int) -> tuple[Table, int | None]:
        """Holds the blocks of a prefix that has just been scheduled.

        If its one block is to be a copy, this also returns the source.
        """

    @abstractmethod
    def publish(self, table: Table, block_hashes: list[bytes], start: int, end: int) -> None:
        """Offers the blocks from index `start` to `end` as hits."""

    def in_use(self, table: Table) -> list[int]:
        """The blocks that the kernels are to know."""
        return table.blocks[:]

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Where a chunk that could reach `end` has to end."""
        return end

    def slide(self, table: Table, position: int) -> None:  # noqa: B027
        """Frees the blocks that no token from `position` on can see."""


class FullAttention(Kind):
    """Keys and values, or latents, of all positions."""

    keeps_prefixes = True
    grows = True

    def oldest(self, position: int) -> int:
        """The index of the first block that the token at a position sees."""
        return 0

    def cached_prefixes(self, block_hashes: list[bytes]) -> set[int]:
        hits = itertools.takewhile(self.pool.cached.__contains__, block_hashes)
        return set(range(1, len(list(hits)) + 1))

    def lookup(self, block_hashes: list[bytes]) -> Table:
        first = self.oldest(len(block_hashes) * self.block_size)
        cached = self.pool.cached
        return Table(first, [cached[block_hash] for block_hash in block_hashes[first:]])

    def share(self, prefix: Table, length: int) -> tuple[Table, int | None]:
        if length % self.block_size:  # a fork, or a partial hit
            return Table(prefix.first, prefix.blocks[:-1]), prefix.blocks[-1]
        return Table(prefix.first, prefix.blocks[:]), None

    def initial_end(self, sequence: Sequence, computed: int) -> int:
        return cdiv(sequence.length, self.block_size)

    def missing(self, table: Table, length: int) -> int:
        return max(0, cdiv(length, self.block_size) - table.end)

    def retain(self, table: Table, length: int) -> tuple[Table, int | None]:
        first = self.oldest(length)
        end = cdiv(length, self.block_size)
        blocks = table.blocks[first - table.first : end - table.first]
        self.pool.hold(blocks)
        return Table(first, blocks), None

    def publish(self, table: Table, block_hashes: list[bytes], start: int, end: int) -> None:
        for index in range(start, end):
            self.pool.publish(table.blocks[index - table.first], block_hashes[index])


class SlidingWindow(FullAttention):
    """Keys and values of the last `window` positions."""

    keeps_prefixes = False

    def __init__(self, pool: BlockPool, block_size: int, window: int) -> None:
        super().__init__(pool, block_size)
        self._window = window

    def oldest(self, position: int) -> int:
        return max(0, position + 1 - self._window) // self.block_size

    def cached_prefixes(self, block_hashes: list[bytes]) -> set[int]:
        lengths = set()
        cached_from = 0  # the index since which every block is a hit
        for length, block_hash in enumerate(block_hashes, 1):
            if block_hash not in self.pool.cached:
                cached_from = length
            if cached_from <= self.oldest(length * self.block_size):
                lengths.add(length)
        return lengths

    def initial_end(self, sequence: Sequence, computed: int) -> int:
        if sequence.request.indivisible:  # its one chunk needs all of its blocks at once
            return super().initial_end(sequence, computed)
        images = sequence.request.images
        indivisible = max((image.tokens for _, image in images if image.bidirectional), default=0)
        ahead = cdiv(self._window + indivisible, self.block_size) + 1
        return min(super().initial_end(sequence, computed), computed // self.block_size + ahead)

    def slide(self, table: Table, position: int) -> None:
        count = self.oldest(position) - table.first
        self.pool.release(table.blocks[:count])
        del table.blocks[:count]
        table.first += count


class RecurrentState(Kind):
    """One block, which every token overwrites. So a prefix needs a snapshot of it.

    A table has the state, and then a block for the snapshot at each of `Sequence.retain_at`.
    """

    keeps_prefixes = False
    grows = False

    def cached_prefixes(self, block_hashes: list[bytes]) -> set[int]:
        cached = self.pool.cached
        return {length for length, last in enumerate(block_hashes, 1) if last in cached}

    def lookup(self, block_hashes: list[bytes]) -> Table:
        return Table(0, [self.pool.cached[last] for last in block_hashes[-1:]])

    def share(self, prefix: Table, length: int) -> tuple[Table, int | None]:
        snapshot = prefix.blocks[0] if length else None
        return Table(0, []), snapshot

    def initial_end(self, sequence: Sequence, computed: int) -> int:
        return 1 + len(sequence.retain_at)

    def missing(self, table: Table, length: int) -> int:
        return 0

    def retain(self, table: Table, length: int) -> tuple[Table, int | None]:
        state = table.blocks[0]
        snapshot = table.blocks.pop()
        return Table(0, [snapshot]), state

    def publish(self, table: Table, block_hashes: list[bytes], start: int, end: int) -> None:
        """A state moves on. Only its snapshots are offered."""

    def in_use(self, table: Table) -> list[int]:
        return table.blocks[:1]

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """A snapshot can be taken only after a chunk."""
        return min(end, sequence.retain_at[0]) if sequence.retain_at else end


def make_kind(group: CacheGroup, slabs: SlabPool, limits: Limits) -> Kind:
    pool = make_pool(slabs, group.blocks_per_slab)
    if not isinstance(group.spec, KvCache):
        return RecurrentState(pool, limits.block_size)
    if group.spec.window < limits.max_model_len:
        return SlidingWindow(pool, limits.block_size, group.spec.window)
    return FullAttention(pool, limits.block_size)
