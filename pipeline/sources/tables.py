"""Sources that are already Arrow tables. Their columns keep their types."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from pipeline.base.errors import RowError
from pipeline.sources.arrow_types import (
    cast_columns,
    storable_type,
    widen_schema,
    with_room_for_categories,
)
from pipeline.sources.rules import Rules
from pipeline.sources.source import MAX_ROW, Columns, Row, Rows, Source, match_column, too_large

BATCH_ROWS = 256
SAVED_INPUTS = "_inputs"  # the folder for tables that were given in memory


class TableSource(Source):
    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self._rules = rules
        self._schema = pa.schema([])
        self._widened = False
        self._folders = {0: Path.cwd()}
        self._stream: Iterator[tuple[int, pa.Table]] = iter(())
        self._stream_names: Sequence[str] = ()
        self._current: tuple[int, pa.Table] | None = None

    @abstractmethod
    def batches(self, start: int, names: Sequence[str] | None) -> Iterator[tuple[int, pa.Table]]:
        """Small tables, each with its first row's index.

        Rows before `start` may be left out, and columns that are not in `names`, if it is given.
        """

    def scan(self, limit: int | None, wanted: Sequence[str]) -> Iterator[tuple[int, Row]]:
        for first, table in self._batches_within(limit):
            self._add_schema(table.schema, first)
            size = table.nbytes // max(1, len(table))
            if limit is not None:
                table = table[: limit - first]
            _refuse_large_rows(table, first)
            for row in self._scanned_values(table, wanted):
                yield size, row
        if self._widened:  # a value that the wider type would round stops the job now, not later
            for _, table in self._batches_within(limit):
                cast_columns(table, self._schema)

    def scanned_columns(self) -> Columns:
        types = {field.name: storable_type(field.type) for field in self._schema}
        if len(self.files) > 1:
            types = {name: with_room_for_categories(kind) for name, kind in types.items()}
        return Columns(pa.schema(types))

    def read(self, start: int, stop: int, columns: Columns, wanted: Sequence[str]) -> Rows:
        names = columns.schema.names
        goes_back = self._current is None or start < self._current[0]
        if goes_back or self._needs_new_stream(start, names):
            self._stream = self.batches(start, names)
            self._stream_names = names
            self._current = next(self._stream, None)
        kept = set(names)
        pieces = []
        while self._current:
            first, table = self._current
            if first + len(table) > start:
                piece = table[max(0, start - first) : stop - first]
                piece = piece.select([name for name in piece.column_names if name in kept])
                _refuse_large_rows(piece, max(start, first))  # a scan of footers cannot
                pieces.append(piece)
            if first + len(table) >= stop:
                break
            self._current = next(self._stream, None)
        joined = join_tables(pieces, columns.schema)
        values = self._values(pieces, joined, wanted)
        return Rows(values, joined, in_table=columns.texts_and_ids(set(wanted)))

    def _needs_new_stream(self, start: int, names: Sequence[str]) -> bool:
        """Whether the open one lacks a column, or a new one would reach that row sooner."""
        return False

    def _scanned_values(self, table: pa.Table, wanted: Sequence[str]) -> list[Row]:
        matches = [match_column(name, table.column_names) for name in wanted]
        return self._values([table], table, [name for name in matches if name])

    def _values(self, pieces: list[pa.Table], joined: pa.Table, names: Sequence[str]) -> list[Row]:
        return list(self._rules.values(pieces, joined, names))

    def _batches_within(self, limit: int | None) -> Iterator[tuple[int, pa.Table]]:
        for first, table in self.batches(0, None):
            yield first, table
            if limit is not None and first + len(table) >= limit:
                return

    def _add_schema(self, schema: pa.Schema, first: int) -> None:
        try:
            self._schema = pa.unify_schemas([self._schema, schema])
        except pa.ArrowException:
            self._schema = widen_schema(self._schema, schema, self._place(first))
            self._widened = True

    def _place(self, row: int) -> str:
        """Of the row that the scan has reached."""
        return f"row {row} of the data"


def join_tables(pieces: list[pa.Table], schema: pa.Schema) -> pa.Table:
    tables = [pa.Table.from_batches([], schema), *(cast_columns(piece, schema) for piece in pieces)]
    # Combined, because a slice would drag its whole batch along to the worker.
    return pa.concat_tables(tables, promote_options="default").combine_chunks()


def _refuse_large_rows(table: pa.Table, first: int) -> None:
    if table.nbytes > MAX_ROW:
        for index in range(len(table)):
            if table[index : index + 1].nbytes > MAX_ROW:
                raise too_large(f"Row {first + index} of the data")


class UpstreamError(RowError):
    cells: dict[str, Any]  # of the failed row, which `where` may yet leave out
