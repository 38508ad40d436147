"""Opens text files, and reads the simplest: one prompt on each line.

A reader yields its records unparsed, so that skipping one costs little.
"""

import io
import lzma
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from pipeline.sources.source import Row

Record = tuple[int, Callable[[], Row]]  # its size, and what parses it

CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": None}
MAX_RECORD = 1 << 28  # characters


def suffix_of(path: Path) -> str:
    """The one that names the format, before any that names a compression."""
    return (path.with_suffix("") if path.suffix.lower() in CODECS else path).suffix.lower()


def open_text(path: Path, encoding: str, newline: str | None, errors: str = "strict") -> TextIO:
    suffix = path.suffix.lower()
    if suffix == ".xz":  # the one that Arrow lacks
        return lzma.open(path, "rt", encoding=encoding, errors=errors, newline=newline)
    return io.TextIOWrapper(pa.input_stream(path, CODECS.get(suffix)), encoding, errors, newline)


def read_lines(path: Path, encoding: str) -> Iterator[Record]:
    with open_text(path, encoding, None) as file:
        for line in file:
            if not line.isspace():
                yield len(line), partial(dict, text=line.removesuffix("\n"))
