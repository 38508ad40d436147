"""Cuts a CSV into records, from its header on."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pipeline.base.errors import JobError
from pipeline.sources.csv_header import filled, find_header
from pipeline.sources.remote_files import DataFile
from pipeline.sources.source import MAX_ROW, too_large
from pipeline.sources.text import Reading, decoded_lines, open_text

HEAD_LINES = 100
HEAD_CHARACTERS = 1 << 20


class CsvRecord(NamedTuple):
    line: int  # on which it starts
    text: str
    cells: list[str]
    delimiter: str
    skips_spaces: bool


def split_csv(path: DataFile, reading: Reading, skip_spaces: bool | None) -> Iterator[CsvRecord]:
    """The records that are not blank. If `skip_spaces` is None, the header decides."""
    csv.field_size_limit(2 * MAX_ROW)
    given = reading.csv
    skipped = max(0, (given.header_line or 0) - 1)
    with open_text(path, reading.encoding, "") as file:
        lines = itertools.islice(decoded_lines(file, path), skipped, None)
        head = _head(lines)
        delimiter, start = find_header(head, path, reading)
        head = head[start - 1 :]
        if skip_spaces is None:
            skip_spaces = given.header_line != 0 and _is_spaced(head, delimiter)
        rest = itertools.chain(head, lines)
        records = _records(rest, skipped + start, path, delimiter, given.quoting, skip_spaces)
        header = next(records, None)
        if header:
            yield header
            yield from records
        elif skipped:
            raise JobError(f"{path} has no header at csv.header_line={given.header_line}.")


def _head(lines: Iterator[str]) -> list[str]:
    head = []
    size = 0
    for line in lines:
        head.append(line)
        size += len(line)
        has_text = bool(line.strip(",;\t\r\n "))
        if size > HEAD_CHARACTERS or (len(head) >= HEAD_LINES and has_text):
            break
    return head


def _is_spaced(head: list[str], delimiter: str) -> bool:
    """Whether the header has a space after every delimiter, as in `id, prompt`."""
    later_names = head[0].rstrip(f"{delimiter} \r\n").split(delimiter)[1:] if head else []
    if not later_names or not all(name.startswith(" ") for name in later_names):
        return False
    return next(csv.reader(head, delimiter=delimiter))[1:] != []  # or all is one quoted name


def _records(
    lines: Iterable[str],
    first: int,
    path: DataFile,
    delimiter: str,
    quoting: int,
    skip_spaces: bool,
) -> Iterator[CsvRecord]:
    taken = _TakenLines(lines, path, first)
    reader = csv.reader(
        taken,
        delimiter=delimiter,
        quoting=quoting,  # type: ignore[arg-type]
        skipinitialspace=skip_spaces,
        strict=True,  # or one stray quote would swallow the rows after it
    )
    try:
        for cells in reader:
            if filled(cells):
                yield CsvRecord(taken.first, "".join(taken.lines), cells, delimiter, skip_spaces)
            taken.clear()
    except csv.Error as error:
        raise JobError(
            f'{path}, line {taken.first} is badly quoted ({error}). A cell that starts with " must '
            "end with one, and double those inside it. If quotes are only text, set "
            "csv.quotes=false."
        ) from None


class _TakenLines:
    """Feeds `csv.reader`, and keeps the lines of the record that it is at."""

    def __init__(self, lines: Iterable[str], path: DataFile, first: int) -> None:
        self.first = first
        self.lines: list[str] = []
        self._size = 0
        self._source = lines
        self._path = path

    def __iter__(self) -> Iterator[str]:
        for line in self._source:
            self._size += len(line)
            if self._size > MAX_ROW:
                raise too_large(f"{self._path}, line {self.first}, if its quotes are closed,")
            self.lines.append(line)
            yield line

    def clear(self) -> None:
        self.first += len(self.lines)
        self.lines = []
        self._size = 0
