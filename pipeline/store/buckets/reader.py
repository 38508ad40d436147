"""An object as a seekable file."""

import functools
import io
from collections.abc import Callable
from typing import BinaryIO, cast

from pipeline.store.buckets.client import BucketClient, ObjectInfo


def open_object(client: BucketClient, info: ObjectInfo, tail: bytes = b"") -> BinaryIO:
    return cast(BinaryIO, ObjectReader(functools.partial(client.get_range, info), info.size, tail))


class ObjectReader(io.BufferedIOBase):
    """Each read is one `read_range(start, stop)`, unless the bytes lie in the known `tail`."""

    def __init__(
        self, read_range: Callable[[int, int], bytes], size: int, tail: bytes = b""
    ) -> None:
        self._read_range = read_range
        self._size = size
        self._tail = tail
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError(f"Cannot seek to {position}.")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self._size
        if size is not None and size >= 0:
            stop = min(stop, start + size)
        if start >= stop:
            return b""
        tail_start = self._size - len(self._tail)
        if start >= tail_start:
            data = self._tail[start - tail_start : stop - tail_start]
        else:
            data = self._read_range(start, stop)
        self._position = stop
        return data

    def read1(self, size: int = -1) -> bytes:
        return self.read(size)
