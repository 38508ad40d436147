"""Decides which shards each worker gets, and stores what comes back.

    supervisor: who gets what    reader: the input    leaser: leases    writer: the write buffer

A full write buffer holds back new rows, which bounds memory.
"""

import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from pipeline.launch.background import Background, ends_within
from pipeline.launch.bisector import CrashBisector
from pipeline.launch.worker import Worker
from pipeline.launch.write_buffer import WriteBuffer
from pipeline.sources.source import Rows
from pipeline.store.picker import Demand, Picked, ShardPicker
from pipeline.store.store import Store
from pipeline.worker.messages import Drop, Shard, Shards, Update

DISPATCH_BYTES = 1 << 27  # of input, after which a message gets no further shard
LEASE_PATIENCE_SECONDS = 3.0  # after which a bucket counts as out of reach


class ShardDispatcher:
    """Its public methods are for the supervisor's thread, and return at once."""

    def __init__(
        self,
        store: Store,
        picker: ShardPicker,
        read: Callable[[int], Rows],
        reader: Background,
        leaser: Background,
        buffer: WriteBuffer,
    ) -> None:
        self.bisector = CrashBisector()
        self.reading = False  # whether a shard is leased, and its rows are still on their way
        self._store = store
        self._manifest = store.manifest
        self._picker = picker
        self._read = read
        self._reader = reader
        self._leaser = leaser
        self._buffer = buffer
        self._assigned: set[int] = set()  # finished ones too
        self._waiting: deque[Worker] = deque()
        self._fetching = False
        self._overdue: Future[Picked] | None = None  # a lease that was not waited for
        self._rows_sent: dict[int, bytes] = {}  # by shard, pickled to keep them small

    @property
    def is_idle(self) -> bool:
        """Whether no rows are on their way to a worker, or held back from one."""
        return self._reader.idle and not self._buffer.is_full

    def rows_held(self, worker: Worker) -> int:
        return sum(map(self._manifest.size, worker.shards))

    def enqueue(self, worker: Worker) -> None:
        """Puts a worker in line for the rows that it has asked for, if any."""
        if worker.wants and worker not in self._waiting:
            self._waiting.append(worker)

    def dispatch(self, live: list[Worker]) -> None:
        """Has rows fetched for the next in line. One at a time keeps the input going forwards."""
        while self._waiting and not self._fetching and not self._buffer.is_full:
            worker = self._waiting.popleft()
            on_trial = any(map(self.bisector.suspects, worker.shards))
            if worker not in live or not worker.wants or on_trial:
                continue
            demand = self._demand(worker, alone=len(live) == 1)
            if demand.candidates:
                self._fetching = True
                trials = {shard: self._trials(shard) for shard in demand.solitary}
                fetch = partial(self._fetch, demand, trials, self._buffer.checkpoints())
                self._reader.submit(fetch, partial(self._assign, worker))

    def store_update(self, worker: Worker, update: Update) -> None:
        """Has its parts committed, and its checkpoints saved."""
        worker.stats = update.stats
        parts = {shard: data for shard, data in update.parts.items() if shard in worker.shards}
        for shard in parts:
            worker.shards.remove(shard)
            self._rows_sent.pop(shard, None)
        checkpoints = {}
        if update.checkpoints is not None:
            worker.saves_due -= 1
            for shard in worker.shards & update.checkpoints.keys():
                checkpoints[shard] = update.checkpoints[shard]
                self.bisector.credit(shard)
        self._buffer.add(parts, checkpoints)

    def take_back(self, worker: Worker) -> None:
        """Their leases are kept, for the next worker that asks."""
        self._assigned -= worker.shards
        worker.shards = set()

    def survey_if_due(self, live: list[Worker]) -> None:
        """A peer may have finished shards, let go of them, or taken this launch for dead."""
        waiting = any(worker.wants for worker in live) and bool(self._unassigned())
        if self._leaser.idle and self._picker.is_survey_due(waiting):
            self._leaser.submit(self._picker.survey)
        for worker in live:
            finished = worker.shards - self._store.unfinished
            if finished and self._leaser.idle:
                self._leaser.submit(partial(self._close, finished), partial(self._drop, worker))

    def _unassigned(self) -> set[int]:
        return self._store.unfinished - self._assigned

    def _demand(self, worker: Worker, alone: bool) -> Demand:
        candidates = []
        suspected = set()
        for shard in sorted(self._unassigned()):
            if not self.bisector.suspects(shard):
                candidates.append(shard)
            elif self.bisector.may_try(shard, worker, alone):
                candidates.append(shard)
                suspected.add(shard)
        return Demand(worker.wants, self.rows_held(worker), candidates, frozenset(suspected))

    def _trials(self, shard: int) -> list[range]:
        return self.bisector.trials(shard, self._manifest.span(shard))

    def _assign(self, worker: Worker, shards: list[Shard]) -> None:
        self._fetching = False
        if shards and not worker.death:  # which may have come while its rows were being read
            indexes = {shard.index for shard in shards}
            self._assigned |= indexes
            worker.wants = 0
            worker.trying = None
            worker.shards |= indexes
            worker.send(Shards(shards))

    def _drop(self, worker: Worker, committed: set[int]) -> None:
        for shard in worker.shards & committed:
            worker.shards.remove(shard)
            self._rows_sent.pop(shard, None)
            worker.send(Drop(shard))

    # On the reader's thread.

    def _fetch(
        self, demand: Demand, trials: dict[int, list[range]], unwritten: dict[int, bytes]
    ) -> list[Shard]:
        shards = []
        size = 0
        for index, checkpoints in self._pick(demand).items():
            if index in unwritten:
                checkpoints = [*checkpoints, unwritten[index]]
            span = self._manifest.span(index)
            shard = Shard(index, span, self._rows_of(index), checkpoints, trials.get(index, []))
            shards.append(shard)
            size += shard.rows.table.nbytes
            if size > DISPATCH_BYTES:  # the others stay leased, and come first next time
                break
        return shards

    def _pick(self, demand: Demand) -> Picked:
        """Leases only save compute, so an outage is no reason to wait for one."""
        patience = 0 if self._overdue else LEASE_PATIENCE_SECONDS
        lease = self._overdue or self._leaser.start(partial(self._picker.lease, demand))
        is_overdue = self._store.storage.remote and not ends_within(lease, patience)
        if is_overdue and (shards := self._picker.guess(demand)):
            self._overdue = lease
            self._leaser.start(partial(self._picker.take, shards))
            return {shard: [] for shard in shards}
        self._overdue = None
        picked = lease.result()
        # One that was overdue answers an earlier demand.
        unassigned = [shard for shard in picked if shard in demand.candidates]
        return {shard: picked[shard] for shard in self._picker.fit(demand, unassigned)}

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

    # On the leaser's thread.

    def _close(self, shards: set[int]) -> set[int]:
        """Returns those that a peer has really committed."""
        committed = {shard for shard in shards if self._store.check(shard)}
        self._store.storage.sync()  # or their checkpoints could vanish before the parts are safe
        self._store.storage.map(self._store.checkpoints.discard, committed)
        self._picker.leases.release(committed)
        return committed
