"""Gives sequences their blocks in every cache group, or in none.

A model with full attention alone has one group, in which a slab is a block. It takes no snapshots,
and copies a block only for a fork or a partial hit.
"""

from typing import NamedTuple

from engine.config import Limits
from engine.scheduling.blocks import SlabPool, hash_blocks
from engine.scheduling.kinds import make_kind
from engine.scheduling.sequence import Sequence, Table
from engine.sizes import cdiv
from engine.step import BlockCopy, NewBlocks, Step


class Prefix(NamedTuple):
    """What the caches hold of a sequence's first tokens."""

    length: int
    tables: list[Table]


class CacheManager:
    def __init__(self, limits: Limits) -> None:
        self.slabs = SlabPool(limits.num_slabs, limits.max_idle_slabs)
        self.kinds = [make_kind(group, self.slabs, limits) for group in limits.cache_groups]
        self.no_prefix = Prefix(0, [Table(0, []) for _ in self.kinds])
        self._block_size = limits.block_size
        # Of the step that is being scheduled, by group and block: each snapshot's source, and the
        # blocks that are held for its copies, so that nothing else in the step reuses them.
        self._snapshots: dict[tuple[int, int], int] = {}
        self._copied: list[tuple[int, int]] = []

    def lookup(self, block_hashes: list[bytes]) -> Prefix:
        """The longest prefix that is a hit in every group."""
        hits = [kind.cached_prefixes(block_hashes) for kind in self.kinds]
        blocks = max(set.intersection(*hits), default=0)
        tables = [kind.lookup(block_hashes[:blocks]) for kind in self.kinds]
        return Prefix(blocks * self._block_size, tables)

    def still_computing(self, prefix: Prefix) -> bool:
        """Whether the step that is being scheduled is the one to fill its last block."""
        pairs = zip(self.kinds, prefix.tables, strict=True)
        return any(table.blocks[-1] in kind.pool.fresh for kind, table in pairs)

    def hold(self, prefix: Prefix) -> None:
        for kind, table in zip(self.kinds, prefix.tables, strict=True):
            kind.pool.hold(table.blocks)

    def release(self, tables: list[Table]) -> None:
        for kind, table in zip(self.kinds, tables, strict=True):
            kind.pool.release(table.blocks)

    def allocate(self, sequence: Sequence, prefix: Prefix, spare: int) -> list[BlockCopy] | None:
        """Gives it tables that go on from a prefix, and returns the copies that they need.

        It returns None unless each group that grows is left with `spare` blocks.
        """
        self.hold(prefix)  # for its tables, and for the step that copies the rest
        shares = [
            kind.share(table, prefix.length)
            for kind, table in zip(self.kinds, prefix.tables, strict=True)
        ]
        counts = []
        slabs = 0
        for kind, (table, _) in zip(self.kinds, shares, strict=True):
            counts.append(kind.initial_end(sequence, prefix.length) - table.end)
            slabs += kind.pool.slabs_for(counts[-1] + (spare if kind.grows else 0))
        if slabs > self.slabs.free:
            self.release(prefix.tables)
            return None

        copies = []
        for group, (table, source) in enumerate(shares):
            own = self.kinds[group].pool.take(counts[group])
            table.blocks += own
            if source is not None:
                copies.append(BlockCopy(group, source, own[0]))
                self._copied.append((group, source))
        sequence.tables = [table for table, _ in shares]
        sequence.computed = prefix.length
        return copies

    def add_tables(self, sequence: Sequence, step: Step) -> None:
        """Tells the executor of the blocks that it starts with."""
        for group, table in enumerate(sequence.tables):
            blocks = self.kinds[group].in_use(table)
            step.new_blocks.append(NewBlocks(group, sequence.slot, table.first, blocks))

    def copy_before(self, copies: list[BlockCopy], step: Step) -> bool:
        """Returns whether the copies come before the forward pass.

        They come after it if this very step is to write their sources.
        """
        for group, source, _ in copies:
            if (group, source) in self._snapshots or source in self.kinds[group].pool.fresh:
                self.copy_after(copies, step)
                return False
        step.copies_before += copies
        return True

    def copy_after(self, copies: list[BlockCopy], step: Step) -> None:
        # These copies have no order, so none may read what another writes.
        for group, source, target in copies:
            original = self._snapshots.get((group, source), source)
            step.copies_after.append(BlockCopy(group, original, target))

    def extend(self, sequence: Sequence, length: int, step: Step) -> bool:
        """Gives it the blocks that it lacks for this length, if there are enough."""
        self.slide(sequence)
        counts = []
        slabs = 0
        for kind, table in zip(self.kinds, sequence.tables, strict=True):
            counts.append(kind.missing(table, length))
            slabs += kind.pool.slabs_for(counts[-1])
        if slabs > self.slabs.free:
            return False
        for group, count in enumerate(counts):
            if count:
                table = sequence.tables[group]
                blocks = self.kinds[group].pool.take(count)
                step.new_blocks.append(NewBlocks(group, sequence.slot, table.end, blocks))
                table.blocks += blocks
        return True

    def shrink(self, sequence: Sequence, length: int) -> None:
        """Takes back the blocks beyond this length, which it had for rejected draft tokens."""
        for kind, table in zip(self.kinds, sequence.tables, strict=True):
            needed = cdiv(length, self._block_size) - table.first
            kind.pool.release(table.blocks[needed:])
            del table.blocks[needed:]

    def grow(self, decodes: list[Sequence], step: Step) -> bool:
        """Gives each a block for its next token, in every group that grows, if there are enough."""
        growing = {group: kind for group, kind in enumerate(self.kinds) if kind.grows}
        for group, kind in growing.items():
            for sequence in decodes:
                table = sequence.tables[group]
                kind.slide(table, table.end * self._block_size)
        if sum(kind.pool.slabs_for(len(decodes)) for kind in growing.values()) > self.slabs.free:
            return False
        for group, kind in growing.items():
            for sequence, block in zip(decodes, kind.pool.take(len(decodes)), strict=True):
                table = sequence.tables[group]
                step.new_blocks.append(NewBlocks(group, sequence.slot, table.end, [block]))
                table.blocks.append(block)
        return True

    def slide(self, sequence: Sequence) -> None:
        """Frees what has left its windows. After a chunk, that must wait for the step's end."""
        for kind, table in zip(self.kinds, sequence.tables, strict=True):
            kind.slide(table, sequence.computed)

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        for kind in self.kinds:
            end = kind.chunk_end(sequence, end)
        return end

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offers the blocks that these positions fill, even to the step that computes them.

        A scheduled chunk is never taken back, and a layer writes all of its KV before it reads any.
        """
        size = self._block_size
        for kind, table in zip(self.kinds, sequence.tables, strict=True):
            kind.publish(table, sequence.block_hashes, start // size, end // size)

    def keep_for_next_turn(self, sequence: Sequence) -> None:
        """Offers the blocks that its answer has filled. Its last token was never computed."""
        size = self._block_size
        block_hashes = hash_blocks(sequence.request, sequence.tokens[:-1], size, salt=b"")
        for kind, table in zip(self.kinds, sequence.tables, strict=True):
            start = max(len(sequence.block_hashes), table.first)
            kind.publish(table, block_hashes, start, len(block_hashes))

    def retain(self, sequence: Sequence, length: int, step: Step) -> Prefix:
        """Holds a prefix whose last token has just been scheduled, to outlive the sequence."""
        tables = []
        for group, kind in enumerate(self.kinds):
            table, source = kind.retain(sequence.tables[group], length)
            tables.append(table)
            if source is None:
                continue
            (snapshot,) = table.blocks
            step.copies_after.append(BlockCopy(group, source, snapshot))
            self._snapshots[group, snapshot] = source
            kind.pool.hold([snapshot])
            self._copied.append((group, snapshot))
            if length % self._block_size == 0:
                kind.pool.publish(snapshot, sequence.block_hashes[length // self._block_size - 1])
        return Prefix(length, tables)

    def end_step(self) -> None:
        for group, block in self._copied:
            self.kinds[group].pool.release([block])
        self._copied.clear()
        self._snapshots.clear()
        for kind in self.kinds:
            kind.pool.fresh.clear()
