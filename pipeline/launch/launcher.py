"""Runs a job on this node's devices, with those of a node group of Slurm tasks, or on Ray.

A row's way: `Preparation` scans the input, and `RunDriver` starts a `Supervisor`, whose
`ShardDispatcher` sends shards to the workers. In a worker, the `Feeder` turns rows into requests,
and the `OutputProcessor` turns tokens into a part, which the dispatcher commits to the `Store`.
"""

import contextlib
import errno
import importlib.util
from collections.abc import Iterator

from engine import Engine
from pipeline.base.errors import JobError
from pipeline.config.schema import Config
from pipeline.grading.last_line import check_grader, print_score
from pipeline.launch.background import meanwhile
from pipeline.launch.cluster.node_group import NodeGroup
from pipeline.launch.devices import Device, assign_devices
from pipeline.launch.driver import RunDriver
from pipeline.launch.pool import WorkerPool
from pipeline.launch.summary import Timeline
from pipeline.model.last_opened import LastOpened
from pipeline.prepare.preparation import Preparation
from pipeline.store.buckets.failures import BucketError
from pipeline.store.opening import open_storage
from pipeline.store.storage import Storage
from pipeline.worker.messages import LoadEngine

PLACEMENT_KEYS = ("dp", "tp", "pp", "device", "gpu_ids", "launcher")


def launch(
    config: Config, load_engine: LoadEngine = Engine.load, storage: Storage | None = None
) -> None:
    """Runs one job, and returns once every row is committed."""
    with contextlib.closing(Session(load_engine)) as session:
        session.run(config, storage)


class Session:
    """Runs jobs one after another. A job takes over the last one's workers if they suit it."""

    def __init__(self, load_engine: LoadEngine = Engine.load) -> None:
        self._load_engine = load_engine
        self._models = LastOpened()
        self._held = contextlib.ExitStack()  # the workers and their devices
        self._placement: list[object] | None = None

    def run(self, config: Config, storage: Storage | None = None) -> None:
        timeline = Timeline()
        keeps_log = storage is None  # a storage that is handed in is scratch
        storage = storage or open_storage(config.output_folder())
        node_group = NodeGroup.find(config) if config.launcher.name == "local" else None
        if node_group and not node_group.leads:
            node_group.lend()
            return
        with _file_errors_explained(storage), contextlib.ExitStack() as stack:
            lent = None
            if node_group:  # the other nodes lend their devices for one job
                lent = stack.enter_context(node_group.lead())
                stack.callback(self.close)
            preparation = Preparation(config, storage, self._models)
            stack.callback(preparation.earlier.close)
            pool = self._pool_for(config, lent)
            stack.callback(pool.end_job)
            with meanwhile("probe", storage.probe):
                preparation.open_model()  # while the workers import their libraries
            oldest = _oldest(pool.replicas)
            job, manifest, run_input = preparation.build_job(oldest.local_name, oldest.capability)
            check_grader(config.eval, manifest)
            driver = RunDriver(job, manifest, run_input, storage, pool, timeline)
            driver.run(self._load_engine, keeps_log)
            if driver.speaks_for_the_run:
                print_score(config.eval, manifest, storage)

    def close(self) -> None:
        self._placement = None
        self._held.close()

    def _pool_for(self, config: Config, lent: list[list[Device]] | None) -> WorkerPool:
        placement: list[object] = [getattr(config, key) for key in PLACEMENT_KEYS]
        if placement == self._placement and not self._pool.stranded:
            self._pool.begin_job()
            return self._pool
        self.close()
        replicas = lent or self._held.enter_context(_replicas(config))
        self._pool: WorkerPool = WorkerPool(replicas, config.launcher)
        self._held.callback(self._pool.dismiss)
        self._placement = placement
        return self._pool


@contextlib.contextmanager
def _file_errors_explained(storage: Storage) -> Iterator[None]:
    try:
        yield
    except BucketError as error:
        raise JobError(str(error)) from None
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        problem = "The disk or its quota is full" if full else "A file operation failed"
        raise JobError(
            f"{problem}: {error}. What is in {storage.root} is kept, and the same command resumes."
        ) from None


def _oldest(replicas: list[list[Device]]) -> Device:
    """The run's dtype must be one that this device has."""
    devices = [device for replica in replicas for device in replica]
    return min(devices, key=lambda device: device.capability or (0, 0))


def _replicas(config: Config) -> contextlib.AbstractContextManager[list[list[Device]]]:
    if config.launcher.name == "local":
        return contextlib.nullcontext(assign_devices(config))
    if not importlib.util.find_spec("ray"):
        raise JobError("launcher=ray needs Ray on every node: pip install ray.")
    from pipeline.launch.cluster.ray_cluster import replicas_on_ray

    return replicas_on_ray(config)
