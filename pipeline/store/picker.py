"""Finds shards that no other launch has, with a number of requests that does not grow with theirs.

A survey lists the cards, the leases and the newer parts. All choices are made from the last one.
"""

import bisect
import math
import random
from dataclasses import dataclass
from functools import partial
from time import sleep

from pipeline.store.cards import OwnCard
from pipeline.store.leases import Leases
from pipeline.store.peers import Peers
from pipeline.store.store import Store

# Of all launches together, each second.
IDLE_SURVEYS = 50
BUSY_SURVEYS = 10
FIRST_LEASES = 100
RIVALS = 8  # for one shard, if all launches ask at the same moment

Picked = dict[int, list[bytes]]  # each shard's checkpoints


@dataclass(frozen=True)
class Demand:
    """Of one worker."""

    wanted_rows: int
    held_rows: int
    candidates: list[int]  # shards, ascending
    solitary: frozenset[int] = frozenset()  # those that a worker may only have by themselves


def waiting_seconds(card: OwnCard, peers: Peers) -> float:
    """Between two looks of a launch that waits for its peers."""
    return max(card.beat_seconds, peers.launches / IDLE_SURVEYS)


class ShardPicker:
    """One thread at a time calls the methods, but for those that say that they make no request."""

    def __init__(self, store: Store, card: OwnCard, peers: Peers) -> None:
        self.leases = Leases(store.storage, store.home, card, peers)
        self._store = store
        self._card = card
        self._peers = peers
        self._surveyed_at = -math.inf  # on the card's clock
        self._has_asked = False
        self._furthest = -1  # of the shards that have been picked
        self._chance = random.Random(card.owner)

    def survey(self) -> None:
        store = self._store
        listing, _, _ = store.storage.together(
            self.leases.listing, self._peers.look, store.list_new_parts
        )
        if self._peers.is_senior:
            store.read_some_footers()
        self.leases.note(listing, store.unfinished)
        self.leases.release([shard for shard in self.leases.held if shard in store.parts])
        self._surveyed_at = self._card.clock

    def is_survey_due(self, waiting: bool) -> bool:
        """`waiting` says that a worker wants rows that peers hold. It makes no request."""
        card = self._card
        if waiting:
            seconds = waiting_seconds(card, self._peers)
        else:
            seconds = max(card.stall_seconds / 2, self._peers.launches / BUSY_SURVEYS)
        return card.clock - self._surveyed_at >= seconds

    def lease(self, demand: Demand) -> Picked:
        """Nothing if peers have all the candidates, or the worker has its share."""
        is_stale = not self._has_asked or self._card.clock > self._surveyed_at
        if not self._has_asked and self._peers.launches > RIVALS:  # a fleet loads in step
            sleep(self._chance.random() * self._peers.launches / FIRST_LEASES)
        self._has_asked = True
        if is_stale and self.fit(demand, self._vacant(demand)):
            self.survey()
        # Launches that ask together start at different places, and further apart if they meet.
        spread = self._peers.launches / RIVALS
        while vacant := self._vacant(demand):
            skipped = 0
            if vacant[0] not in self.leases.held:
                skipped = int(self._chance.random() * min(spread, len(vacant)))
            shards = self.fit(demand, vacant[skipped:])
            picked = self.take(shards)
            if picked or not shards:
                return picked
            spread *= 2
            self.survey()
        return {}

    def take(self, shards: list[int]) -> Picked:
        """Those that no peer holds or has finished."""
        found = zip(shards, self._store.storage.map(self._take, shards), strict=True)
        picked = {shard: checkpoints for shard, checkpoints in found if checkpoints is not None}
        self._furthest = max([self._furthest, *picked])
        return picked

    def guess(self, demand: Demand) -> list[int]:
        """Shards to go on with while the storage is out of reach. It makes no request.

        Its peers are cut off too, so each launch keeps to every Nth. A shard that has been leased
        may have checkpoints, which are worth waiting for.
        """
        if self._furthest < 0:
            return []
        leases = self.leases
        own = [
            shard
            for shard in demand.candidates
            if shard > self._furthest and shard % self._peers.launches == self._peers.rank
        ]
        new = [shard for shard in own if shard not in leases.claimed and shard not in leases.held]
        return self.fit(demand, new)

    def fit(self, demand: Demand, shards: list[int]) -> list[int]:
        """About the rows that are wanted, within one worker's share of what is unfinished.

        It makes no request.
        """
        manifest = self._store.manifest
        share = math.ceil((manifest.rows - self._store.rows_done) / self._peers.workers)
        fitting: list[int] = []
        rows = 0
        for shard in shards:
            if demand.held_rows or fitting:  # a worker with nothing to do gets any one shard
                if demand.held_rows + rows + manifest.size(shard) > share:
                    break
                if shard in demand.solitary:
                    continue
            fitting.append(shard)
            rows += manifest.size(shard)
            if shard in demand.solitary or rows >= demand.wanted_rows:
                break
        return sorted(fitting)

    def _take(self, shard: int) -> list[bytes] | None:
        if not self.leases.take(shard):
            return None
        store = self._store
        # After leasing: a peer commits, and then releases.
        is_done, checkpoints = store.storage.together(
            partial(store.check, shard), partial(store.checkpoints.read, shard)
        )
        if is_done:
            self.leases.release([shard])
            return None
        return checkpoints

    def _vacant(self, demand: Demand) -> list[int]:
        """Work that was begun comes first. Then forwards, since a stream is slow to go back."""
        leases = self.leases
        open_shards = self._store.unfinished.intersection(demand.candidates)
        ours = sorted(open_shards.intersection(leases.held))
        abandoned = sorted(open_shards & leases.abandoned)
        open_shards.difference_update(leases.held, leases.claimed)
        free = sorted(open_shards)
        first_ahead = bisect.bisect(free, self._furthest)
        return ours + abandoned + free[first_ahead:] + free[:first_ahead]
