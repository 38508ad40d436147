"""Opens text files, and reads the simplest: one prompt on each line.

A reader yields its records unparsed, so that skipping one costs little.
"""

import io
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TextIO

from pipeline.base.errors import JobError
from pipeline.base.json_text import is_unicode
from pipeline.config.schema import Csv
from pipeline.sources.compression import open_bytes
from pipeline.sources.remote_files import DataFile
from pipeline.sources.source import MAX_ROW, Row, too_large

log = logging.getLogger(__name__)

BOM = "\ufeff"  # decoding drops that of the first file, but `cat` leaves the others in

Record = tuple[int, Callable[[], Row]]  # its size, and what parses it


@dataclass(frozen=True)
class Reading:
    """What a job says about its text files."""

    encoding: str
    csv: Csv
    names: frozenset[str]  # of the columns that it asks for, casefolded
    finds_tables: bool = True  # in a JSON file of one object
    spellings: dict[str, str] = field(default_factory=dict)  # of headers, as first met
    _warned: set[tuple[DataFile, str]] = field(default_factory=set)

    def warn_once(self, path: DataFile, topic: str, text: str) -> None:
        if (path, topic) not in self._warned:
            self._warned.add((path, topic))
            log.warning("Warning: %s", text)


Reader = Callable[[DataFile, Reading], Iterator[Record]]


def open_text(path: DataFile, encoding: str, newline: str | None = None) -> TextIO:
    """Bytes that do not decode are kept as surrogates, so that their line can be named."""
    return io.TextIOWrapper(open_bytes(path), encoding, "surrogateescape", newline)


def bounded_lines(file: TextIO, path: DataFile) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW:
            raise too_large(f"{path}, line {number}")
        yield line


def decoded_lines(file: TextIO, path: DataFile) -> Iterator[str]:
    for number, line in enumerate(bounded_lines(file, path), 1):
        if not is_unicode(line):
            raise undecodable(f"{path}, line {number}")
        yield line


def undecodable(place: str) -> JobError:
    return JobError(
        f"{place} does not decode. Name the file's encoding, as in encoding=cp1252 for a "
        "spreadsheet from Windows, or encoding=utf-16."
    )


def read_lines(path: DataFile, reading: Reading) -> Iterator[Record]:
    return text_rows(line.removeprefix(BOM) for line in text_lines(path, reading))


def text_lines(path: DataFile, reading: Reading) -> Iterator[str]:
    with open_text(path, reading.encoding) as file:
        yield from decoded_lines(file, path)


def text_rows(lines: Iterable[str]) -> Iterator[Record]:
    for line in lines:
        if line.strip():
            yield len(line), partial(dict, text=line.removesuffix("\n"))
