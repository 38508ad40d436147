"""The pool of KV blocks, and the prefix cache over it."""

import hashlib
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence

from engine.request import Request


def block_digests(
    request: Request, block_size: int, salt: bytes, more: Sequence[int] = ()
) -> list[bytes]:
    """For each full block, a digest of the prompt and `more` up to its end, images included."""
    state = hashlib.blake2b(digest_size=16, salt=salt)
    prompt, images, digests = array("i", [*request.prompt, *more]), defaultdict(list), list[bytes]()
    for start, image in request.images:
        images[start // block_size].append((start, image.digest))
    for end in range(block_size, len(prompt) + 1, block_size):
        state.update(prompt[end - block_size : end])
        if len(digests) in images:
            state.update(repr(images[len(digests)]).encode())
        digests.append(state.digest())
    return digests


class BlockPool:
    """A block is held by sequences, idle (unheld but still a cache hit), blank or untouched."""

    def __init__(self, size: int, max_idle: int) -> None:
        self.size = size
        self._max_idle = max_idle
        self._holders: list[int] = []  # a count for each block that was ever touched
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._holders) + len(self._blank) + len(self._idle)

    @property
    def touched(self) -> int:
        return len(self._holders)

    def lookup(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        hits = []
        for digest in digests:
            if digest not in self._by_digest:
                break
            hits.append(self._by_digest[digest])
        return hits

    def acquire(self, hits: list[int], count: int, spare: int = 0) -> list[int] | None:
        """Holds `hits` and `count` more blocks, or nothing if fewer than `spare` would be left."""
        if count + sum(block in self._idle for block in hits) + spare > self.free:
            return None
        for block in hits:
            self._idle.pop(block, None)
        blocks = hits + [self._take() for _ in range(count)]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def publish(self, block: int, digest: bytes) -> None:
        if self._by_digest.setdefault(digest, block) == block:
            self._digest_of[block] = digest

    def release(self, blocks: list[int]) -> None:
        # Backwards, so that a prefix is evicted from its end.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._digest_of:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        if len(self._holders) < self.size and len(self._idle) <= self._max_idle:
            self._holders.append(0)
            return len(self._holders) - 1
        block, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digest_of.pop(block)]
        return block
