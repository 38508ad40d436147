"""The summaries that a run's launches leave as they end. Losing one costs only its figures."""

import json
from functools import partial
from typing import Any

import xxhash

from pipeline.store.storage import Storage

LATEST = "_run/summary.json"

Summary = dict[str, Any]


class Launches:
    """Each summary is kept under its own hash, and the latest is also `summary.json`."""

    def __init__(self, storage: Storage, home: str) -> None:
        self._storage = storage
        self._folder = f"{home}/launches"

    def record(self, summary: Summary, as_latest: bool) -> None:
        data = json.dumps(summary, indent=1).encode()
        writes = [partial(self._keep, data)]
        if as_latest:
            writes.append(partial(self._storage.put, LATEST, data, durable=False))
        self._storage.together(*writes)

    def keep_latest(self) -> None:
        if data := self._storage.read(LATEST):
            self._keep(data)

    def latest(self) -> Summary | None:
        return _parse(self._storage.read(LATEST))

    def all(self) -> list[Summary]:
        """In the order in which they began."""
        names = [f"{self._folder}/{name}" for name in self._storage.names(self._folder)]
        files = set(self._storage.map(self._storage.read, [*names, LATEST]))
        summaries = [summary for summary in map(_parse, files) if summary]
        return sorted(summaries, key=lambda summary: summary["started"])

    def _keep(self, data: bytes) -> None:
        name = f"{self._folder}/{xxhash.xxh3_64_hexdigest(data)}"
        self._storage.publish(name, data, durable=False)


def _parse(data: bytes | None) -> Summary | None:
    try:
        return json.loads(data or b"")
    except ValueError:  # summaries are not synced, so power loss can leave one cut short
        return None
