"""Calls on daemon threads: an executor's would keep the process alive through an outage."""

import collections
import threading
from collections.abc import Callable, Iterable

from pipeline.store.storage import Item, Result

AT_ONCE = 32
SIGNAL_SECONDS = 0.5  # a signal that the kernel gives to another thread ends no wait of this one


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The results in order. No call begins after one has raised, or after a signal has."""
    waiting = collections.deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except BaseException as error:
                errors.append(error)

    threads = [
        threading.Thread(target=work, daemon=True) for _ in range(min(len(waiting), AT_ONCE))
    ]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                thread.join(SIGNAL_SECONDS)
    finally:
        waiting.clear()
    if errors:
        raise errors[0]
    return [results[index] for index in sorted(results)]
