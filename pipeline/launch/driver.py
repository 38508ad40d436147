"""Takes a job that is ready to `_SUCCESS`, which it writes only for what is really stored."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from pipeline.base.errors import JobError, Stopped
from pipeline.base.redaction import redacted
from pipeline.launch.background import Background, ends_within
from pipeline.launch.pool import WorkerPool
from pipeline.launch.run_log import RunLog
from pipeline.launch.summary import Timeline, in_words, summarise
from pipeline.launch.supervisor import Supervisor, check_error_rate
from pipeline.prepare.job import Input, Job
from pipeline.store.activity import Activity
from pipeline.store.cards import OwnCard
from pipeline.store.contents import home_of
from pipeline.store.last_checks import LastChecks
from pipeline.store.manifest import MANIFEST, Manifest
from pipeline.store.parts import encode_part, part_name
from pipeline.store.peers import Peers
from pipeline.store.storage import Storage
from pipeline.store.store import Store
from pipeline.worker.messages import LoadEngine

log = logging.getLogger(__name__)

ATTEMPTS = 2  # the second computes the parts that were lost during the first
LEASE_SECONDS = 60  # a takeover in error costs only compute
# For the summary and the log. A stop may take ten seconds, and saving has had six of them.
SECONDS_AFTER_A_STOP = 1.5
SECONDS_AFTER_A_FAILURE = 30.0


class RunDriver:
    def __init__(
        self,
        job: Job,
        manifest: Manifest,
        run_input: Input,
        storage: Storage,
        pool: WorkerPool,
        timeline: Timeline,
    ) -> None:
        self._job = job
        self._manifest = manifest
        self._input = run_input
        self._storage = storage
        self._pool = pool
        self._timeline = timeline
        self._started = False
        self._has_computed = False
        self._has_checked = False
        self._log: RunLog | None = None
        self._last_checks: LastChecks | None = None
        stall_seconds = min(LEASE_SECONDS, job.config.launcher.stall_seconds)
        self._card = OwnCard(storage, home_of(manifest), stall_seconds)
        self._peers = Peers(storage, self._card)
        self._store = Store(storage, manifest, job.config.checkpoint.verify, lazy=True)
        self._came_after_the_end = self._store.was_finished

    @property
    def speaks_for_the_run(self) -> bool:
        """Of a thousand launches, only a few write `summary.json` and work out the score."""
        return self._peers.is_senior or self._has_checked or self._came_after_the_end

    def run(self, load_engine: LoadEngine, keeps_log: bool) -> None:
        with self._summarised():
            self._start_workers(load_engine)  # first, so that the weights load meanwhile
            self._join()
            if self._store.succeeded:
                self._store.finish()
                return
            if keeps_log:
                self._log = RunLog(self._storage, self._card.beat_seconds)
            limit = self._job.config.max_error_rate
            self._last_checks = LastChecks(self._store, self._card, self._peers, limit)
            self._compute(load_engine)
            if self._last_checks.wait_for_turn() or not self._take_peers_word():
                self._check(load_engine, self._last_checks)
            self._store.finish()

    def _start_workers(self, load_engine: LoadEngine) -> None:
        rows_left = self._manifest.rows - self._store.rows_done
        if rows_left and not self._started:
            self._started = True
            self._pool.start(self._job, load_engine, rows_left)

    def _join(self) -> None:
        # Before the first lease, or a peer would take this launch for dead.
        self._card.beat(True, self._pool.describe(), activity=Activity("loading"))
        self._peers.look()
        self._read_footers()

    def _read_footers(self) -> None:
        # The cards of a fleet that was killed at the end would make every later launch a junior.
        if self._peers.is_senior or self._store.was_finished or self._job.config.checkpoint.verify:
            self._store.read_footers(self._card.beat_if_due)
        self._store.reopen_if_incomplete()

    def _take_peers_word(self) -> bool:
        """For the figures of the finished run. False if a part has been lost since."""
        self._store = Store(self._storage, self._manifest, lazy=True)
        self._read_footers()
        return self._store.succeeded

    def _check(self, load_engine: LoadEngine, last_checks: LastChecks) -> None:
        self._has_checked = True
        for attempt in range(ATTEMPTS):
            if attempt:
                self._compute(load_engine)
            self._require_own_folder()
            with last_checks.failure_shared():
                self._input.require_same_data()
            self._read_parts_back()
            if self._store.complete:
                break
        with last_checks.failure_shared():
            self._judge_parts()

    def _judge_parts(self) -> None:
        if not self._store.complete:
            raise JobError(
                f"Parts in {self._storage.root} keep being deleted or damaged after they are "
                "written. Check the storage, and what else writes there. The same command resumes."
            )
        self._store.keep_footers()
        limit = self._job.config.max_error_rate
        admitted = self._manifest.rows - self._store.left_out_rows
        check_error_rate(self._store.failed_rows, admitted, limit, self._pool)

    def _compute(self, load_engine: LoadEngine) -> None:
        job = self._job
        if self._store.complete:
            return
        if self._manifest.rows == 0:
            nothing = pa.Table.from_batches([], job.outputs.schema)
            self._store.commit(0, encode_part(nothing, job.run_id, 0, {}, [], {}))
            return
        if self._has_computed:
            self._pool.restart()
        else:
            self._has_computed = True
            self._start_workers(load_engine)
            import pandas  # noqa: F401 - Arrow does at the first row, when workers are waiting

            self._input.earlier.index()
        Supervisor(
            job, self._pool, self._store, self._card, self._peers, self._input, self._timeline
        ).run()

    def _read_parts_back(self) -> None:
        """A store counts a part once, and would not notice what became of it afterwards."""
        self._store = Store(self._storage, self._manifest, verify=True, lazy=True)
        self._store.read_footers(self._card.beat_if_due)
        self._store.reopen_if_incomplete()
        for shard in self._store.missing:
            log.warning("%s has gone since it was written.", part_name(shard))

    def _require_own_folder(self) -> None:
        found = self._storage.read(MANIFEST)
        if found is None or self._manifest.run_id.encode() not in found:
            raise JobError(
                f"{self._storage.root}, or its folder _run, was removed or moved during the run. "
                "If it was moved, give the new place as output, and the run resumes."
            )

    @contextlib.contextmanager
    def _summarised(self) -> Iterator[None]:
        """However the launch ends. `status` and the report repeat its `error`."""
        try:
            yield
        except Stopped as stop:
            self._leave(f"Stopped by {stop}.", SECONDS_AFTER_A_STOP)
            raise
        except BaseException as failure:
            self._leave(redacted(str(failure)) or type(failure).__name__, SECONDS_AFTER_A_FAILURE)
            raise
        self._leave(None, None)

    def _leave(self, error: str | None, seconds: float | None) -> None:
        """An outage holds it up for so many seconds at most."""
        if self._log:
            self._log.end(error)
        summary = summarise(self._store, self._pool.everyone, self._timeline) | {"error": error}
        with contextlib.closing(Background("farewell", self._pool.wake)) as thread:
            written = thread.start(partial(self._write_last_words, summary))
            is_in_time = ends_within(written, seconds)
        failure = written.exception() if is_in_time else None
        if isinstance(failure, JobError):  # the folder's loss is the cause behind any other error
            raise failure
        for line in in_words(summary, str(self._storage.root)).splitlines():
            if self._storage.lasts or line.startswith("Warning"):
                print(line, flush=True)
        if failure and not (error and isinstance(failure, OSError)):
            raise failure
        if failure or not is_in_time:
            log.warning("Warning: this launch's summary and log have not been saved.")

    def _write_last_words(self, summary: dict[str, Any]) -> None:
        if summary["error"]:
            self._require_own_folder()
        # The card first: removing a file needs no room on a disk.
        writes: list[Callable[[], None]] = [
            self._card.leave,
            partial(self._store.write_summary, summary, self.speaks_for_the_run),
        ]
        if self._log:
            writes.append(self._log.save)
        if self._last_checks:
            writes.append(self._last_checks.release)
        self._storage.together(*writes)
