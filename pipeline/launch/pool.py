"""Keeps a worker on each device: notices a hang, and replaces the dead."""

import dataclasses
import logging
import queue
from collections import Counter
from collections.abc import Iterator
from time import monotonic
from typing import TYPE_CHECKING, Any

from engine import EngineConfig
from pipeline.base.errors import JobError
from pipeline.config.schema import Config, Launcher
from pipeline.launch.devices import Device
from pipeline.launch.worker import Inbox, Worker
from pipeline.worker.messages import Event, Heartbeat, LoadEngine, Start

if TYPE_CHECKING:  # workers are started before the launcher has imported Arrow
    from pipeline.prepare.job import Job

log = logging.getLogger(__name__)

SILENT_SECONDS = 30
LOADING_PATIENCE = 10  # loading shows no progress, and a slow import can block the heartbeat
EXIT_SECONDS = 1.5
# Low guesses, since a job that is expected to be long spends time on tuning.
PROMPT_TOKENS = 64
ANSWER_TOKENS = 256


class WorkerPool:
    def __init__(self, replicas: list[list[Device]], settings: Launcher) -> None:
        """The workers import their libraries at once, but load no weights until `start`."""
        self.replicas = replicas
        self._settings = settings
        self._loaded: object = None  # what tells the workers' model from any other
        self._inbox: Inbox = queue.SimpleQueue()
        self._deaths: Counter[int] = Counter()  # by replica, since it last saved any work
        nodes = Counter(device.node and device.node.name for own in replicas for device in own)
        self._most_on_a_node = max(nodes.values())
        self.everyone = [Worker(n, own, self._inbox) for n, own in enumerate(replicas)]
        self.live = list(self.everyone)

    @property
    def stranded(self) -> bool:
        return any(worker.stranded for worker in self.everyone)

    def describe(self) -> list[dict[str, Any]]:
        return [worker.describe() for worker in self.live]

    def begin_job(self) -> None:
        """For any job but the first. A worker that has died since the last one is replaced."""
        self._inbox = queue.SimpleQueue()
        self._deaths.clear()
        latest = {worker.replica: worker for worker in self.everyone}
        for worker in latest.values():
            worker.begin_job(self._inbox)
        self.everyone = [w if w.alive else self._successor(w) for w in latest.values()]
        self.live = list(self.everyone)

    def end_job(self) -> None:
        for worker in self.live:
            worker.end_job()

    def start(self, job: "Job", load_engine: LoadEngine, rows_left: int) -> None:
        self._job = job
        self._load_engine = load_engine
        engine = self._engine_config()
        loaded = (engine, job.model.fingerprint, job.model.tokenizer_folder, job.config.legacy)
        if self._loaded not in (None, loaded):
            self.everyone = [self._successor(worker) for worker in self.live]
            self.live = list(self.everyone)
        self._loaded = loaded
        tokens = rows_left * _tokens_per_row(job.config) // len(self.live)
        self._engine = dataclasses.replace(engine, expected_tokens=tokens)
        for worker in self.live:
            self._brief(worker)

    def restart(self) -> None:
        """For shards that must be computed again. A worker that has dropped one may still have
        its requests in the engine, and would take their tokens for those of the new ones."""
        self.live = [self._successor(worker) for worker in self.live]
        self.everyone += self.live
        for worker in self.live:
            self._brief(worker)

    def receive(self, seconds: float) -> tuple[Worker, Event] | None:
        try:
            received = self._inbox.get(timeout=max(0, seconds))
        except queue.Empty:
            return None
        if received is None:
            return None
        worker, event = received
        if isinstance(event, Heartbeat) and event.progress != worker.progress:
            worker.progress, worker.stalled_seconds = event.progress, 0
        return (worker, event) if worker in self.live else None

    def wake(self) -> None:
        """Makes `receive` return now. Any thread may call it."""
        self._inbox.put(None)

    def hangs(self, seconds: float) -> Iterator[tuple[Worker, str]]:
        """Counts `seconds` more against each worker, and yields those past their limit."""
        for worker in list(self.live):
            # A worker that waits for rows is idle, not stalled.
            is_idle = worker.ready and not worker.shards
            worker.stalled_seconds = 0 if is_idle else worker.stalled_seconds + seconds
            for rank in range(len(worker.silent_seconds)):
                worker.silent_seconds[rank] += seconds
            cause = self._diagnose(worker)
            if cause:
                yield worker, cause

    def credit(self, worker: Worker) -> None:
        self._deaths[worker.replica] = 0

    def replace(self, worker: Worker, cause: str, excused: bool) -> None:
        """A death is `excused` when it serves to find the row behind earlier ones."""
        worker.kill()
        worker.death = cause
        self.live.remove(worker)
        if not excused:
            self._deaths[worker.replica] += 1
        if self._deaths[worker.replica] <= self._settings.max_restarts and not worker.stranded:
            log.warning("%s %s. It is restarted.", worker, cause)
            self.live.append(Worker(worker.replica, worker.devices, self._inbox))
            self.everyone.append(self.live[-1])
            self._brief(self.live[-1])
            return
        spent = f"{worker} {cause}"
        if not worker.stranded:
            spent += f", and launcher.max_restarts={self._settings.max_restarts} is spent"
        if not self.live:
            raise JobError(f"{spent}. Finished work is kept, and the same command resumes.")
        log.warning("%s. The others go on without it.", spent)

    def dismiss(self) -> None:
        """A worker holds nothing that outlives it, so it needs no notice."""
        deadline = monotonic() + EXIT_SECONDS
        for worker in self.live:
            worker.kill()
        for worker in self.everyone:
            worker.join(max(0, deadline - monotonic()))

    def _diagnose(self, worker: Worker) -> str | None:
        limit = self._settings.stall_seconds
        patience = 1 if worker.ready else LOADING_PATIENCE
        silence, rank = max((seconds, rank) for rank, seconds in enumerate(worker.silent_seconds))
        if silence > patience * min(SILENT_SECONDS, limit):
            return worker.blame(rank, f"hung: it has not answered for {silence:.0f} s")
        if worker.stalled_seconds > patience * limit and not worker.awaits_image:
            waited = f"{worker.stalled_seconds:.0f} s (see launcher.stall_seconds)"
            return f"hung: it has made no progress for {waited}"
        return None

    def _successor(self, worker: Worker) -> Worker:
        worker.kill()
        worker.join(EXIT_SECONDS)  # for its memory
        return Worker(worker.replica, worker.devices, self._inbox)

    def _brief(self, worker: Worker) -> None:
        worker.brief(Start(self._job, self._engine, self._load_engine, worker.describe()))

    def _engine_config(self) -> EngineConfig:
        config = self._job.config
        model = self._job.model
        kind = self.replicas[0][0].kind
        return EngineConfig(
            model=model.folder,
            device=kind,
            dtype=model.dtype,
            max_model_len=model.max_model_len,
            tuning=config.engine,
            replicas=self._most_on_a_node if kind == "cpu" else 1,
            tp=config.tp,
            pp=config.pp,
            hf_overrides=model.hf_overrides,
            model_config=model.model_config,
            images=self._job.prompts.has_images,
            trust_remote_code=config.trust_remote_code,
            quantization=config.quantization,
            kv_cache_dtype=config.kv_cache_dtype,
        )


def _tokens_per_row(config: Config) -> int:
    if config.task.name != "generate":
        return PROMPT_TOKENS
    answer = min(config.sampling.max_tokens or ANSWER_TOKENS, ANSWER_TOKENS)
    return PROMPT_TOKENS + config.sampling.n * answer
