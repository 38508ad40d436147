"""Passes the engine's tokens to the output processor, and what comes of them to the launcher."""

import contextlib
import threading
import time
from collections.abc import Iterator

from engine import EngineClient, Loaded, StepOutput, TokenBatch, peak_memory_bytes
from pipeline.worker.channel import Channel, JobOver
from pipeline.worker.open_rows import OpenRow
from pipeline.worker.output_processor import OutputProcessor
from pipeline.worker.request_queue import RequestQueue

REPORT_SECONDS = 0.5


class Collector:
    """Any thread may call it: a lock guards the output processor."""

    def __init__(
        self,
        channel: Channel,
        engine: EngineClient,
        loaded: Loaded,
        request_queue: RequestQueue,
        output_processor: OutputProcessor,
    ) -> None:
        self._channel = channel
        self._engine = engine
        self._slab_bytes = loaded.limits.slab_bytes
        self._request_queue = request_queue
        self._output_processor = output_processor
        self._stats = output_processor.stats
        self._stats.weight_bytes = loaded.limits.weight_bytes
        self._lock = threading.Condition()
        self._reported_at = 0.0
        self.closed = False

    def run(self) -> None:
        """Returns when the engine has been reset."""
        try:
            while steps := self._engine.outputs():
                self._collect(steps)
        except BaseException:
            self.save()
            raise

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._lock.notify_all()

    def open(self, rows: list[OpenRow]) -> None:
        with self._lock:
            self._output_processor.open(rows)
            self._report()

    def drop(self, shard: int) -> None:
        with self._lock:
            self._output_processor.drop(shard)
            self._report()

    def save(self) -> None:
        with self._lock:
            self._report(save=True)

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Within it, the caller may use the output processor itself."""
        with self._lock:
            yield
            self._report_if_due()

    def wait_until_at_most(self, rows: int) -> None:
        with self._lock:
            self._lock.wait_for(lambda: self.closed or self._output_processor.active_rows <= rows)
        if self.closed:
            raise JobOver

    def _collect(self, steps: list[StepOutput]) -> None:
        self._channel.progress += len(steps)
        taken = self._request_queue.remove([ticket for step in steps for ticket in step.taken])
        tokens = TokenBatch.join([step.tokens for step in steps])
        processor = self._output_processor
        with self._lock:
            awaits_first_token = not self._stats.completion_tokens
            processor.mark_begun(taken)
            unwanted = processor.take(tokens)
            self._measure(steps[-1])
            if awaits_first_token:
                self._report()
            else:
                self._report_if_due()
        self._engine.abort(unwanted)

    def _measure(self, step: StepOutput) -> None:
        self._stats.preemptions = step.stats.preemptions
        self._stats.drafted_tokens = step.stats.drafted_tokens
        self._stats.accepted_tokens = step.stats.accepted_tokens
        self._stats.computed_prompt_tokens = step.stats.computed_prompt_tokens
        self._stats.peak_cache_bytes = step.stats.peak_slabs * self._slab_bytes
        self._stats.peak_memory_bytes = step.peak_memory_bytes + peak_memory_bytes()

    def _report_if_due(self) -> None:
        processor = self._output_processor
        is_due = time.monotonic() - self._reported_at > REPORT_SECONDS
        if is_due or processor.parts or not processor.active_rows:
            self._report()

    def _report(self, save: bool = False) -> None:
        self._channel.send(self._output_processor.update(save))
        self._reported_at = time.monotonic()
        self._lock.notify_all()
