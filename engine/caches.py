"""What a layer remembers of a sequence. Pools, memory sizing and `plan` all follow from this."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine.sizes import cdiv

NO_WINDOW = 1 << 30


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    dim: int
    # For latent attention: there is one KV head, and its value is this many of its key's first
    # dimensions. So each query head has that many outputs.
    latent: int = 0

    @property
    def group(self) -> int:
        return self.queries // self.kv

    @property
    def value_dim(self) -> int:
        return self.latent or self.dim


@dataclass(frozen=True)
class DeltaHeads:
    """Of a Gated DeltaNet. Neighbouring value heads share a key head."""

    keys: int
    values: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """Queries, keys and values, which pass the convolution."""
        return 2 * self.keys * self.key_dim + self.values * self.value_dim

    @property
    def state_size(self) -> int:
        """In float32 numbers: each value head's matrix, and the convolution's last inputs."""
        return self.values * self.key_dim * self.value_dim + (self.taps - 1) * self.channels


@dataclass(frozen=True)
class KvCache:
    """Keys and values in blocks. A block that has left the window is freed."""

    heads: Heads
    window: int = NO_WINDOW

    def blocks_for(self, tokens: int, block_size: int) -> int:
        """That a sequence of this length needs at one time. A window seldom starts with a block."""
        return min(cdiv(tokens, block_size), cdiv(self.window, block_size) + 1)


@dataclass(frozen=True)
class StateCache:
    """A recurrent state. A sequence has one block, which is a row of `state_size` float32."""

    heads: DeltaHeads

    @property
    def block_bytes(self) -> int:
        return 4 * self.heads.state_size

    def blocks_for(self, tokens: int, block_size: int) -> int:
        return min(tokens, 1)


CacheSpec = KvCache | StateCache
NO_CACHE = KvCache(Heads(0, 0, 0))  # the key of the one batch of a rank that has no cache


@dataclass(frozen=True)
class CacheGroup:
    """The layers that have one spec. They share a pool of blocks and a block table.

    Blocks of different groups differ in size, so memory is handed out in equal slabs. A slab serves
    one group at a time. In a model with a single group, a slab is one block.
    """

    spec: CacheSpec
    blocks_per_slab: int = 1


def without_windows(groups: Sequence[CacheGroup]) -> list[CacheGroup]:
    """As they serve a prompt that is computed in one chunk, which needs all of its blocks."""
    return [
        replace(group, spec=KvCache(group.spec.heads)) if isinstance(group.spec, KvCache) else group
        for group in groups
    ]


def slabs_for(groups: Sequence[CacheGroup], tokens: int, block_size: int, longest: int) -> int:
    """That so many tokens need: in sequences of the `longest` length, and a shorter one."""
    sequences, rest = divmod(tokens, longest)
    slabs = 0
    for group in groups:
        blocks = sequences * group.spec.blocks_for(longest, block_size)
        blocks += group.spec.blocks_for(rest, block_size)
        slabs += cdiv(blocks, group.blocks_per_slab)
    return slabs


def tokens_held(groups: Sequence[CacheGroup], slabs: int, block_size: int, longest: int) -> int:
    """The inverse of `slabs_for`."""
    if not groups:
        return longest
    bound = slabs * groups[0].blocks_per_slab * longest  # a sequence takes at least one block
    return bisect.bisect_right(
        range(1, bound + 1), slabs, key=lambda n: slabs_for(groups, n, block_size, longest)
    )
