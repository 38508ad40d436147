"""Slow work, kept off the thread that supervises."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from typing import Any, TypeVar

from pipeline.store.buckets.threads import SIGNAL_SECONDS

Result = TypeVar("Result")

CLOSE_SECONDS = 0.3


def ends_within(future: Future[Any], seconds: float | None) -> bool:
    try:
        future.exception(seconds)
    except TimeoutError:
        return False
    return True


@contextlib.contextmanager
def meanwhile(name: str, work: Callable[[], None]) -> Iterator[None]:
    """Does `work` on another thread during the block. The end waits for it, and may raise."""
    with contextlib.closing(Background(name, lambda: None)) as thread:
        future = thread.start(work)
        yield
        while not ends_within(future, SIGNAL_SECONDS):
            pass
        future.result()


class Background:
    """A thread that does work in the order given, and calls `wake` when there is a result.

    It is not a ThreadPoolExecutor, which would keep the process alive while a read is stuck.
    """

    def __init__(self, name: str, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._uncollected: deque[tuple[Future[Any], Callable[[Any], None] | None]] = deque()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    @property
    def idle(self) -> bool:
        """Whether all that was submitted has been done and collected."""
        return not self._uncollected

    def submit(
        self, work: Callable[[], Result], then: Callable[[Result], None] | None = None
    ) -> None:
        future = self._enqueue(work)
        self._uncollected.append((future, then))
        future.add_done_callback(lambda _: self._wake())

    def collect(self) -> None:
        """On the caller's thread, passes each result to its `then`, or raises its error."""
        while self._uncollected and self._uncollected[0][0].done():
            future, then = self._uncollected.popleft()
            result = future.result()
            if then:
                then(result)

    def start(self, work: Callable[[], Result]) -> Future[Result]:
        """For a caller that will wait for the result itself. Any thread may call it."""
        if self._closed:
            raise CancelledError
        return self._enqueue(work)

    def close(self) -> None:
        """Drops the work that has not begun, and does not wait long for the rest."""
        self._closed = True
        self._uncollected.clear()
        self._queue.put(None)
        self._thread.join(CLOSE_SECONDS)

    def _enqueue(self, work: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._queue.put((work, future))
        return future

    def _serve(self) -> None:
        while task := self._queue.get():
            self._run(*task)
            del task  # it may hold a whole part, and the next may be long in coming

    def _run(self, work: Callable[[], Result], future: Future[Result]) -> None:
        if self._closed:
            future.cancel()
            return
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
