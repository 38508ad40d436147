"""A worker process, as its launcher sees it."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from pipeline.launch.devices import Device
from pipeline.worker.messages import Died, Order, Ready, Report, Tally

Inbox = SimpleQueue[tuple["Worker", Report]]


class Worker:
    """Its reports arrive in the inbox, and the last is Died."""

    def __init__(self, rank: int, device: Device, inbox: Inbox) -> None:
        self.rank = rank
        self.device = device
        self.ready: Ready | None = None
        self.tally = Tally()
        self.wants = 0  # rows asked for and not yet given
        self.units: set[int] = set()
        self.trying: range | None = None
        self.saves_due = 0
        self.progress = 0
        self.silent_seconds = self.stalled_seconds = 0.0
        self.death: str | None = None
        self._inbox = inbox
        self._start()

    def __str__(self) -> str:
        return "Worker {rank} ({device} on {host}, pid {pid})".format_map(self.describe())

    def describe(self) -> dict[str, Any]:
        host, pid = socket.gethostname(), self._process.pid
        return {"rank": self.rank, "host": host, "pid": pid, "device": str(self.device)}

    def send(self, order: Order) -> None:
        self._outbox.put(order)

    def kill(self) -> None:
        self._process.kill()

    def join(self, seconds: float) -> None:
        """Not for ever: a process that is stuck in a driver cannot even be killed."""
        self._reader.join(seconds)

    def _start(self) -> None:
        self._oom_kills = oom_kills()
        self._outbox: SimpleQueue[Order | None] = SimpleQueue()
        ours, theirs = Pipe()
        with theirs:
            self._process = self._spawn(theirs)
        # Threads, since a frozen worker would block the launcher in the middle of a message.
        self._reader = threading.Thread(target=self._read, args=[ours], daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, args=[ours], daemon=True).start()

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

    def _read(self, connection: Connection) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._inbox.put((self, connection.recv()))
        self._outbox.put(None)
        with self._process:
            status = self._process.wait()
        self._inbox.put((self, Died(cause_of_death(status, oom_kills() > self._oom_kills))))

    def _write(self, connection: Connection) -> None:
        with connection:
            while (order := self._outbox.get()) is not None:
                with contextlib.suppress(OSError):  # the reader reports the death
                    connection.send(order)


def oom_kills() -> int:
    """How many processes Linux has killed for memory, on the host or in a cgroup."""
    path = Path("/proc/vmstat")
    found = path.exists() and re.search(r"^oom_kill (\d+)", path.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def cause_of_death(status: int, out_of_memory: bool) -> str:
    if status == -signal.SIGKILL and out_of_memory:
        return (
            "was killed for lack of host memory (lower dp or engine.kv_cache_gib, or ask for more)"
        )
    if status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"
