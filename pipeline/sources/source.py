"""What every input has in common: rows with stable indexes, under columns settled ahead."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from pipeline.base.errors import JobError, RowError, suggest
from pipeline.sources.partitions import Partition
from pipeline.sources.remote_files import DataFile

Row = dict[str, Any] | RowError

PROMPT_NAMES = ("prompt", "messages")
MAX_ROW = 1 << 26  # characters of text, or bytes of a table


class TooLarge(JobError):
    pass


def too_large(place: str) -> TooLarge:
    return TooLarge(
        f"{place} is a row of more than {MAX_ROW >> 20} MiB, the limit. Split or remove it."
    )


class UnknownColumn(JobError):
    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True)
class Columns:
    schema: pa.Schema
    as_json: frozenset[str] = frozenset()  # no one Arrow type fits these, so they are JSON text
    details: frozenset[str] = frozenset()  # of an earlier stage; stored only if keep_columns asks

    def find(self, name: str, key: str) -> str:
        """The column that a setting means, whatever its letter case."""
        found = match_column(name, self._spellings.get(_folded(name), []))
        if found is not None:  # a column's name can be empty
            return found
        raise UnknownColumn(
            f"{key} names the column {name!r}, which the data lacks."
            f"{suggest(name, self.schema.names)} Its columns are {self.schema.names}.",
            name,
        )

    def spellings_of(self, names: Iterable[str]) -> set[str]:
        """The columns that have one of these names, in any letter case."""
        return {column for name in names for column in self._spellings.get(_folded(name), ())}

    def only(self, names: Iterable[str]) -> "Columns":
        """These in every spelling, since a row's own settings are found in any letter case."""
        kept = self.spellings_of(names)
        schema = pa.schema(field for field in self.schema if field.name in kept)
        return Columns(schema, self.as_json & kept, self.details & kept)

    def texts_and_ids(self, names: Container[str]) -> list[str]:
        """Those of `names` that hold text or lists of integers, which Arrow keeps as they are."""
        return [
            field.name
            for field in self.schema
            if field.name in names and field.name not in self.as_json and _is_exact(field.type)
        ]

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        """So that finding every column takes linear time."""
        spellings = defaultdict(list)
        for name in self.schema.names:
            spellings[_folded(name)].append(name)
        return spellings


@dataclass(frozen=True)
class Rows:
    values: list[Row]  # for prompts and settings: only the columns that are wanted
    table: pa.Table  # for storing
    folders: Sequence[Path] = ()  # for a vision model: where each row's paths start from
    in_table: Sequence[str] = ()  # columns of `values` that the table gives back exactly

    def __reduce__(self) -> tuple[Any, ...]:
        """A cell that the table holds goes to a worker only there."""
        values = self.values
        if self.in_table:
            values = [_without_cells(row, self.in_table) for row in values]
        return _unpickle_rows, (values, self.table, self.folders, self.in_table)


def _without_cells(row: Row, names: Sequence[str]) -> Row:
    """The keys stay, since a table cannot tell an absent key from a null."""
    if isinstance(row, RowError):
        return row
    return row | {name: None for name in names if name in row}


def _unpickle_rows(
    values: list[Row], table: pa.Table, folders: Sequence[Path], in_table: Sequence[str]
) -> Rows:
    for name in in_table:
        for row, cell in zip(values, table[name].to_pylist(), strict=True):
            if isinstance(row, dict) and name in row:
                row[name] = cell
    return Rows(values, table, folders, in_table)


def match_column(name: str, names: Sequence[str]) -> str | None:
    if name in names:
        return name
    alike = [other for other in names if _folded(other) == _folded(name)]
    return alike[0] if len(alike) == 1 else None


def has_column(names: Iterable[str], asked: Container[str]) -> bool:
    """`asked` is casefolded."""
    return any(_folded(name) in asked for name in names)


def _is_exact(kind: pa.DataType) -> bool:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.types.is_integer(kind.value_type)
    return kind in (pa.string(), pa.large_string())


def _folded(name: str) -> str:
    return name.strip().casefold()


class Source(ABC):
    """Read as a stream: once to scan it, then forwards, shard by shard."""

    files: Sequence[DataFile] = ()  # the content of these identifies a local source
    commit: str | None = None  # and this a remote one
    partitions: Sequence[Partition] = ()  # each file's columns that are in its folders' names
    pattern: str | None = None  # the local path or glob that `files` were found by

    def __init__(self) -> None:
        self.row_counts: dict[DataFile, int] = {}  # a file that is here can be skipped unread
        self._folders: dict[int, Path] = {}  # by first row, of the files met so far

    def folder_of(self, row: int) -> Path:
        """The folder of the file that holds a row that has been read."""
        return self._folders[max(first for first in self._folders if first <= row)]

    def cheap_start(self, starts: range) -> int:
        """For a sample that may begin at any of these rows: where the least must be fetched."""
        return starts.start

    def stage(self) -> None:  # noqa: B027
        """Keeps a copy of what is on the Hub, for nodes that cannot reach it."""

    @abstractmethod
    def scan(self, limit: int | None, wanted: Sequence[str]) -> Iterator[tuple[int, Row]]:
        """Each row's size in bytes, with at least its `wanted` values."""

    @abstractmethod
    def scanned_columns(self) -> Columns:
        """Valid once `scan` is exhausted."""

    @abstractmethod
    def read(self, start: int, stop: int, columns: Columns, wanted: Sequence[str]) -> Rows:
        """`columns` may be some of the scanned ones, and has the `wanted`. No others are kept.

        May return fewer rows if the input has shrunk. Going backwards starts the stream anew.
        """
