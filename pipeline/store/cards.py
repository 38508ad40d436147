"""Each live launch keeps a card in `owners/`, from which its peers and `status` know that it lives.

No two machines' clocks are ever compared: a launch is dead when its card stops changing.
"""

import dataclasses
import functools
import json
import os
import secrets
import socket
import time
from pathlib import Path
from time import monotonic
from typing import Any

import psutil

from pipeline.store.activity import Activity
from pipeline.store.storage import Storage

Card = dict[str, Any]

STALLED = ".stalled"  # ends the name of a card, so that one listing shows it
BUCKET_BEAT_SECONDS = 5  # each beat is paid for, and GCS allows one write a second to a name
DISK_WATCH_SECONDS = 3
BUCKET_WATCH_SECONDS = 12
LOOKS = 24  # during a watch


class OwnCard:
    def __init__(self, storage: Storage, home: str, stall_seconds: float) -> None:
        self.owner = f"{int(time.time()):08x}{secrets.token_hex(6)}"  # so that the oldest is first
        self.folder = f"{home}/owners"
        self.stall_seconds = stall_seconds
        self.beat_seconds = 1.0
        if storage.remote:
            self.beat_seconds = max(1.0, min(BUCKET_BEAT_SECONDS, stall_seconds / 4))
        # It runs only while our own beats get through, so an outage counts against nobody.
        self.clock = 0.0
        self._storage = storage
        self._name = self.owner
        self._beaten_at = monotonic()
        self._moved_at = self.clock
        self._card: Card = {
            "machine": _machine(),
            "boot": _boot(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "beats": 0,
            "progress": 0,
            "workers": [],
            "rows_per_second": 0.0,
        }

    @property
    def workers(self) -> int:
        return len(self._card["workers"])

    def beat(
        self,
        moved: bool,
        workers: list[dict[str, Any]],
        rows_per_second: float = 0.0,
        activity: Activity | None = None,
    ) -> None:
        """Rewrites the card. A launch that has not `moved` for a while gives up its leases."""
        card = self._card
        card["beats"] += 1
        if moved:
            card["progress"] += 1
            self._moved_at = self.clock
        card["workers"] = workers
        card["rows_per_second"] = rows_per_second
        if activity:
            card["activity"] = dataclasses.asdict(activity)
        is_stalled = self.clock - self._moved_at >= self.stall_seconds
        self._write(self.owner + STALLED if is_stalled else self.owner)
        now = monotonic()
        self.clock += min(now - self._beaten_at, 2 * self.beat_seconds)
        self._beaten_at = now

    def beat_if_due(self) -> None:
        """For a launch whose workers have finished."""
        if monotonic() - self._beaten_at >= self.beat_seconds:
            self.beat(True, self._card["workers"])

    def leave(self) -> None:
        self._storage.remove(f"{self.folder}/{self._name}")

    def _write(self, name: str) -> None:
        self._storage.put(f"{self.folder}/{name}", json.dumps(self._card).encode(), durable=False)
        if name != self._name:
            self.leave()
            self._name = name


def read_card(storage: Storage, folder: str, name: str) -> Card | None:
    """None if it is not there. Cards are not synced, so power loss can leave an empty one."""
    data = storage.read(f"{folder}/{name}")
    if data is None:
        return None
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError):
        return {}


def is_known_dead(card: Card) -> bool:
    if not card:
        return True
    return _is_local(card) and not _is_running(card["pid"], card["started"])


def live_cards(storage: Storage, home: str) -> list[Card]:
    """For a reader. It watches for some seconds if a launch is on another machine."""
    folder = f"{home}/owners"

    def cards(names: list[str]) -> dict[str, Card]:
        found = storage.map(functools.partial(read_card, storage, folder), names)
        pairs = zip(names, found, strict=True)
        return {name: card for name, card in pairs if card and not is_known_dead(card)}

    first = storage.versions(folder)
    first_cards = cards(list(first))
    unproven = {name for name, card in first_cards.items() if not _is_local(card)}
    if not unproven:
        return list(first_cards.values())
    seconds = BUCKET_WATCH_SECONDS if storage.remote else DISK_WATCH_SECONDS
    for _ in range(LOOKS):
        time.sleep(seconds / LOOKS)
        latest = storage.versions(folder)
        unproven = {name for name in unproven if latest.get(name) == first[name]}
        if not unproven:
            break
    return list(cards([name for name in latest if name not in unproven]).values())


def _is_local(card: Card) -> bool:
    boot = card.get("boot", _boot())  # an earlier release wrote none
    return card["machine"] == _machine() and boot == _boot()


def _machine() -> str:
    """Where a pid has its meaning. Containers can share a host name and not their pids."""
    return f"{socket.gethostname()} {os.path.basename(os.path.realpath('/proc/self/ns/pid'))}"


@functools.cache
def _boot() -> str:
    """Machines that were started from one image can agree in all of `_machine`."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(round(psutil.boot_time()))


def _is_running(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        is_same_process = abs(process.create_time() - started) < 2  # pids are used again
        return is_same_process and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
