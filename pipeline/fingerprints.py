"""Identifies local files by their content."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import xxhash


class Fingerprints:
    """A file that `known` lists is hashed again only if its size or mtime has changed."""

    def __init__(self, known: dict[str, list[Any]]) -> None:
        self.known = dict(known)

    def of(self, paths: Iterable[Path]) -> str:
        return xxhash.xxh3_128_hexdigest(" ".join(map(self._of_file, paths)).encode())

    def _of_file(self, path: Path) -> str:
        status = path.stat()
        stamp = [status.st_size, status.st_mtime_ns]
        if self.known.get(str(path), [])[:2] != stamp:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, cast(Any, xxhash.xxh3_128))
            self.known[str(path)] = [*stamp, digest.hexdigest()]
        return self.known[str(path)][2]
