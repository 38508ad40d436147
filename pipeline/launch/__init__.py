"""Runs a job on this node's devices, with those of a team of Slurm tasks, or on Ray."""

import contextlib
import errno
import importlib.util
import logging
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from engine import Engine, EngineError
from pipeline.config import Config
from pipeline.errors import JobError, Stopped
from pipeline.job import Preparation
from pipeline.launch.crew import Crew
from pipeline.launch.devices import Device, assign_devices, host_name
from pipeline.launch.summary import Timeline, in_words, summarise
from pipeline.launch.supervisor import Supervisor, check_error_rate
from pipeline.launch.team import Team
from pipeline.store import Store
from pipeline.store.disk import Disk
from pipeline.store.parts import encode_part
from pipeline.worker.messages import LoadEngine


def launch(config: Config, load_engine: LoadEngine = Engine.load, disk: Disk | None = None) -> None:
    """Returns once every row is committed."""
    timeline, logged, disk = Timeline(), disk is None, disk or Disk(config.output_folder())
    team = Team.find(config) if config.launcher.name == "local" else None
    if team and team.place:
        return team.lend()
    try:
        with contextlib.ExitStack() as stack:
            replicas = stack.enter_context(team.lead()) if team else None
            preparation = Preparation(config, disk)
            stack.callback(preparation.earlier.close)
            replicas = replicas or stack.enter_context(_replicas(config))
            crew = Crew(replicas, config.launcher)
            stack.callback(crew.dismiss)
            oldest = min((d for own in replicas for d in own), key=lambda d: d.capability or (0, 0))
            job, manifest, rows = preparation.finish(oldest.local_name, oldest.capability)
            store = Store(disk, manifest, config.checkpoint.verify)
            stack.callback(_summarise, store, crew, timeline)
            if manifest.rows == 0 and not store.complete:
                nothing = pa.Table.from_batches([], job.outputs.schema)
                store.commit(0, encode_part(nothing, job.run_id, 0, {}, [], {}))
            if not store.complete:
                if logged:
                    stack.enter_context(_log_in(disk.root / "_run/logs"))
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
    return None


def _replicas(config: Config) -> contextlib.AbstractContextManager[list[list[Device]]]:
    if config.launcher.name == "local":
        return contextlib.nullcontext(assign_devices(config))
    if not importlib.util.find_spec("ray"):
        raise JobError("launcher=ray needs Ray on every node: pip install ray.")
    from pipeline.launch.ray_cluster import replicas_on_ray

    return replicas_on_ray(config)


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


def _summarise(store: Store, crew: Crew, timeline: Timeline) -> None:
    summary = summarise(store, crew.everyone, timeline)
    print(in_words(summary, str(store.disk.root)), flush=True)
    store.write_summary(summary)
