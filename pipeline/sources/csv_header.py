"""Finds a CSV's delimiter, and its header below any title, from the first lines."""

import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.base.errors import JobError
from pipeline.sources.compression import suffix_of
from pipeline.sources.remote_files import DataFile
from pipeline.sources.text import Reading

DELIMITERS = ",;\t|"
NO_DELIMITER = "\udfff"  # no text has it, so that one column may hold any of the others
MOST_TITLES = 20


@dataclass(frozen=True)
class Header:
    """One way to read the file."""

    delimiter: str
    line: int
    cells: list[str]
    above: list[list[str]]  # the records that are not blank
    below: list[list[str]]
    set_off: bool  # by a blank line above it

    @property
    def agreement(self) -> int:
        return sum(len(cells) == len(self.cells) for cells in self.below)

    @property
    def heads_a_table(self) -> bool:
        return filled(self.cells[1:]) > 0 and self.agreement >= len(self.below) / 2

    @property
    def is_below_titles(self) -> bool:
        narrower = all(filled(cells) < filled(self.cells) for cells in self.above)
        one_title = len(self.above) == 1 and filled(self.above[0]) == 1
        return narrower or self.set_off or one_title

    def count(self, names: frozenset[str]) -> int:
        return len(names.intersection(cell.strip().casefold() for cell in self.cells))


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(head: list[str], path: DataFile, reading: Reading) -> tuple[str, int]:
    """The delimiter, and the line of `head` on which the header starts, from 1."""
    given = reading.csv
    headers = [
        header
        for delimiter in given.delimiter or DELIMITERS
        for header in itertools.islice(
            _headers(head, delimiter, given.quoting),
            MOST_TITLES if given.header_line is None else 1,
        )
    ]
    if not headers:
        return given.delimiter or ",", len(head) + 1
    best = _by_names(headers, path, reading.names) or _by_shape(headers, path)
    if len(best.cells) == 1 and not given.delimiter:
        return NO_DELIMITER, best.line
    return best.delimiter, best.line


def _headers(head: list[str], delimiter: str, quoting: int) -> Iterator[Header]:
    reader = csv.reader(head, delimiter=delimiter, quoting=quoting)  # type: ignore[arg-type]
    records: list[list[str]] = []
    places = []
    line = 1
    after_blank = False
    for cells in reader:
        is_blank = not "".join(cells).strip(DELIMITERS + ' "')
        if not is_blank:
            records.append(cells)
            places.append((line, after_blank))
        line = reader.line_num + 1
        after_blank = is_blank
    for at, (line, after_blank) in enumerate(places):
        yield Header(delimiter, line, records[at], records[:at], records[at + 1 :], after_blank)


def _by_names(headers: list[Header], path: DataFile, names: frozenset[str]) -> Header | None:
    """The first record that has a column which the job asks for."""
    named = [header for header in headers if header.count(names)]
    if not named:
        return None
    best = min(named, key=lambda header: (header.line, -header.count(names), -header.agreement))
    if filled(best.cells) == 1:  # a title can be a column's name too
        best = next((h for h in named if len(h.above) == 1 and h.heads_a_table), best)
    if not best.is_below_titles:
        raise _unclear(path, min(header.line for header in headers), best)
    return best


def _by_shape(headers: list[Header], path: DataFile) -> Header:
    firsts = [header for header in headers if not header.above]
    best = max(firsts, key=lambda h: (h.heads_a_table, len(h.cells) > 1, h.agreement))
    rivals = [h for h in firsts if h.heads_a_table and h.agreement == best.agreement]
    tabs = [header for header in rivals if header.delimiter == "\t"]
    if tabs and suffix_of(path) == ".tsv":
        return tabs[0]
    if len(rivals) > 1:
        first, second = (header.delimiter for header in rivals[:2])
        raise JobError(
            f"{path}, line {best.line}: both {first!r} and {second!r} split the rows evenly. "
            "Set csv.delimiter."
        )
    if rivals:
        return best
    for header in sorted(headers, key=lambda header: header.line):
        regular = header.heads_a_table and header.agreement == len(header.below) > 0
        if regular and header.above and header.is_below_titles:
            raise _unclear(path, best.line, header)
    return best


def _unclear(path: DataFile, first: int, other: Header) -> JobError:
    text = other.delimiter.join(other.cells)[:60]
    return JobError(
        f"{path}: line {first} may be the header, or a title above line {other.line}, {text!r}. "
        f"Set csv.header_line={first} or csv.header_line={other.line}."
    )
