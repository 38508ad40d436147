"""One launch reads every part back before `_SUCCESS`, while the others wait.

It holds a lease for that, on the shard after the last, so that another takes over if it vanishes.
"""

from time import sleep

from pipeline.store.cards import OwnCard
from pipeline.store.contents import SUCCESS
from pipeline.store.leases import Leases
from pipeline.store.peers import Peers
from pipeline.store.picker import waiting_seconds
from pipeline.store.store import Store


class LastChecks:
    def __init__(self, store: Store, card: OwnCard, peers: Peers) -> None:
        self._storage = store.storage
        self._card = card
        self._peers = peers
        self._leases = Leases(store.storage, store.home, card, peers)
        self._shard = len(store.manifest.shards)

    def wait_for_turn(self) -> bool:
        """True if this launch is to make them, and False if a peer has."""
        leases = self._leases
        while True:
            listing, _ = self._storage.together(leases.listing, self._peers.look)
            leases.note(listing, [self._shard])
            is_ours = leases.take(self._shard)
            if self._storage.exists(SUCCESS):  # after leasing: a peer writes it, and then releases
                return False
            if is_ours:
                return True
            self._pause()
            if self._storage.exists(SUCCESS):
                return False

    def release(self) -> None:
        self._leases.release([self._shard])

    def _pause(self) -> None:
        card = self._card
        for _ in range(round(waiting_seconds(card, self._peers) / card.beat_seconds)):
            sleep(card.beat_seconds)
            card.beat_if_due()
