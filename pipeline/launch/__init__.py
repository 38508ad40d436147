"""Runs a job on this node's devices."""

import contextlib

from engine import Engine, EngineConfig
from pipeline.config import Config
from pipeline.errors import JobError
from pipeline.job import Input, Job, Preparation
from pipeline.launch.dealer import Dealer
from pipeline.launch.devices import assign_devices
from pipeline.launch.process import Worker
from pipeline.launch.summary import Timeline, failed_rows, in_words, summarise
from pipeline.launch.supervisor import Supervisor, check_error_rate
from pipeline.store import Store
from pipeline.store.claims import Claims
from pipeline.store.disk import Disk
from pipeline.store.parts import encode_part
from pipeline.worker.messages import LoadEngine, Start


def launch(config: Config, load_engine: LoadEngine = Engine.load) -> None:
    """Returns once every row is committed."""
    timeline, disk = Timeline(), Disk(config.output_folder())
    try:
        with contextlib.ExitStack() as stack:
            preparation = Preparation(config, disk)
            workers = []
            # They import their libraries while the checks go on, but load no weights until told.
            for rank, device in enumerate(assign_devices(config)):
                workers.append(Worker(rank, device))
                stack.callback(workers[-1].stop)
            job, manifest, rows = preparation.finish(workers[0].device.local_name)
            store = Store(disk, manifest, config.checkpoint.verify)
            stack.callback(_summarise, store, workers, timeline)
            if manifest.rows == 0:
                store.commit(
                    0, encode_part(job.outputs.schema.empty_table(), job.run_id, 0, {}, {})
                )
            if not store.complete:
                _generate(job, rows, store, workers, timeline, load_engine)
            if not store.succeeded:
                example = next(filter(None, (w.tally.first_error for w in workers)), None)
                total, limit = manifest.rows, config.max_error_rate
                check_error_rate(failed_rows(store), total, total, limit, example)
                store.finish()
    except OSError as error:
        raise JobError(
            f"A file operation failed: {error}. Parts already in {disk.root} are kept, and the "
            "same command resumes."
        ) from None


def _generate(
    job: Job,
    rows: Input,
    store: Store,
    workers: list[Worker],
    timeline: Timeline,
    load_engine: LoadEngine,
) -> None:
    config, model = job.config, job.model
    claims = Claims(store.disk, store.home, len(workers))
    try:
        for worker in workers:
            engine = EngineConfig(
                model=model.folder,
                device=worker.device.kind,
                dtype=model.dtype,
                max_model_len=model.max_model_len,
                tuning=config.engine,
                replicas=len(workers) if worker.device.kind == "cpu" else 1,
            )
            worker.send(Start(job, engine, load_engine, worker.describe()))
        import pandas  # noqa: F401 - Arrow does at the first row, when the workers are waiting

        dealer = Dealer(store, claims, rows.read)
        Supervisor(workers, store, claims, dealer, timeline, config.max_error_rate).run()
    finally:
        claims.leave()


def _summarise(store: Store, workers: list[Worker], timeline: Timeline) -> None:
    summary = summarise(store, workers, timeline)
    print(in_words(summary, str(store.disk.root)), flush=True)
    store.write_summary(summary)
