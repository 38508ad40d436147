"""A worker process, as its launcher sees it."""

import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe

from pipeline.errors import JobError
from pipeline.launch.devices import Device
from pipeline.worker.messages import Ready, Report, Start, Tally, Unit


class Worker:
    def __init__(self, rank: int, device: Device) -> None:
        self.rank = rank
        self.device = device
        self.ready: Ready | None = None
        self.tally = Tally()
        self.wants = 0  # rows asked for and not yet given
        self.units: set[int] = set()
        self.connection, theirs = Pipe()
        with theirs:
            self._process = self._spawn(theirs)

    def _spawn(self, connection: Connection) -> subprocess.Popen[bytes]:
        numbers = [connection.fileno(), *(self.device.cores if self.device.kind == "cpu" else ())]
        # A fresh interpreter gets its device before torch loads, and needs no main guard from the
        # caller. With -P and our own path it imports what we did, not a pipeline.py that is nearby.
        path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        return subprocess.Popen(
            [sys.executable, "-Pm", "pipeline.worker", *map(str, numbers)],
            stdin=subprocess.PIPE,
            pass_fds=[connection.fileno()],
            env=os.environ | self.device.environment() | path,
        )

    def __str__(self) -> str:
        return "Worker {rank} ({device} on {host}, pid {pid})".format_map(self.describe())

    def describe(self) -> dict[str, object]:
        host, pid = socket.gethostname(), self._process.pid
        return {"rank": self.rank, "host": host, "pid": pid, "device": str(self.device)}

    def send(self, message: Start | list[Unit]) -> None:
        try:
            self.connection.send(message)
        except OSError:
            raise self._death() from None

    def receive(self) -> Report:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            raise self._death() from None

    def stop(self) -> None:
        """A worker holds nothing that outlives it, so it needs no notice."""
        with self._process, self.connection:
            self._process.kill()

    def _death(self) -> JobError:
        status = self._process.wait()
        how = f"exited with status {status}"
        if status < 0:
            how = f"was killed by {signal.Signals(-status).name}"
        if status == -signal.SIGKILL:
            how += ", which often means that the host ran out of memory"
        return JobError(f"{self} {how}. Finished parts are kept; the same command resumes.")
