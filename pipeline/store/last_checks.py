"""One launch reads every part back before `_SUCCESS`, while the others wait.

It holds a lease for that, on the shard after the last, so that another takes over if it vanishes.
If the checks fail, it leaves the reason, and the others stop with it and do not repeat them.
"""

import contextlib
import json
from collections.abc import Iterator
from functools import partial
from time import sleep

from pipeline.base.errors import JobError
from pipeline.base.redaction import redacted
from pipeline.store.cards import OwnCard
from pipeline.store.contents import SUCCESS
from pipeline.store.leases import Leases
from pipeline.store.peers import Peers
from pipeline.store.picker import waiting_seconds
from pipeline.store.store import Store


class LastChecks:
    def __init__(self, store: Store, card: OwnCard, peers: Peers, max_error_rate: float) -> None:
        """Make it as the launch begins. An earlier failure may have been mended, and is ignored."""
        self._storage = store.storage
        self._card = card
        self._peers = peers
        self._max_error_rate = max_error_rate
        self._leases = Leases(store.storage, store.home, card, peers)
        self._shard = len(store.manifest.shards)
        self._failure_name = f"{store.home}/failed-checks"
        self._earlier_failure = self._read_failure()

    def wait_for_turn(self) -> bool:
        """True if this launch is to make them, and False if a peer has. Raises a peer's failure."""
        leases = self._leases
        while True:
            listing, _ = self._storage.together(leases.listing, self._peers.look)
            leases.note(listing, [self._shard])
            is_ours = leases.take(self._shard)
            if self._has_peer_passed():  # after leasing: a peer gives its verdict, then releases
                return False
            if is_ours:
                return True
            self._pause()
            if self._has_peer_passed():
                return False

    @contextlib.contextmanager
    def failure_shared(self) -> Iterator[None]:
        """For checks that would fail for the peers too."""
        try:
            yield
        except JobError as error:
            failure = {
                "launch": self._card.owner,
                "max_error_rate": self._max_error_rate,
                "error": redacted(str(error)),
            }
            with contextlib.suppress(OSError):  # the peers then find it for themselves
                self._storage.put(self._failure_name, json.dumps(failure).encode())
            raise

    def release(self) -> None:
        self._leases.release([self._shard])

    def _has_peer_passed(self) -> bool:
        has_passed, found = self._storage.together(
            partial(self._storage.exists, SUCCESS), self._read_failure
        )
        if has_passed or not found or found == self._earlier_failure:
            return has_passed
        failure = json.loads(found)
        if failure["max_error_rate"] < self._max_error_rate:  # ours may let the run pass
            return False
        raise JobError(f"Another launch made the run's last checks. {failure['error']}")

    def _read_failure(self) -> bytes | None:
        return self._storage.read(self._failure_name)

    def _pause(self) -> None:
        card = self._card
        for _ in range(round(waiting_seconds(card, self._peers) / card.beat_seconds)):
            sleep(card.beat_seconds)
            card.beat_if_due()
