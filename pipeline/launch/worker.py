"""One replica, as its launcher sees it: a process for each rank, which live and die together."""

import contextlib
import dataclasses
import functools
import secrets
import tempfile
from queue import SimpleQueue
from typing import Any

from pipeline.launch.devices import Device
from pipeline.launch.process import Process
from pipeline.worker.messages import (
    Command,
    Died,
    EndJob,
    Event,
    Failed,
    Heartbeat,
    JobEnded,
    Ready,
    Start,
    WorkerStats,
)

Inbox = SimpleQueue[tuple["Worker", Event] | None]


class Worker:
    """Its events arrive in the inbox. Only rank 0 takes part in the work with rows."""

    def __init__(self, replica: int, devices: list[Device], inbox: Inbox) -> None:
        self.replica = replica  # its number among the dp workers
        self.devices = devices
        self.alive = True
        self._has_model = False
        self._has_job = False
        # While these differ, its events are those of a job that is over.
        self._ends_sent = 0
        self._ends_heard = 0
        self._held = contextlib.ExitStack()
        self.begin_job(inbox)
        self._start()

    def begin_job(self, inbox: Inbox) -> None:
        self.ready: Ready | None = None
        self.stats = WorkerStats()
        self.wants = 0  # rows asked for and not yet given
        self.shards: set[int] = set()
        self.trying: range | None = None
        self.saves_due = 0
        self.awaits_image = False
        self.progress = 0
        self.phase = "loading"
        self.silent_seconds = [0.0] * len(self.devices)
        self.stalled_seconds = 0.0
        self.death: str | None = None
        self._inbox: Inbox | None = inbox

    def end_job(self) -> None:
        """It drops its rows, and keeps its model."""
        self._inbox = None
        if self._has_job:
            self._has_job = False
            self._ends_sent += 1
            self.send(EndJob())

    def __str__(self) -> str:
        return "Worker {rank} ({device} on {host}, pid {pid})".format_map(self.describe())

    def describe(self, rank: int = 0) -> dict[str, Any]:
        process, device = self._processes[rank], self.devices[rank].name(rank)
        # On disk, a replica's number is called its rank.
        return {"rank": self.replica, "host": process.host, "pid": process.pid, "device": device}

    @property
    def stranded(self) -> bool:
        """Whether one of its nodes is gone, so that it cannot be restarted."""
        return any(device.node and device.node.lost for device in self.devices)

    def blame(self, rank: int, cause: str) -> str:
        if len(self.devices) == 1:
            return cause
        process = self._processes[rank]
        return f"lost its rank {rank} (on {process.host}, pid {process.pid}), which {cause}"

    def brief(self, start: Start) -> None:
        self._has_job = True
        if self._has_model:
            self.send(start)
            return
        self._has_model = True
        place = self._meeting_place() if len(self.devices) > 1 else None
        for rank, process in enumerate(self._processes):
            engine = dataclasses.replace(start.engine, rank=rank, rendezvous=place)
            process.send(dataclasses.replace(start, engine=engine))

    def send(self, command: Command) -> None:
        self._processes[0].send(command)

    def kill(self) -> None:
        self.alive = False
        for process in self._processes:
            process.kill()
        self._held.close()

    def join(self, seconds: float) -> None:
        for process in self._processes:
            process.join(seconds / len(self._processes))

    def _start(self) -> None:
        self._processes = [
            (device.node.spawn if device.node else Process)(
                device, functools.partial(self._hear, rank)
            )
            for rank, device in enumerate(self.devices)
        ]

    def _meeting_place(self) -> str:
        if len(nodes := {device.node for device in self.devices}) > 1:
            from torch.distributed import TCPStore

            address = next(filter(None, nodes)).launcher_address
            self._store = TCPStore(address, 0, is_master=True, wait_for_workers=False)
            return f"tcp://{address}:{self._store.port}"
        if nodes != {None}:
            return f"file:///tmp/arriero-ranks-{secrets.token_hex(16)}"
        folder = tempfile.TemporaryDirectory(prefix="arriero-", ignore_cleanup_errors=True)
        return f"file://{self._held.enter_context(folder)}/ranks"

    def _hear(self, rank: int, event: Event) -> None:
        self.silent_seconds[rank] = 0
        if isinstance(event, Died):
            self.alive = False
            event = dataclasses.replace(event, rank=rank)
        inbox = self._inbox
        if isinstance(event, JobEnded):
            self._ends_heard += 1
            return
        is_stale = self._ends_heard < self._ends_sent and not isinstance(event, Died | Failed)
        if inbox is None or is_stale:
            return
        if rank == 0 and isinstance(event, Heartbeat):
            self.phase = event.phase
        if rank == 0 or not isinstance(event, Heartbeat):
            inbox.put((self, event))
