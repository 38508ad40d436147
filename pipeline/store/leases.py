"""Keeps launches that share a run from computing the same shard.

Leases only save compute: if two launches do compute a shard, the first part to appear wins.
"""

import functools
import itertools
import random
import re
from collections.abc import Container, Iterable

from pipeline.store.cards import OwnCard
from pipeline.store.peers import SENIORS, Peers
from pipeline.store.storage import Storage, Version

LEASE = re.compile(r"(0|[1-9][0-9]*)\.(0|[1-9][0-9]*)")
OWNER = re.compile(r"[0-9a-f]+")
SAMPLED_LEASES = 4  # at each look, in a crowd


class Leases:
    """One thread at a time calls the methods. Others may test what is in the attributes."""

    def __init__(self, storage: Storage, home: str, card: OwnCard, peers: Peers) -> None:
        self.held: dict[int, int] = {}  # shard -> the number of our lease
        self.claimed: dict[int, int] = {}  # shard -> the highest number of another's lease
        self.abandoned: set[int] = set()  # those of the claimed whose owner is gone
        self._storage = storage
        self._folder = f"{home}/claims"  # the name that leases have on disk
        self._owner = card.owner
        self._peers = peers
        self._owners: dict[int, tuple[Version, str]] = {}  # by shard, of the leases that were read
        self._chance = random.Random(card.owner)

    def is_vacant(self, shard: int) -> bool:
        return shard in self.abandoned or shard not in self.claimed

    def listing(self) -> dict[str, Version]:
        return self._storage.versions(self._folder)

    def note(self, listing: dict[str, Version], open_shards: Container[int]) -> None:
        """Takes in a `listing`. The peers must have been looked at just now."""
        numbered = sorted(filter(None, map(_numbers_in, listing)))  # so the highest comes last
        claimed = {shard: number for shard, number in numbered if shard in open_shards}
        for shard, ours in list(self.held.items()):
            if claimed.get(shard, ours) > ours:  # a peer has taken this launch for dead
                del self.held[shard]
            else:
                claimed.pop(shard, None)
        self.abandoned = self._find_abandoned(claimed, listing)
        self.claimed = claimed

    def take(self, shard: int) -> bool:
        """A dead owner's lease is outbid by the next number, which only one launch can create.

        Different shards may be taken at once.
        """
        if shard not in self.held and self.is_vacant(shard):
            number = self.claimed.get(shard, -1) + 1
            name = f"{self._folder}/{shard}.{number}"
            if self._storage.publish(name, self._owner.encode(), durable=False):
                self.held[shard] = number
                self.claimed.pop(shard, None)
            else:
                self.claimed[shard] = number
            self.abandoned.discard(shard)
        return shard in self.held

    def release(self, shards: Iterable[int]) -> None:
        names = []
        for shard in shards:
            ours = self.held.pop(shard, -1)
            # With those that it outbid.
            names += [f"{self._folder}/{shard}.{number}" for number in range(ours + 1)]
        self._storage.map(self._storage.remove, names)

    def _find_abandoned(self, claimed: dict[int, int], listing: dict[str, Version]) -> set[int]:
        owners = {
            shard: (version, owner)
            for shard, (version, owner) in self._owners.items()
            if shard in claimed and listing.get(f"{shard}.{claimed[shard]}") == version
        }
        unread = sorted(claimed.keys() - owners.keys())
        if self._peers.launches > SENIORS:  # between them, the launches soon read every one
            unread = self._chance.sample(unread, min(len(unread), SAMPLED_LEASES))
        names = [f"{shard}.{claimed[shard]}" for shard in unread]
        found = self._storage.map(self._storage.read, [f"{self._folder}/{name}" for name in names])
        for shard, name, data in zip(unread, names, found, strict=True):
            if data is not None:
                owners[shard] = (listing[name], data.decode(errors="replace"))
        self._owners = owners
        distinct = sorted({owner for _, owner in owners.values()})
        gone = set(itertools.compress(distinct, self._storage.map(self._is_gone, distinct)))
        return {shard for shard, (_, owner) in owners.items() if owner in gone}

    def _is_gone(self, owner: str) -> bool:
        if owner == self._owner:  # NFS made the link, but said otherwise
            return True
        if not OWNER.fullmatch(owner):  # leases are not synced, so power loss can leave anything
            return True
        return self._peers.is_gone(owner)


@functools.lru_cache(maxsize=1 << 14)  # most of a listing was in the last one
def _numbers_in(name: str) -> tuple[int, int] | None:
    """A lease's shard and number."""
    match = LEASE.fullmatch(name)
    return (int(match[1]), int(match[2])) if match else None
