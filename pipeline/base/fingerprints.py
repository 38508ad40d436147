"""Identifies local files by their content. Streamed data is known only by its ETags."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast

import xxhash

BY_ETAG = "etag-"  # starts the fingerprint of data that is pinned, and not hashed


class Stamp(NamedTuple):
    """What tells, without reading a file, that it has not been written to."""

    size: int
    mtime: int
    ctime: int  # `cp -p` and `rsync -t` set the mtime back, but nothing can set this

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest()


class Fingerprints:
    """A file that `known` lists is hashed again only if its stamp has changed."""

    def __init__(self, known: dict[str, list[Any]]) -> None:
        self.known = dict(known)  # path -> size, mtime, hash and, since format 2, ctime

    def of(self, paths: Iterable[Path]) -> str:
        return xxhash.xxh3_128_hexdigest(" ".join(map(self.of_file, paths)).encode())

    def of_file(self, path: Path) -> str:
        stamp = Stamp.of(path)
        match self.known.get(str(path)):
            case [stamp.size, stamp.mtime, str(digest), stamp.ctime]:
                return digest
        digest = hash_file(path)
        self.known[str(path)] = [stamp.size, stamp.mtime, digest, stamp.ctime]
        return digest


def is_by_etag(fingerprint: str | None) -> bool:
    return (fingerprint or "").startswith(BY_ETAG)


def data_difference(one: str | None, other: str | None) -> str | None:
    """What the fingerprints of two runs' data show, as the end of a sentence about the runs."""
    if one == other:
        return None
    if is_by_etag(one) or is_by_etag(other):
        return "may or may not have the same data, since streamed data is not hashed"
    return "have different data"
