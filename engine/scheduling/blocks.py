"""The cache's memory, each group's pool of blocks in it, and the prefix cache over those."""

import hashlib
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Mapping

from engine.request import Request
from engine.sizes import cdiv


def hash_blocks(
    request: Request, tokens: "array[int]", block_size: int, salt: bytes
) -> list[bytes]:
    """For each full block, a hash of the tokens up to its end, images included."""
    images = defaultdict(list)
    for start, image in request.images:
        images[start // block_size].append((start, image.digest))
    state = hashlib.blake2b(digest_size=16, salt=salt)
    block_hashes = []
    for index in range(len(tokens) // block_size):
        state.update(tokens[index * block_size : (index + 1) * block_size])
        if index in images:
            state.update(repr(images[index]).encode())
        block_hashes.append(state.digest())
    return block_hashes


class SlabPool:
    """A slab is held by a pool of blocks, idle (unheld but with cache hits), blank or untouched."""

    def __init__(self, size: int, max_idle: int) -> None:
        self.size = size
        self.touched = 0
        self.max_idle = max_idle
        self._blank: list[int] = []
        self._idle: OrderedDict[int, BlockPool] = OrderedDict()  # least recently used first

    @property
    def free(self) -> int:
        return self.size - self.touched + len(self._blank) + len(self._idle)

    def take(self) -> int:
        if self._blank:
            return self._blank.pop()
        if self.touched < self.size and len(self._idle) <= self.max_idle:
            self.touched += 1
            return self.touched - 1
        slab, pool = self._idle.popitem(last=False)
        pool.evict_slab(slab)
        return slab

    def take_back(self, slab: int) -> None:
        """For a cache hit in an idle slab."""
        del self._idle[slab]

    def release(self, slab: int, cached_by: "BlockPool | None") -> None:
        if cached_by:
            self._idle[slab] = cached_by
        else:
            self._blank.append(slab)


class BlockPool:
    """The blocks of one cache group, each of which fills a slab."""

    def __init__(self, slabs: SlabPool) -> None:
        self.fresh: set[int] = set()  # published by the step that is being scheduled
        self._slabs = slabs
        self._holders: dict[int, int] = {}  # a count for each block that is held
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def cached(self) -> Mapping[bytes, int]:
        """Blocks by their hashes."""
        return self._by_hash

    def publish(self, block: int, block_hash: bytes) -> None:
        if self._by_hash.setdefault(block_hash, block) == block:
            self._hash_of[block] = block_hash
            self.fresh.add(block)

    def slabs_for(self, count: int) -> int:
        """The free slabs that taking so many blocks would use up."""
        return count

    def take(self, count: int) -> list[int]:
        """Holds blocks that no one else does."""
        blocks = [self._take_one() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def hold(self, blocks: list[int]) -> None:
        """Each is held already, or a cache hit."""
        for block in blocks:
            if block in self._holders:
                self._holders[block] += 1
            else:
                self._take_back(block)
                self._holders[block] = 1

    def release(self, blocks: list[int]) -> None:
        # Backwards, so that a prefix is evicted from its end.
        for block in reversed(blocks):
            if self._holders[block] > 1:
                self._holders[block] -= 1
            else:
                del self._holders[block]
                self._give_up(block)

    def evict_slab(self, slab: int) -> None:
        del self._by_hash[self._hash_of.pop(slab)]

    def _take_one(self) -> int:
        return self._slabs.take()

    def _take_back(self, block: int) -> None:
        self._slabs.take_back(block)

    def _give_up(self, block: int) -> None:
        self._slabs.release(block, cached_by=self if block in self._hash_of else None)


class SmallBlockPool(BlockPool):
    """Several blocks share a slab, which is held for as long as any of them is."""

    def __init__(self, slabs: SlabPool, blocks_per_slab: int) -> None:
        super().__init__(slabs)
        self._per_slab = blocks_per_slab
        self._held_in: dict[int, int] = {}  # for each slab that is held, a count of such blocks
        self._spare: OrderedDict[int, None] = OrderedDict()  # their other blocks, blank ones first

    def slabs_for(self, count: int) -> int:
        return max(0, cdiv(count - len(self._spare), self._per_slab))

    def evict_slab(self, slab: int) -> None:
        for block in self._blocks_of(slab):
            self._evict(block)

    def _take_one(self) -> int:
        """A spare block goes first, even a cached one, which keeps whole slabs for other groups."""
        if not self._spare:
            self._open(self._slabs.take())
        block, _ = self._spare.popitem(last=False)
        self._evict(block)
        self._held_in[block // self._per_slab] += 1
        return block

    def _take_back(self, block: int) -> None:
        slab = block // self._per_slab
        if slab not in self._held_in:
            self._slabs.take_back(slab)
            self._open(slab)
        del self._spare[block]
        self._held_in[slab] += 1

    def _give_up(self, block: int) -> None:
        self._add_spare(block)
        slab = block // self._per_slab
        self._held_in[slab] -= 1
        if not self._held_in[slab]:
            self._close(slab)

    def _open(self, slab: int) -> None:
        self._held_in[slab] = 0
        for block in reversed(self._blocks_of(slab)):
            self._add_spare(block)

    def _close(self, slab: int) -> None:
        del self._held_in[slab]
        for block in self._blocks_of(slab):
            del self._spare[block]
        is_cached = any(block in self._hash_of for block in self._blocks_of(slab))
        self._slabs.release(slab, cached_by=self if is_cached else None)

    def _add_spare(self, block: int) -> None:
        self._spare[block] = None
        if block not in self._hash_of:
            self._spare.move_to_end(block, last=False)

    def _evict(self, block: int) -> None:
        if block in self._hash_of:
            del self._by_hash[self._hash_of.pop(block)]

    def _blocks_of(self, slab: int) -> range:
        return range(slab * self._per_slab, (slab + 1) * self._per_slab)


def make_pool(slabs: SlabPool, blocks_per_slab: int) -> BlockPool:
    return BlockPool(slabs) if blocks_per_slab == 1 else SmallBlockPool(slabs, blocks_per_slab)
