"""Opens text files, and reads the simplest: one prompt on each line.

A reader yields its records unparsed, so that skipping one costs little.
"""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TextIO

from pipeline.config import Csv
from pipeline.errors import JobError
from pipeline.json_text import is_unicode
from pipeline.sources.compression import open_bytes
from pipeline.sources.source import MAX_ROW, Row, too_large

Record = tuple[int, Callable[[], Row]]  # its size, and what parses it


@dataclass(frozen=True)
class Reading:
    """What a job says about its text files."""

    encoding: str
    csv: Csv
    names: frozenset[str]  # of the columns that it asks for, casefolded
    spellings: dict[str, str] = field(default_factory=dict)  # of headers, as first met


def open_text(path: Path, encoding: str, newline: str | None = None) -> TextIO:
    """Bytes that do not decode are kept as surrogates, so that their line can be named."""
    return io.TextIOWrapper(open_bytes(path), encoding, "surrogateescape", newline)


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW:
            raise too_large(f"{path}, line {number}")
        yield line


def decoded_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(bounded_lines(file, path), 1):
        if not is_unicode(line):
            raise undecodable(f"{path}, line {number}")
        yield line


def undecodable(place: str) -> JobError:
    return JobError(
        f"{place} does not decode. Name the file's encoding, as in encoding=cp1252 for a "
        "spreadsheet from Windows, or encoding=utf-16."
    )


def read_lines(path: Path, reading: Reading) -> Iterator[Record]:
    with open_text(path, reading.encoding) as file:
        for line in decoded_lines(file, path):
            if not line.isspace():
                yield len(line), partial(dict, text=line.removesuffix("\n"))
