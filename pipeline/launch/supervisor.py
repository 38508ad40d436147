"""The launcher's loop: hand out rows, keep what comes back, checkpoint, and replace the dead.

The loop itself waits for no disk and no source. Background threads do, so that a signal or a dead
worker is noticed at once, however slow those are.
"""

import contextlib
import logging
from collections import Counter
from functools import partial
from time import monotonic

from pipeline.base import signals
from pipeline.base.errors import JobError, Stopped
from pipeline.launch.background import Background
from pipeline.launch.dispatcher import ShardDispatcher
from pipeline.launch.pool import WorkerPool
from pipeline.launch.progress import Progress
from pipeline.launch.summary import Timeline
from pipeline.launch.unfinished import unfinished_verdict
from pipeline.launch.worker import Worker
from pipeline.launch.write_buffer import WriteBuffer
from pipeline.prepare.job import RATE_FROM_ROWS, Input, Job, too_many_errors
from pipeline.prompts.images import read_image_file
from pipeline.store.buckets.failures import BucketError
from pipeline.store.cards import OwnCard
from pipeline.store.peers import Peers
from pipeline.store.picker import ShardPicker
from pipeline.store.store import Store
from pipeline.worker import messages as m

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
SAVE_SECONDS = 6  # of the ten that a stop may take


def check_error_rate(failed: Counter[str], admitted: int, limit: float, pool: WorkerPool) -> None:
    example = next(filter(None, (worker.stats.first_error for worker in pool.everyone)), None)
    if problem := too_many_errors(failed, admitted, limit, example):
        raise JobError(problem)


class Supervisor:
    def __init__(
        self,
        job: Job,
        pool: WorkerPool,
        store: Store,
        card: OwnCard,
        peers: Peers,
        run_input: Input,
        timeline: Timeline,
    ) -> None:
        self._config = job.config
        self._pool = pool
        self._store = store
        self._input = run_input
        self._timeline = timeline
        self._card = card
        self._picker = ShardPicker(store, card, peers)
        self._progress = Progress(job, store, pool, timeline)
        self._reader = Background("reader", pool.wake)
        self._image_reader = Background("image reader", pool.wake)
        self._writer = Background("writer", pool.wake)
        self._leaser = Background("leaser", pool.wake)
        self._heartbeat = Background("heartbeat", pool.wake)
        self._threads = [
            self._reader,
            self._image_reader,
            self._writer,
            self._leaser,
            self._heartbeat,
        ]
        self._buffer = WriteBuffer(store, self._writer, self._committed)
        self._dispatcher = ShardDispatcher(
            store, self._picker, run_input.read, self._reader, self._leaser, self._buffer
        )
        self._polled_at = monotonic()
        self._saved_at = monotonic()
        self._polls_since_beat = 0
        self._moved = True  # since the last beat
        self._files_written = 0  # at the last poll

    def run(self) -> None:
        """Returns when every part exists, whoever wrote it."""
        with signals.held(), self._progress.shown():
            try:
                self._supervise()
            except Stopped:
                self._save_and_wait()
                raise
            except JobError:
                self._save_and_wait()
                self._finish_writing()
                raise
            finally:
                for thread in self._threads:
                    thread.close()

    def _supervise(self) -> None:
        try:
            while not (self._store.complete and self._storage_idle):
                signals.check()
                self._turn()
        except BucketError:
            signals.check()  # a signal makes the bucket's client give up on an outage
            raise

    @property
    def _storage_idle(self) -> bool:
        threads = (self._reader, self._leaser, self._heartbeat)
        return self._buffer.is_empty and all(thread.idle for thread in threads)

    def _turn(self) -> None:
        poll_at = self._polled_at + POLL_SECONDS
        save_at = self._saved_at + self._config.checkpoint.seconds
        if received := self._pool.receive(min(poll_at, save_at) - monotonic()):
            self._handle(*received)
        for thread in self._threads:
            thread.collect()
        self._dispatcher.dispatch(self._pool.live)
        if monotonic() >= save_at:
            self._saved_at = monotonic()
            for worker in self._pool.live:
                if not worker.saves_due:
                    self._ask_to_save(worker)
        if monotonic() >= poll_at:
            self._poll()
        self._progress.refresh()

    def _handle(self, worker: Worker, event: m.Event) -> None:
        match event:
            case m.Ready():
                # A worker has just loaded it from disk. Its rows are read after this check.
                self._reader.submit(self._input.require_same_model)
                if event.rank == 0:
                    worker.ready = event
                    self._timeline.mark("loaded")
                self._progress.announce(worker, event)
            case m.RequestWork(rows):
                worker.wants = rows
                self._timeline.mark("first row")
                self._dispatcher.enqueue(worker)
            case m.Lookup(hashes):
                worker.send(m.Found(self._input.earlier.find(hashes)))
            case m.Read(path):
                worker.awaits_image = True
                read = partial(read_image_file, path)
                self._image_reader.submit(read, partial(self._send_image, worker))
            case m.Trying(group):
                worker.trying = group
            case m.Update():
                self._keep(worker, event)
                self._check_errors()
                if event.parts:
                    self._dispatcher.enqueue(worker)
            case m.Notice(text):
                self._progress.warn(text)
            case m.Failed(reason):
                worker.shards.clear()  # it saved them on its way out
                raise JobError(f"{worker} failed. {reason}")
            case m.Died(cause, rank):
                cause = worker.blame(rank, cause)
                if not worker.stranded:  # no row takes a node down
                    self._dispatcher.bisector.accuse(worker, cause)
                self._replace(worker, cause, excused=bool(worker.trying and worker.shards))

    def _send_image(self, worker: Worker, data: bytes | str) -> None:
        worker.awaits_image = False
        worker.stalled_seconds = 0  # the wait was the disk's doing
        worker.send(m.Content(data))

    def _keep(self, worker: Worker, update: m.Update) -> None:
        if update.stats.resumed_tokens and not worker.stats.resumed_tokens:
            log.info("%s goes on from checkpoints.", worker)
        self._dispatcher.store_update(worker, update)
        if update.stats.completion_tokens:
            self._timeline.mark("first token")
        if update.parts and worker.ready:
            self._progress.warn_of_other_numerics(worker.ready.numerics)
        if update.parts or update.checkpoints:
            self._pool.credit(worker)

    def _committed(self, shards: list[int]) -> None:
        self._timeline.mark("last part", again=True)
        self._leaser.submit(partial(self._picker.leases.release, shards))

    def _replace(self, worker: Worker, cause: str, excused: bool) -> None:
        self._dispatcher.take_back(worker)
        self._pool.replace(worker, cause, excused)
        self._check_crashes(idle=False)
        self._feed_all()

    def _feed_all(self) -> None:
        for worker in self._pool.live:
            self._dispatcher.enqueue(worker)
        self._dispatcher.dispatch(self._pool.live)

    def _poll(self) -> None:
        # Capped: after Ctrl-Z or a suspended job, the workers have not been running either.
        seconds = min(monotonic() - self._polled_at, 2 * POLL_SECONDS)
        self._polled_at = monotonic()
        self._note_movement()
        self._polls_since_beat += 1
        if self._polls_since_beat >= self._card.beat_seconds and self._heartbeat.idle:
            self._beat()
        for worker, cause in self._pool.hangs(seconds):
            self._replace(worker, cause, excused=False)
        starved = all(worker.wants and not worker.shards for worker in self._pool.live)
        self._check_crashes(idle=starved and self._dispatcher.is_idle and self._buffer.is_empty)
        self._check_unfinished()
        self._dispatcher.survey_if_due(self._pool.live)
        self._feed_all()  # a peer may have let go of its shards

    def _note_movement(self) -> None:
        """Peers take over from a launch that holds shards and does not move, whatever the cause."""
        has_written = self._buffer.files_written > self._files_written
        self._files_written = self._buffer.files_written
        busy = [worker for worker in self._pool.live if worker.shards]
        if busy:
            self._moved |= any(worker.stalled_seconds == 0 for worker in busy)
        elif not self._dispatcher.reading:
            self._moved |= has_written or self._buffer.is_empty

    def _beat(self) -> None:
        workers = self._pool.describe()
        rate = self._progress.rows_per_second()
        activity = self._progress.activity()
        self._heartbeat.submit(partial(self._card.beat, self._moved, workers, rate, activity))
        self._moved = False
        self._polls_since_beat = 0

    def _ask_to_save(self, worker: Worker) -> None:
        if worker.shards:
            worker.saves_due += 1
            worker.send(m.Save())

    def _save_and_wait(self) -> None:
        deadline = monotonic() + SAVE_SECONDS
        awaited = [worker for worker in self._pool.live if worker.shards]
        for worker in awaited:
            self._ask_to_save(worker)
        self._reader.close()
        while monotonic() < deadline:
            with contextlib.suppress(BucketError):  # what it leaves unsaved is named below
                self._writer.collect()
            if not awaited and self._buffer.is_empty:
                break
            received = self._pool.receive(deadline - monotonic())
            if received and received[0] in awaited:
                worker, event = received
                if isinstance(event, m.Update):
                    self._keep(worker, event)
                if worker.saves_due <= 0 or isinstance(event, m.Died):
                    awaited.remove(worker)
        if not self._buffer.is_empty:
            self._progress.warn(
                f"{self._store.storage.root} is slow or out of reach, so "
                f"{self._buffer.finished_rows:,} finished rows and the latest checkpoints of "
                f"{len(self._buffer.checkpoints()):,} shards have not been saved."
            )
        for worker in awaited:
            self._progress.warn(f"{worker} did not answer, so it keeps only its last checkpoint.")

    def _finish_writing(self) -> None:
        """A failure has no deadline, unless a signal comes too."""
        while not self._writer.idle:
            signals.check()
            self._pool.receive(POLL_SECONDS)
            self._writer.collect()

    def _check_crashes(self, idle: bool) -> None:
        if verdict := self._dispatcher.bisector.verdict(self._config.skip_rows, idle):
            raise JobError(verdict)

    def _check_unfinished(self) -> None:
        skipped = self._config.skip_rows
        if verdict := unfinished_verdict(self._pool.live, skipped, self._dispatcher.is_idle):
            raise JobError(verdict)

    def _check_errors(self) -> None:
        live = self._pool.live
        held_rows = sum(map(self._dispatcher.rows_held, live))
        admitted = held_rows + self._buffer.finished_rows + self._store.rows_in_footers
        admitted -= self._store.left_out_rows
        if admitted >= RATE_FROM_ROWS:  # a smaller job is judged once its rows are stored
            failed = sum((worker.stats.open_failures for worker in live), self._store.failed_rows)
            check_error_rate(failed, admitted, self._config.max_error_rate, self._pool)
