"""A bucket in memory that counts its requests, for many launches on one virtual clock."""

import bisect
import heapq
import io
import itertools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import BinaryIO

from pipeline.base.locations import BucketUrl
from pipeline.store.buckets.client import PAGE_KEYS
from pipeline.store.buckets.threads import AT_ONCE
from pipeline.store.storage import Item, Result, Storage, Version

REQUEST_SECONDS = 0.05
PAGE_SECONDS = 0.2  # more, for a listing's page that is full


class Clock:
    """Runs programs in threads, one at a time: always the one that is due first."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, threading.Lock]] = []
        self._order = itertools.count()

    def run(self, programs: Iterable[Callable[[], None]]) -> None:
        errors: list[BaseException] = []
        ended = self._enqueue(math.inf)

        def run_one(program: Callable[[], None], turn: threading.Lock) -> None:
            turn.acquire()
            try:
                program()
                self._hand_on()
            except BaseException as error:
                errors.append(error)
                ended.release()

        for program in programs:
            threading.Thread(target=run_one, args=[program, self._enqueue(0)], daemon=True).start()
        self._hand_on()
        ended.acquire()
        if errors:
            raise errors[0]

    def sleep(self, seconds: float) -> None:
        turn = self._enqueue(self.now + max(0.0, seconds))
        self._hand_on()
        turn.acquire()

    def _enqueue(self, moment: float) -> threading.Lock:
        turn = threading.Lock()
        turn.acquire()
        heapq.heappush(self._due, (moment, next(self._order), turn))
        return turn

    def _hand_on(self) -> None:
        moment, _, turn = heapq.heappop(self._due)
        if moment < math.inf:
            self.now = moment
        turn.release()


class VirtualBucket(Storage):
    """A request acts when it is sent, and its caller then sleeps until the reply is due."""

    remote = True
    root = BucketUrl("s3", "virtual")

    def __init__(self, clock: Clock) -> None:
        self.requests: defaultdict[str, Counter[int]] = defaultdict(Counter)  # by kind and second
        self.writes: defaultdict[str, list[float]] = defaultdict(list)  # by name, when it changed
        self._clock = clock
        self._data: dict[str, bytes] = {}
        self._versions: defaultdict[str, dict[str, Version]] = defaultdict(dict)  # by folder
        self._sorted: defaultdict[str, list[str]] = defaultdict(list)
        self._tags = itertools.count()
        self._elapsed: float | None = None  # inside `map`, since it began

    def publish(self, name: str, data: bytes, *, durable: bool = True) -> bool:
        if name not in self._data:
            self.put(name, data)
            return True
        self._spend("refused put")
        return self.read(name) == data

    def put(self, name: str, data: bytes, *, durable: bool = True) -> None:
        folder, _, file = name.rpartition("/")
        if name not in self._data:
            bisect.insort(self._sorted[folder], file)
        self._data[name] = data
        self._versions[folder][file] = Version(len(data), str(next(self._tags)))
        self.writes[name].append(self._now)
        self._spend("put")

    def writing(self, name: str) -> AbstractContextManager[BinaryIO]:
        raise NotImplementedError("A launch writes no file in pieces.")

    def read(self, name: str) -> bytes | None:
        data = self._data.get(name)
        self._spend("get")
        return data

    def open(self, name: str) -> BinaryIO:
        data = self.read(name)
        if data is None:
            raise FileNotFoundError(name)
        return io.BytesIO(data)

    def exists(self, name: str) -> bool:
        return self.read(name) is not None

    def names(self, folder: str = ".", *, prefix: str = "", after: str = "") -> list[str]:
        names = self._listed(folder, prefix, after)
        self._spend_pages(len(names))
        return names

    def versions(
        self, folder: str = ".", *, prefix: str = "", after: str = ""
    ) -> dict[str, Version]:
        known = self._versions[folder.removeprefix(".")]
        versions = {name: known[name] for name in self._listed(folder, prefix, after)}
        self._spend_pages(len(versions))
        return versions

    def remove(self, name: str) -> None:
        folder, _, file = name.rpartition("/")
        if self._data.pop(name, None) is not None:
            del self._sorted[folder][bisect.bisect_left(self._sorted[folder], file)]
            del self._versions[folder][file]
        self._spend("delete")

    def sync(self, name: str = ".") -> None:
        pass

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Takes the time that `Bucket.map` would."""
        outer = self._elapsed
        free_at = [outer or 0.0] * AT_ONCE
        results = []
        for item in items:
            self._elapsed = free_at[0]
            results.append(function(item))
            heapq.heapreplace(free_at, self._elapsed)
        self._elapsed = None if outer is None else max(free_at)
        if outer is None and results:
            self._clock.sleep(max(free_at))
        return results

    @property
    def _now(self) -> float:
        return self._clock.now + (self._elapsed or 0.0)

    def _listed(self, folder: str, prefix: str, after: str) -> list[str]:
        names = self._sorted[folder.removeprefix(".")]
        first = max(bisect.bisect_left(names, prefix), bisect.bisect_right(names, after))
        return names[first : bisect.bisect_left(names, prefix + "~")]

    def _spend_pages(self, names: int) -> None:
        for first in range(0, names + 1, PAGE_KEYS):
            fullness = min(names - first, PAGE_KEYS) / PAGE_KEYS
            self._spend("list", REQUEST_SECONDS + PAGE_SECONDS * fullness)

    def _spend(self, kind: str, seconds: float = REQUEST_SECONDS) -> None:
        self.requests[kind][int(self._now)] += 1
        if self._elapsed is None:
            self._clock.sleep(seconds)
        else:
            self._elapsed += seconds
