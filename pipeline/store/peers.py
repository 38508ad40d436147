"""The other launches of a run, as one listing of their cards shows them."""

import functools
import itertools

from pipeline.store.cards import STALLED, Card, OwnCard, is_known_dead, read_card
from pipeline.store.storage import Storage, Version

SENIORS = 4
KNOWN_CARDS = 16  # a launch reads no more, and takes the others to be like these


class Peers:
    """Only `look` and `is_gone` make requests. Other threads may read the attributes."""

    def __init__(self, storage: Storage, own: OwnCard) -> None:
        self.launches = 1  # live ones, with this one
        self.rank = 0  # of this launch among them, by age
        self._storage = storage
        self._own = own
        # By the name of a card. Times are on the clock of our own.
        self._versions: dict[str, Version] = {}
        self._still_since: dict[str, float] = {}
        self._cards: dict[str, Card] = {}
        self._looked_at = 0.0
        self._live: set[str] = set()
        self._left: set[str] = set()  # owners that were found to have no card
        self._their_workers = 0

    @property
    def is_senior(self) -> bool:
        """What concerns the whole run is left to the oldest launches, or N would do it N times."""
        return self.rank < SENIORS

    @property
    def workers(self) -> int:
        """Of all live launches, this one and those still loading included."""
        return max(1, self._own.workers + self._their_workers)

    def look(self) -> None:
        own = self._own
        silent_before = own.clock - own.stall_seconds
        versions = self._storage.versions(own.folder)
        versions.pop(own.owner, None)
        versions.pop(own.owner + STALLED, None)
        unchanged = (name for name, _ in versions.items() & self._versions.items())
        self._still_since = {
            name: self._still_since.get(name, self._looked_at) for name in unchanged
        }
        self._versions = versions
        self._looked_at = own.clock
        self._read_some_cards()
        dead = {name for name, since in self._still_since.items() if since <= silent_before}
        dead.update(name for name, card in self._cards.items() if is_known_dead(card))
        self._count({name for name in versions.keys() - dead if not name.endswith(STALLED)})
        if self.is_senior:  # so that no later launch has to watch them for a minute
            self._storage.map(self._storage.remove, [f"{own.folder}/{name}" for name in dead])

    def is_gone(self, owner: str) -> bool:
        """Whether it has left, died or stalled."""
        if owner in self._versions:
            return owner not in self._live
        # It may have joined since the listing.
        if owner not in self._left and not self._storage.exists(f"{self._own.folder}/{owner}"):
            self._left.add(owner)
        return owner in self._left

    def _read_some_cards(self) -> None:
        cards = {name: card for name, card in self._cards.items() if name in self._versions}
        unread = (name for name in self._versions if name not in cards)
        names = list(itertools.islice(unread, KNOWN_CARDS - len(cards)))
        read = functools.partial(read_card, self._storage, self._own.folder)
        for name, card in zip(names, self._storage.map(read, names), strict=True):
            if card is not None:
                cards[name] = card
        self._cards = cards

    def _count(self, live: set[str]) -> None:
        self._live = live
        self._left -= live
        self.launches = len(live) + 1
        self.rank = len([name for name in live if name < self._own.owner])
        sizes = [len(card["workers"]) for name, card in self._cards.items() if name in live]
        usual_size = sum(sizes) / len(sizes) if sizes else self._own.workers
        self._their_workers = round(len(live) * usual_size)
