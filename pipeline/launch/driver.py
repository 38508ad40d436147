"""Takes a job that is ready to `_SUCCESS`, which it writes only for what is really on disk."""

import contextlib
import logging
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from engine import EngineError
from pipeline.base.errors import JobError, Stopped
from pipeline.launch.devices import host_name
from pipeline.launch.pool import WorkerPool
from pipeline.launch.summary import Timeline, in_words, summarise
from pipeline.launch.supervisor import Supervisor, check_error_rate
from pipeline.prepare.job import Input, Job
from pipeline.store.manifest import MANIFEST, Manifest
from pipeline.store.parts import encode_part, part_name
from pipeline.store.storage import Storage
from pipeline.store.store import Store
from pipeline.worker.messages import LoadEngine

log = logging.getLogger(__name__)

ATTEMPTS = 2  # the second computes the parts that were lost during the first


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
        self._store = Store(storage, manifest, job.config.checkpoint.verify)
        self._started = False

    def run(self, load_engine: LoadEngine, keeps_log: bool) -> None:
        with self._summarised(), contextlib.ExitStack() as stack:
            if not self._store.succeeded:
                if keeps_log:
                    stack.enter_context(_log_in(self._storage.root / "_run/logs"))
                self._compute_and_check(load_engine)
            self._store.finish()

    def _compute_and_check(self, load_engine: LoadEngine) -> None:
        for _ in range(ATTEMPTS):
            self._compute(load_engine)
            if self._store.succeeded:  # a peer has made these checks
                return
            self._read_parts_back()
            if self._store.complete:
                break
        else:
            raise JobError(
                f"Parts in {self._storage.root} keep being deleted or damaged after they are "
                "written. Check the disk, and what else writes there. The same command resumes."
            )
        self._input.require_same_data()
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
        if self._started:
            self._pool.restart()
        else:
            self._started = True
            self._pool.start(job, load_engine, self._manifest.rows - self._store.rows_done)
            import pandas  # noqa: F401 - Arrow does at the first row, when workers are waiting

            self._input.earlier.index()
        Supervisor(job, self._pool, self._store, self._input, self._timeline).run()

    def _read_parts_back(self) -> None:
        """A store counts a part once, and would not notice what became of it afterwards."""
        self._require_own_folder()
        self._store = Store(self._storage, self._manifest, verify=True)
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
        error = None
        try:
            yield
        except Stopped as stop:
            error = f"Stopped by {stop}."
            raise
        except BaseException as failure:
            error = str(failure) or type(failure).__name__
            raise
        finally:
            self._require_own_folder()  # its loss is the cause behind any other error
            summary = summarise(self._store, self._pool.everyone, self._timeline) | {"error": error}
            for line in in_words(summary, str(self._storage.root)).splitlines():
                if self._storage.lasts or line.startswith("Warning"):
                    print(line, flush=True)
            self._store.write_summary(summary)


@contextlib.contextmanager
def _log_in(folder: Path) -> Iterator[None]:
    """A file for each launch, so that a requeue or a peer overwrites none."""
    folder.mkdir(exist_ok=True)
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{host_name()}-{secrets.token_hex(2)}.log"
    with contextlib.closing(logging.FileHandler(folder / name, encoding="utf-8")) as handler:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logging.getLogger("pipeline").addHandler(handler)
        try:
            yield
        except (JobError, EngineError, Stopped) as error:
            handler.emit(logging.makeLogRecord({"msg": f"{type(error).__name__}: {error}"}))
            raise
        finally:
            logging.getLogger("pipeline").removeHandler(handler)
