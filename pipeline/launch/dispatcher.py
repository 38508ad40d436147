"""Decides which shards each worker gets, and stores what comes back.

    supervisor: who gets what    reader: the input    writer: leases, parts and checkpoints

Only the writer changes the store and the leases, so they need no lock. A lease waits in its queue
behind the parts that came earlier. So a slow disk holds back new rows, which bounds memory.
"""

import math
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pipeline.launch.background import Background
from pipeline.launch.bisector import CrashBisector
from pipeline.launch.worker import Worker
from pipeline.sources.source import Rows
from pipeline.store.leases import Leases
from pipeline.store.store import Store
from pipeline.worker.messages import Drop, Shard, Shards, Update

DISPATCH_BYTES = 1 << 27  # of input, after which a message gets no further shard


@dataclass(frozen=True)
class Demand:
    """What the reader is to fetch for one worker."""

    wanted_rows: int
    held_rows: int
    candidates: list[int]  # shards, in the order in which to try them
    trials: dict[int, list[range]]  # for those that are suspected of killing workers


class ShardDispatcher:
    """Its public methods are for the supervisor's thread, and return at once."""

    def __init__(
        self,
        store: Store,
        leases: Leases,
        read: Callable[[int], Rows],
        reader: Background,
        writer: Background,
    ) -> None:
        self.bisector = CrashBisector()
        self.reading = False  # whether a shard is leased, and its rows are still on their way
        self.being_saved: set[Worker] = set()  # whose checkpoints the writer has yet to write
        self._store = store
        self._manifest = store.manifest
        self._leases = leases
        self._read = read
        self._reader = reader
        self._writer = writer
        # Ascending, since the input is read forwards. Shards that a peer holds stay here.
        self._unassigned = [shard for shard in store.manifest.shards if shard not in store.parts]
        self._waiting: deque[Worker] = deque()
        self._fetching = False
        self._committing: set[int] = set()
        self._rows_sent: dict[int, bytes] = {}  # by shard, pickled to keep them small

    @property
    def rows_being_written(self) -> int:
        self._committing = {shard for shard in self._committing if shard not in self._store.parts}
        return sum(map(self._manifest.size, self._committing))

    def rows_held(self, worker: Worker) -> int:
        return sum(map(self._manifest.size, worker.shards))

    def enqueue(self, worker: Worker) -> None:
        """Puts a worker in line for the rows that it has asked for, if any."""
        if worker.wants and worker not in self._waiting:
            self._waiting.append(worker)

    def dispatch(self, live: list[Worker]) -> None:
        """Has rows fetched for the next in line. One at a time keeps the input going forwards."""
        while self._waiting and not self._fetching:
            worker = self._waiting.popleft()
            on_trial = any(map(self.bisector.suspects, worker.shards))
            if worker not in live or not worker.wants or on_trial:
                continue
            demand = self._demand(worker, alone=len(live) == 1)
            if demand.candidates:
                self._fetching = True
                self._reader.submit(partial(self._fetch, demand), partial(self._assign, worker))

    def store_update(self, worker: Worker, update: Update) -> None:
        """Has its parts committed, and its checkpoints saved."""
        worker.stats = update.stats
        for shard in worker.shards & update.parts.keys():
            worker.shards.remove(shard)
            self._committing.add(shard)
            self._writer.submit(partial(self._commit, shard, update.parts[shard]))
        if update.checkpoints is not None:
            held = {
                shard: data for shard, data in update.checkpoints.items() if shard in worker.shards
            }
            for shard in held:
                self.bisector.credit(shard)
            worker.saves_due -= 1
            self.being_saved.add(worker)
            save = partial(self._save, held)
            self._writer.submit(save, lambda _: self.being_saved.discard(worker))

    def take_back(self, worker: Worker) -> None:
        self._unassigned = sorted([*self._unassigned, *worker.shards])
        self._writer.submit(partial(self._release, list(worker.shards)))
        worker.shards = set()

    def drop_committed(self, worker: Worker) -> None:
        """A peer that took this launch for dead may have finished its shards."""
        if worker.shards:
            find = partial(self._find_committed, list(worker.shards))
            self._writer.submit(find, partial(self._drop, worker))

    def _demand(self, worker: Worker, alone: bool) -> Demand:
        self._unassigned = [shard for shard in self._unassigned if shard not in self._store.parts]
        candidates = []
        trials = {}
        for shard in self._unassigned:
            if not self.bisector.suspects(shard):
                candidates.append(shard)
            elif self.bisector.may_try(shard, worker, alone):
                candidates.append(shard)
                trials[shard] = self.bisector.trials(shard, self._manifest.span(shard))
        return Demand(worker.wants, self.rows_held(worker), candidates, trials)

    def _assign(self, worker: Worker, shards: list[Shard]) -> None:
        self._fetching = False
        indexes = {shard.index for shard in shards}
        if worker.death:  # while its rows were being read
            self._writer.submit(partial(self._release, list(indexes)))
        elif shards:
            self._unassigned = [shard for shard in self._unassigned if shard not in indexes]
            worker.wants = 0
            worker.trying = None
            worker.shards |= indexes
            worker.send(Shards(shards))

    def _drop(self, worker: Worker, committed: set[int]) -> None:
        for shard in worker.shards & committed:
            worker.shards.remove(shard)
            worker.send(Drop(shard))

    # On the reader's thread.

    def _fetch(self, demand: Demand) -> list[Shard]:
        """About the rows that are wanted, within one worker's share of what is unfinished."""
        room = self._writer.call(self._share) - demand.held_rows
        shards: list[Shard] = []
        rows = 0
        size = 0
        for index in demand.candidates:
            span = self._manifest.span(index)
            trials = demand.trials.get(index, [])
            if demand.held_rows or shards:  # a worker with nothing to do gets any one shard
                if rows + len(span) > room:
                    break
                if trials:
                    continue
            checkpoints = self._writer.call(partial(self._lease, index))
            if checkpoints is None:
                continue
            shard = Shard(index, span, self._rows_of(index), checkpoints, trials)
            shards.append(shard)
            rows += len(span)
            size += shard.rows.table.nbytes
            if trials or rows >= demand.wanted_rows or size > DISPATCH_BYTES:
                break
        return shards

    def _rows_of(self, shard: int) -> Rows:
        """Kept in case their worker dies, since a stream can only go back by starting again."""
        kept = self._rows_sent.get(shard)
        if kept is not None:
            return pickle.loads(kept)
        self.reading = True
        rows = self._read(shard)
        self.reading = False
        self._rows_sent[shard] = pickle.dumps(rows)
        return rows

    # On the writer's thread.

    def _share(self) -> int:
        return math.ceil((self._manifest.rows - self._store.rows_done) / self._leases.workers())

    def _lease(self, shard: int) -> list[bytes] | None:
        """The shard's checkpoints, or None if a peer holds it or has finished it."""
        leased = self._leases.take(shard)
        if self._store.check(shard):  # after leasing: a peer commits, and then releases
            self._leases.release(shard)
        elif leased:
            return self._store.checkpoints.read(shard)
        self._rows_sent.pop(shard, None)
        return None

    def _release(self, shards: list[int]) -> None:
        for shard in shards:
            self._leases.release(shard)

    def _save(self, checkpoints: dict[int, bytes]) -> None:
        for shard, data in checkpoints.items():
            self._store.checkpoints.write(shard, data)

    def _commit(self, shard: int, part: bytes) -> None:
        self._store.commit(shard, part)
        self._close(shard)

    def _find_committed(self, shards: list[int]) -> set[int]:
        committed = {shard for shard in shards if self._store.check(shard)}
        for shard in committed:
            self._store.storage.sync()  # or its checkpoints could vanish before its part is safe
            self._close(shard)
        return committed

    def _close(self, shard: int) -> None:
        self._rows_sent.pop(shard, None)
        self._leases.release(shard)
        self._store.checkpoints.discard(shard)
