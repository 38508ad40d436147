"""Many launches on one run in a `VirtualBucket`, from the manifest to `_SUCCESS`.

The cards, leases, parts, checkpoints and last checks are the real code. The workers are timers, a
part has one record, and one thread stands for all of a launch's.
"""

import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from benchmarks.virtual_bucket import Clock, VirtualBucket
from pipeline.config.schema import Checkpointing
from pipeline.store.manifest import Manifest, find_manifest, publish_manifest
from pipeline.store.picker import Demand
from pipeline.store.store import Store
from pipeline.worker.request_queue import WINDOW
from tests.support.launches import Launch, manifest_of

START_SECONDS = 10  # within which all launches start
LOADED_AT = 30  # when every worker asks for rows, within one second
ROWS_PER_SECOND = (80, 120)  # of a worker
VANISHING = 50  # one launch in so many vanishes, half way through
WRITES = ("put", "refused put", "delete")
READS = ("get", "list")


@dataclass
class Worker:
    rows_per_second: float
    asks_at: float
    ends: dict[int, float] = field(default_factory=dict)  # of its shards
    free_at: float = 0.0


@dataclass
class Tally:
    computed: int = 0  # shards
    taken_over: int = 0  # those that began from a checkpoint
    lease_seconds: list[float] = field(default_factory=list)
    last_part_at: float = 0.0


class SimulatedLaunch:
    def __init__(self, crowd: "Crowd", seed: int, vanishes_at: float) -> None:
        self._crowd = crowd
        self._clock = crowd.clock
        self._chance = random.Random(seed)
        self._vanishes_at = vanishes_at
        self._workers = [
            Worker(self._chance.uniform(*ROWS_PER_SECOND), LOADED_AT + self._chance.random())
            for _ in range(crowd.workers_per_launch)
        ]
        self._assigned: set[int] = set()

    def run(self) -> None:
        bucket = self._crowd.bucket
        manifest = self._crowd.manifest
        self._clock.sleep(self._chance.uniform(0, START_SECONDS))
        found = find_manifest(bucket)
        bucket.probe()
        if not found:
            publish_manifest(bucket, manifest)
        self._launch = Launch(bucket, manifest, len(self._workers))
        if self._launch.peers.is_senior:
            self._launch.store.read_footers()
        saved_at = self._clock.now
        while not self._launch.store.complete:
            if self._clock.now >= self._vanishes_at:
                return
            if self._clock.now - saved_at >= Checkpointing().seconds:
                saved_at = self._clock.now
                self._save()
            self._turn()
        self._finish()

    def _turn(self) -> None:
        launch = self._launch
        began = self._clock.now
        launch.card.beat_if_due()
        for worker in self._workers:
            self._commit(worker)
        waiting = False
        for worker in self._workers:
            if worker.asks_at <= self._clock.now and not self._feed(worker):
                waiting = not launch.store.unfinished <= self._assigned
        if launch.picker.is_survey_due(waiting):
            launch.picker.survey()
        moments = [worker.asks_at for worker in self._workers if worker.asks_at > began]
        moments += [end for worker in self._workers for end in worker.ends.values()]
        moments.append(began + launch.card.beat_seconds + 0.1)
        self._clock.sleep(min(moments) - self._clock.now)

    def _feed(self, worker: Worker) -> bool:
        store = self._launch.store
        tally = self._crowd.tally
        asked_at = self._clock.now
        held_rows = sum(map(store.manifest.size, worker.ends))
        demand = Demand(WINDOW, held_rows, sorted(store.unfinished - self._assigned))
        picked = self._launch.picker.lease(demand)
        for shard, checkpoints in picked.items():
            self._assigned.add(shard)
            seconds = store.manifest.size(shard) / worker.rows_per_second
            worker.free_at = max(worker.free_at, self._clock.now) + seconds
            worker.ends[shard] = worker.free_at
            worker.asks_at = worker.free_at - WINDOW / 4 / worker.rows_per_second
            tally.computed += 1
            tally.taken_over += bool(checkpoints)
            tally.lease_seconds.append(self._clock.now - asked_at)
        return bool(picked)

    def _commit(self, worker: Worker) -> None:
        for shard, end in list(worker.ends.items()):
            if end <= self._clock.now:
                del worker.ends[shard]
                self._launch.commit(shard)
                self._launch.store.checkpoints.discard(shard)
                self._crowd.tally.last_part_at = self._clock.now

    def _save(self) -> None:
        checkpoints = self._launch.store.checkpoints
        shards = [shard for worker in self._workers for shard in worker.ends]
        self._crowd.bucket.map(lambda shard: checkpoints.write(shard, b"tokens"), shards)

    def _finish(self) -> None:
        """As `RunDriver` does."""
        launch = self._launch
        last_checks = launch.last_checks
        checks = last_checks.wait_for_turn()
        store = Store(self._crowd.bucket, self._crowd.manifest, verify=checks, lazy=True)
        store.read_footers(launch.card.beat_if_due)
        if checks:
            store.keep_footers()
        store.finish()
        assert len(store.parts) == len(store.manifest.shards)
        self._crowd.bucket.together(launch.card.leave, last_checks.release)
        store.write_summary({"by": launch.card.owner}, checks or launch.peers.is_senior)


class Crowd:
    def __init__(self, launches: int, workers_per_launch: int, rows: int) -> None:
        self.launches = launches
        self.workers_per_launch = workers_per_launch
        self.manifest: Manifest = manifest_of([*range(0, rows, math.isqrt(rows)), rows])
        self.clock = Clock()
        self.bucket = VirtualBucket(self.clock)
        self.tally = Tally()

    def run(self) -> dict[str, Any]:
        workers = self.launches * self.workers_per_launch
        ideal_seconds = self.manifest.rows / workers / (sum(ROWS_PER_SECOND) / 2)
        launches = [
            SimulatedLaunch(self, n, ideal_seconds / 2 if n % VANISHING == 1 else math.inf)
            for n in range(self.launches)
        ]
        with (
            mock.patch("pipeline.store.cards.monotonic", lambda: self.clock.now),
            mock.patch("pipeline.store.cards.time.time", lambda: self.clock.now),
            mock.patch("pipeline.store.cards._is_local", lambda _: False),
            mock.patch("pipeline.store.picker.sleep", self.clock.sleep),
            mock.patch("pipeline.store.last_checks.sleep", self.clock.sleep),
        ):
            self.clock.run(launch.run for launch in launches)
        return self._figures(ideal_seconds)

    def _figures(self, ideal_seconds: float) -> dict[str, Any]:
        tally = self.tally
        requests = self.bucket.requests
        totals = {kind: counts.total() for kind, counts in requests.items()}
        writes = sum((requests[kind] for kind in WRITES), Counter[int]())
        reads = sum((requests[kind] for kind in READS), Counter[int]())
        waits = sorted(tally.lease_seconds)
        hasty = Counter(
            name
            for name, moments in self.bucket.writes.items()
            for earlier, later in itertools.pairwise(moments)
            if later - earlier < 1
        )
        return {
            "parts": len(self.manifest.shards),
            "shards begun": tally.computed,
            "from a checkpoint": tally.taken_over,
            "seconds of work for each worker": round(ideal_seconds),
            "last part at": round(tally.last_part_at),
            "_SUCCESS at": round(self.bucket.writes["_SUCCESS"][0]),
            "all gone at": round(self.clock.now),
            "seconds for a lease, median": round(waits[len(waits) // 2], 2),
            "seconds for a lease, longest": round(waits[-1], 2),
            "requests": sum(totals.values()),
            "requests by kind": totals,
            "most writes in a second": max(writes.values()),
            "most reads in a second": max(reads.values()),
            "writes within a second of the last to that name": dict(hasty),
        }
