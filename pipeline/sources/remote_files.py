"""A file that is read by ranges where it lies, and only ever as it was when it was pinned."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, cast

import xxhash

from pipeline.base.errors import JobError
from pipeline.store.buckets.client import TAIL_BYTES
from pipeline.store.buckets.failures import BucketError, ObjectChanged
from pipeline.store.buckets.reader import ObjectReader

FIRST_BLOCK_BYTES = 1 << 17
LARGEST_BLOCK_BYTES = 1 << 23


class Pin(NamedTuple):
    size: int
    etag: str
    # Under which a bucket keeps it once it is replaced. Empty if it does not, None until asked.
    version: str | None = ""
    rows: int | None = None  # as the first launch counted them


class RemoteFile(ABC):
    """It has the parts of `Path` that readers use. As text it is a URL with no secrets."""

    def __init__(self, url: str, path: PurePosixPath, pin: Pin) -> None:
        self._url = url
        self.path = path  # on its server
        self.name = path.name
        self.suffix = path.suffix
        self.pin = pin

    def __str__(self) -> str:
        return self._url

    @property
    def identity(self) -> str:
        """A web server's ETag may be only a time and a size, so it says little without the URL."""
        return f"{self} {self.pin.size} {self.pin.etag}"

    def open(self, mode: str = "rb") -> BinaryIO:
        """For Parquet. Only the footer is fetched before it is asked for."""
        size = self.pin.size
        tail = self.read_range(max(0, size - TAIL_BYTES), size)
        return cast(BinaryIO, ObjectReader(self.read_range, size, tail))

    def stream(self) -> BinaryIO:
        """For reading forwards. No connection stays open, so the reader may pause for hours."""
        ahead = ReadAhead(self.read_range, self.pin.size)
        return cast(BinaryIO, ObjectReader(ahead.read_range, self.pin.size))

    def hash_content(self) -> str:
        """What `hash_file` gives for a copy."""
        return hashlib.file_digest(cast(Any, self.stream()), cast(Any, xxhash.xxh3_128)).hexdigest()

    def read_range(self, start: int, stop: int) -> bytes:
        """Raises no `OSError`, which readers would take for a damaged file."""
        try:
            return self._fetch(start, stop) if start < stop else b""
        except (ObjectChanged, FileNotFoundError):
            raise changed(str(self)) from None
        except BucketError as error:
            raise JobError(str(error)) from None
        except OSError as error:
            reason = str(error).removesuffix(".")
            raise JobError(f"Cannot read {self}: {reason}. The same command resumes.") from None

    @abstractmethod
    def _fetch(self, start: int, stop: int) -> bytes:
        """Outlasts an outage. Raises `ObjectChanged` rather than give other bytes."""


DataFile = Path | RemoteFile


class Listing(NamedTuple):
    """What a URL stands for now."""

    root: PurePosixPath  # the URL's path, or the part of a glob before its first wildcard
    files: Sequence[RemoteFile]  # the visible ones, in name order
    left_out: Collection[PurePosixPath] = ()  # folders
    is_run: bool = False


def write_pins(files: Sequence[DataFile], rows: Mapping[DataFile, int]) -> dict[str, list[Any]]:
    """For a manifest's `files`, where a URL cannot be taken for a local path."""
    remote = [file for file in files if isinstance(file, RemoteFile)]
    return {str(file): list(file.pin._replace(rows=rows.get(file))) for file in remote}


def read_pins(known_files: Mapping[str, list[Any]]) -> dict[str, Pin]:
    return {name: Pin(*fields) for name, fields in known_files.items() if "://" in name}


def changed(url: str) -> JobError:
    return JobError(
        f"The data changed: {url} was replaced or removed after the run began, and its earlier "
        "version cannot be read. No row came from the new one. For the new data, choose another "
        "output; with the earlier output in reuse, the results that still apply are copied."
    )


class ReadAhead:
    """Fetches blocks that double, so a first row costs few bytes and a corpus few requests."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._next_length = FIRST_BLOCK_BYTES
        self._start = 0
        self._block = b""

    def read_range(self, start: int, stop: int) -> bytes:
        if start < self._start or stop > self._start + len(self._block):
            kept = self._block[start - self._start :] if start >= self._start else b""
            end = min(self._size, max(stop, start + self._next_length))
            self._block = kept + self._fetch(start + len(kept), end)
            self._start = start
            self._next_length = min(2 * self._next_length, LARGEST_BLOCK_BYTES)
        return self._block[start - self._start : stop - self._start]
