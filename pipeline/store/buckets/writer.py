"""An object as a file that is written once, from start to end, in bounded memory."""

import contextlib
import io
import queue
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

from pipeline.store.buckets.client import PIECE_BYTES, BucketClient
from pipeline.store.buckets.threads import SIGNAL_SECONDS

ABORT_SECONDS = 10


@contextlib.contextmanager
def write_object(client: BucketClient, key: str) -> Iterator[BinaryIO]:
    writer = ObjectWriter(client, key)
    try:
        yield cast(BinaryIO, writer)
        writer.finish()
    except BaseException:
        writer.abort()
        raise


class ObjectWriter(io.BufferedIOBase):
    """Closing it writes nothing, since a caller's own cleanup closes it after a failure too."""

    def __init__(self, client: BucketClient, key: str) -> None:
        self._size = 0
        self._piece = bytearray()
        self._pieces: queue.Queue[bytes | None] = queue.Queue(maxsize=1)  # None ends them
        self._aborted = False
        self._error: Exception | None = None
        # Not Thread.join, which takes the thread for ended once a signal has interrupted it.
        self._ended = threading.Event()
        threading.Thread(target=self._upload, args=(client, key), daemon=True).start()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        self._piece += memoryview(data)
        self._size += size
        if len(self._piece) >= PIECE_BYTES:
            self._hand_over(bytes(self._piece))
            self._piece.clear()
        return size

    def finish(self) -> None:
        self._hand_over(bytes(self._piece))
        self._hand_over(None)
        while not self._ended.is_set():
            self._ended.wait(SIGNAL_SECONDS)
        if self._error:
            raise self._error

    def abort(self) -> None:
        """If the last piece has already gone, the upload ends whole instead."""
        self._aborted = True
        with contextlib.suppress(queue.Full):
            self._pieces.put_nowait(None)
        self._ended.wait(ABORT_SECONDS)

    def _hand_over(self, piece: bytes | None) -> None:
        while not self._error:
            with contextlib.suppress(queue.Full):
                self._pieces.put(piece, timeout=SIGNAL_SECONDS)
                return
        raise self._error

    def _upload(self, client: BucketClient, key: str) -> None:
        try:
            client.put_pieces(key, iter(self._next_piece, None))
        except Exception as error:
            self._error = error
        self._ended.set()

    def _next_piece(self) -> bytes | None:
        piece = self._pieces.get()
        if self._aborted:
            raise InterruptedError("The upload was abandoned.")
        return piece
