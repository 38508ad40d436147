"""Runs a job on this node's devices."""

import contextlib
import errno

from engine import Engine
from pipeline.config import Config
from pipeline.errors import JobError
from pipeline.job import Preparation
from pipeline.launch.crew import Crew
from pipeline.launch.devices import assign_devices
from pipeline.launch.summary import Timeline, in_words, summarise
from pipeline.launch.supervisor import Supervisor, check_error_rate
from pipeline.store import Store
from pipeline.store.disk import Disk
from pipeline.store.parts import encode_part
from pipeline.worker.messages import LoadEngine


def launch(config: Config, load_engine: LoadEngine = Engine.load, disk: Disk | None = None) -> None:
    """Returns once every row is committed."""
    timeline, disk = Timeline(), disk or Disk(config.output_folder())
    try:
        with contextlib.ExitStack() as stack:
            preparation = Preparation(config, disk)
            stack.callback(preparation.earlier.close)
            crew = Crew(assign_devices(config), config.launcher)
            stack.callback(crew.dismiss)
            job, manifest, rows = preparation.finish(crew.live[0].devices[0].local_name)
            store = Store(disk, manifest, config.checkpoint.verify)
            stack.callback(_summarise, store, crew, timeline)
            if manifest.rows == 0 and not store.complete:
                nothing = job.outputs.schema.empty_table()
                store.commit(0, encode_part(nothing, job.run_id, 0, {}, [], {}))
            if not store.complete:
                crew.start(job, load_engine)
                import pandas  # noqa: F401 - Arrow does at the first row, when workers are waiting

                rows.earlier.index()
                Supervisor(config, crew, store, rows, timeline).run()
            if not store.succeeded:
                check_error_rate(store.failed_rows, manifest.rows, config.max_error_rate, crew)
            store.finish()
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        problem = "The disk or its quota is full" if full else "A file operation failed"
        raise JobError(
            f"{problem}: {error}. What is in {disk.root} is kept, and the same command resumes."
        ) from None


def _summarise(store: Store, crew: Crew, timeline: Timeline) -> None:
    summary = summarise(store, crew.everyone, timeline)
    print(in_words(summary, str(store.disk.root)), flush=True)
    store.write_summary(summary)
