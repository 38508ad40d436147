"""Text files as a source. They declare no types, so the scan works them out."""

import codecs
import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from pipeline.base.errors import JobError, RowError
from pipeline.sources.compression import DAMAGE, suffix_of
from pipeline.sources.csv_files import read_csv
from pipeline.sources.inference import settle, widen
from pipeline.sources.json_files import read_json
from pipeline.sources.remote_files import DataFile
from pipeline.sources.source import Columns, Row, Rows, Source, has_column
from pipeline.sources.text import Reader, Reading, Record, read_lines, undecodable

CSV_SUFFIXES = (".csv", ".tsv")
READERS: dict[str, Reader] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json),
    **dict.fromkeys(CSV_SUFFIXES, read_csv),
    ".txt": read_lines,
}
MAX_COLUMNS = 10_000


class RecordSource(Source):
    def __init__(
        self, files: Sequence[DataFile], reading: Reading, readers: Mapping[str, Reader]
    ) -> None:
        super().__init__()
        self.files = files
        self._readers = readers
        self._reading = dataclasses.replace(reading, encoding=_codec(reading.encoding))
        self._shapes: dict[str, Any] = {}
        self._begun: set[DataFile] = set()
        self._stream = self._records(self.files, 0)
        self._position = 0  # the index of the stream's next row

    def scan(self, limit: int | None, wanted: Sequence[str]) -> Iterator[tuple[int, Row]]:
        shapes = self._shapes
        first_error = None
        count = 0
        for size, parse in itertools.islice(self._records(self.files, 0), limit):
            row = parse()
            count += 1
            if isinstance(row, RowError):
                first_error = first_error or row
            else:
                for name, value in row.items():
                    shapes[name] = widen(shapes.get(name), value)
                if len(shapes) > MAX_COLUMNS:
                    raise JobError(f"The data has more than {MAX_COLUMNS:,} columns.")
            yield size, row
        if first_error and not shapes:
            raise JobError(f"No row of the data can be read: {first_error.message}.")
        if count == 1:
            self._refuse_wrapped_rows()

    def scanned_columns(self) -> Columns:
        return settle(self._shapes)

    def read(self, start: int, stop: int, columns: Columns, wanted: Sequence[str]) -> Rows:
        skipped, first = self._files_before(start)
        if not first <= self._position <= start:
            self._learn_spellings(self.files[:skipped])
            self._stream = self._records(self.files[skipped:], first)
            self._position = first
        records = itertools.islice(self._stream, start - self._position, stop - self._position)
        rows = [parse() for _, parse in records]
        self._position = stop
        table = _table(rows, columns)
        # In every spelling, since a row's own settings are found in any letter case.
        kept = columns.spellings_of(wanted)
        rows = [_select(row, kept) for row in rows]
        return Rows(rows, table, in_table=columns.texts_and_ids(kept))

    def _files_before(self, start: int) -> tuple[int, int]:
        """How many are known to end before that row, and how many rows they have."""
        count = 0
        rows = 0
        for path in self.files:
            if path not in self.row_counts or rows + self.row_counts[path] > start:
                break
            count += 1
            rows += self.row_counts[path]
        return count, rows

    def _learn_spellings(self, skipped: Sequence[DataFile]) -> None:
        """A CSV's columns are spelled as in the first header that has them."""
        for path in skipped:
            if suffix_of(path) in CSV_SUFFIXES and path not in self._begun:
                next(self._file_records(path), None)

    def _records(self, files: Sequence[DataFile], first: int) -> Iterator[Record]:
        """`first` is the index of the first row of `files`."""
        for path in files:
            self._folders[first] = path.parent if isinstance(path, Path) else Path.cwd()
            count = 0
            for record in self._file_records(path):
                count += 1
                yield record
            self.row_counts[path] = count
            first += count

    def _file_records(self, path: DataFile) -> Iterator[Record]:
        self._begun.add(path)
        try:
            yield from self._readers[suffix_of(path)](path, self._reading)
        except UnicodeError:  # a few codecs cannot set bad bytes aside
            raise undecodable(str(path)) from None
        except DAMAGE as error:
            raise JobError(f"Cannot read {path}: {error}") from None

    def _refuse_wrapped_rows(self) -> None:
        """A lone object with no column that is asked for may hold a list of rows that have one."""
        asked = self._reading.names
        if has_column(self._shapes, asked):
            return
        for name, shape in self._shapes.items():
            lists_objects = isinstance(shape, list) and isinstance(shape[0], dict)
            if lists_objects and has_column(shape[0], asked):
                raise JobError(
                    f"{self.files[0]} is one object, and its rows seem to be in the field "
                    f"{name!r}. Save them alone, as an array or as JSON Lines."
                )


def _codec(encoding: str) -> str:
    try:
        name = codecs.lookup(encoding).name
        "a".encode(name)  # refuses the codecs that are not for text, such as base64
    except LookupError:
        raise JobError(f"encoding={encoding} is no text encoding of Python's.") from None
    return "utf-8-sig" if name == "utf-8" else name


def _table(rows: list[Row], columns: Columns) -> pa.Table:
    arrays = []
    for field in columns.schema:
        name = field.name
        cells = [None if isinstance(row, RowError) else row.get(name) for row in rows]
        if name in columns.as_json:
            cells = [None if c is None else json.dumps(c, ensure_ascii=False) for c in cells]
        arrays.append(pa.array(cells, field.type))
    return pa.table(arrays, schema=columns.schema)


def _select(row: Row, names: set[str]) -> Row:
    if isinstance(row, RowError):
        return row
    return {name: value for name, value in row.items() if name in names}
