"""Keeps launches that share a run from computing the same shard.

Leases only save compute: if two launches do compute a shard, the first part to appear wins.
"""

import dataclasses
import itertools
import json
import os
import secrets
import socket
from time import monotonic
from typing import Any, NamedTuple

import psutil

from pipeline.store.activity import Activity
from pipeline.store.storage import Storage

Card = dict[str, Any]  # what a live launch says of itself, in its file under owners/


class Sighting(NamedTuple):
    progress: int
    since: float


class Leases:
    def __init__(self, storage: Storage, home: str, stall_seconds: float) -> None:
        self._storage = storage
        self._home = home
        self._stall_seconds = stall_seconds
        self._owner = secrets.token_hex(8)
        process = {"pid": os.getpid(), "started": psutil.Process().create_time()}
        self._card: Card = {"machine": _machine(), **process, "beats": 0, "progress": 0}
        self._held: dict[int, int] = {}  # shard -> the number of our lease
        self._seen: dict[str, Sighting] = {}  # by owner
        storage.make_folder(f"{home}/claims")  # the name that leases have on disk
        storage.make_folder(f"{home}/owners")

    def beat(
        self,
        moved: bool,
        workers: list[dict[str, Any]],
        rows_per_second: float,
        activity: Activity | None = None,
    ) -> None:
        """Rewrites the card. A launch that has not `moved` for a while loses its leases."""
        card = self._card
        card["beats"] += 1
        if moved:
            card["progress"] += 1
        card["workers"] = workers
        card["rows_per_second"] = rows_per_second
        if activity:
            card["activity"] = dataclasses.asdict(activity)
        name = f"{self._home}/owners/{self._owner}"
        self._storage.publish(name, json.dumps(card).encode(), replace=True, durable=False)

    def take(self, shard: int) -> bool:
        """A dead owner's lease is outbid by the next number, which only one launch can create."""
        for number in itertools.count():
            name = self._name(shard, number)
            lease = self._storage.read(name)
            if lease is None:
                if self._storage.publish(name, self._owner.encode(), durable=False):
                    self._held[shard] = number
                break
            if self._storage.exists(self._name(shard, number + 1)):
                continue
            owner = lease.decode(errors="replace")  # power loss can leave anything
            if owner == self._owner:  # NFS made the link, but said otherwise
                self._held[shard] = number
                break
            if self._live_card(owner):
                break
        return shard in self._held

    def release(self, shard: int) -> None:
        if shard not in self._held:
            return
        ours = self._held.pop(shard)
        for number in range(ours + 1):  # with those that it outbid
            self._storage.remove(self._name(shard, number))

    def workers(self) -> int:
        """Of all live launches, this one and those still loading included."""
        others = set(self._storage.published(f"{self._home}/owners")) - {self._owner}
        cards = [self._card, *map(self._live_card, others)]
        return sum(len(card["workers"]) for card in cards if card)

    def leave(self) -> None:
        self._storage.remove(f"{self._home}/owners/{self._owner}")

    def _name(self, shard: int, number: int) -> str:
        return f"{self._home}/claims/{shard}.{number}"

    def _live_card(self, owner: str) -> Card | None:
        """The owner's card, unless it has left, died or stalled."""
        card = read_card(self._storage, self._home, owner)
        if card is None:
            return None
        # On our own clock: no two nodes' clocks are ever compared.
        if owner not in self._seen or self._seen[owner].progress != card["progress"]:
            self._seen[owner] = Sighting(card["progress"], monotonic())
        stalled_seconds = monotonic() - self._seen[owner].since
        return card if stalled_seconds < self._stall_seconds else None


def read_card(storage: Storage, home: str, owner: str) -> Card | None:
    """None if the launch has left, or is known to be gone."""
    try:
        card = json.loads(storage.read(f"{home}/owners/{owner}") or b"")
    except (ValueError, OSError):  # leases are not synced, so power loss can leave anything
        return None
    if is_local(card) and not _running(card["pid"], card["started"]):
        return None
    return card


def is_local(card: Card) -> bool:
    return card["machine"] == _machine()


def _machine() -> str:
    """Where a pid has its meaning. Containers can share a host name and not their pids."""
    return f"{socket.gethostname()} {os.path.basename(os.path.realpath('/proc/self/ns/pid'))}"


def _running(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        is_same_process = abs(process.create_time() - started) < 2  # pids are used again
        return is_same_process and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
