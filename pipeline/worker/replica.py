"""A worker's three threads. Only the engine runs on the main one, so the device never waits for
a tokenizer or for Parquet.

    feed: units -> requests      step: requests -> tokens      collect: tokens -> parts
"""

import gc
import logging
import os
import resource
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable
from multiprocessing.connection import Connection
from queue import Queue

from engine import CacheTooSmall, EngineError, Output, Request
from pipeline.errors import JobError
from pipeline.model import load_tokenizer
from pipeline.tasks.generate import Generate
from pipeline.worker.ledger import Ledger, OpenUnit
from pipeline.worker.messages import Failed, Hungry, Notice, Ready, Report, Start
from pipeline.worker.ordering import by_prefix

# Samples ordered together. The first window is small, so that the engine starts soon.
FIRST_WINDOW, WINDOW = 512, 8192
REPORT_SECONDS = 0.5


def serve(connection: Connection) -> None:
    link = Link(connection)
    for package in ("engine", "pipeline"):
        logging.getLogger(package).addHandler(link)
    link.guard(lambda: Replica(link).run())


class Link(logging.Handler):
    """The connection to the launcher. Warnings go there too, to be printed once for all workers."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(logging.WARNING)
        self.receive = connection.recv
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, report: Report) -> None:
        with self._sending:
            self._connection.send(report)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Notice(record.getMessage()))

    def guard(self, work: Callable[[], None]) -> None:
        """Runs `work`. However it ends, the process ends too, with the reason sent."""
        try:
            work()
        except (EOFError, ConnectionError):  # the launcher is gone
            pass
        except (JobError, EngineError) as error:
            self.send(Failed(str(error)))
        except Exception as error:
            traceback.print_exc()
            self.send(Failed(f"{type(error).__name__}: {error}"))
        finally:
            os._exit(1)


class Replica:
    def __init__(self, link: Link) -> None:
        start: Start = link.receive()
        job = start.job
        self._link = link
        self._engine = start.load_engine(start.engine)
        tokenizer = load_tokenizer(job.model.tokenizer_folder, job.config.trust_remote_code)
        self._task = Generate(job.config, job.model, job.prompts, tokenizer)
        self._ledger = Ledger(start, self._task, self._engine.numerics)
        self._samples_per_row = job.config.sampling.n
        self._requests: deque[Request] = deque()
        self._aborts: deque[tuple[Hashable, int]] = deque()
        self._changed = threading.Condition()  # of the length of `_requests`
        # Bounded, so that a collector that falls behind holds the engine back.
        self._events: Queue[OpenUnit | list[Output]] = Queue(maxsize=64)

    def run(self) -> None:
        gc.freeze()  # or every full collection would walk all that the imports made
        limits = self._engine.limits
        self._link.send(Ready(self._engine.numerics, limits.num_blocks * limits.block_size))
        for work in (self._feed, self._collect):
            threading.Thread(target=self._link.guard, args=[work], daemon=True).start()
        try:
            while True:
                self._step()
        except CacheTooSmall as error:
            raise JobError(f"Row {error.request_id} cannot finish: {error}") from None
        finally:
            self._events.join()  # what has finished is kept

    def _feed(self) -> None:
        window = FIRST_WINDOW
        while True:
            rows = max(1, window // self._samples_per_row)
            with self._changed:
                while len(self._requests) > rows // 4:
                    self._changed.wait()
            self._link.send(Hungry(rows))
            units = [OpenUnit.start(unit, self._task) for unit in self._link.receive()]
            for unit in units:
                self._events.put(unit)
            ordered = by_prefix([request for unit in units for request in unit.requests])
            with self._changed:
                self._requests += ordered
                self._changed.notify_all()
            window = min(2 * window, WINDOW)

    def _step(self) -> None:
        engine = self._engine
        while self._aborts:
            engine.abort(*self._aborts.popleft())
        with self._changed:
            self._changed.wait_for(lambda: self._requests or engine.unfinished)
            while self._requests and engine.unfinished < 2 * engine.limits.max_num_seqs:
                engine.add(self._requests.popleft())
                self._changed.notify_all()
        self._events.put(engine.step())

    def _collect(self) -> None:
        ledger, reported = self._ledger, 0.0
        while True:
            event = self._events.get()
            first_token = not ledger.tally.completion_tokens
            if isinstance(event, OpenUnit):
                ledger.open(event)
            else:
                self._aborts += [(out.request_id, out.sample) for out in event if ledger.take(out)]
            urgent = ledger.parts or first_token or isinstance(event, OpenUnit)
            if urgent or time.monotonic() - reported > REPORT_SECONDS:
                self._report()
                reported = time.monotonic()
            self._events.task_done()

    def _report(self) -> None:
        tally, stats, limits = self._ledger.tally, self._engine.stats, self._engine.limits
        tally.steps, tally.preemptions = stats.steps, stats.preemptions
        tally.computed_prompt_tokens = stats.computed_prompt_tokens
        tally.weight_bytes = limits.weight_bytes
        tally.peak_cache_bytes = stats.peak_blocks * limits.block_bytes
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        tally.peak_memory_bytes = peak * (1 if sys.platform == "darwin" else 1024)
        self._link.send(tally)  # before the parts, since the last of those ends the run
        while self._ledger.parts:
            self._link.send(self._ledger.parts.pop(0))
