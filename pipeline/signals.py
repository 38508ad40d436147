"""TERM, INT and USR1 raise `Stopped`, except where that could lose work."""

import contextlib
import os
import signal
from collections.abc import Iterator

from pipeline.errors import Stopped

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)

_received: list[signal.Signals] = []
_holding = False


def listen() -> None:
    _received.clear()
    for number in STOPPING:
        signal.signal(number, _receive)


def check() -> None:
    if _received:
        raise Stopped(_received[0].name)


@contextlib.contextmanager
def held(holding: bool = True) -> Iterator[None]:
    """While held, a signal waits for `check`."""
    global _holding
    before, _holding = _holding, holding
    try:
        yield
    finally:
        _holding = before


def _receive(number: int, _: object) -> None:
    if number == signal.SIGINT and number in _received:
        os._exit(128 + number)
    _received.append(signal.Signals(number))
    # Only the first raises: a scheduler often sends several, and they must not spoil the saving.
    if len(_received) == 1 and not _holding:
        check()
