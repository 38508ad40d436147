"""Sources that are already Arrow tables. Their columns keep their types."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import JobError, RowError
from pipeline.sources.source import Columns, Row, Rows, Source, match_column

BATCH_ROWS = 256
SAVED_INPUTS = "_inputs"  # the folder for tables that were given in memory


class TableSource(Source):
    def __init__(self) -> None:
        self._schema = pa.schema([])
        self._folders = {0: Path.cwd()}
        self._stream: Iterator[tuple[int, pa.Table]] = iter(())
        self._current: tuple[int, pa.Table] | None = None

    @abstractmethod
    def batches(self, start: int) -> Iterator[tuple[int, pa.Table]]:
        """Small tables, each with its first row's index. Those before `start` may be left out."""

    def scan(self, limit: int | None, wanted: Sequence[str]) -> Iterator[tuple[int, Row]]:
        for first, table in self.batches(0):
            try:
                self._schema = pa.unify_schemas([self._schema, table.schema])
            except pa.ArrowException as error:
                raise JobError(f"The data's columns change type at row {first}: {error}") from None
            names = [found for name in wanted if (found := match_column(name, table.column_names))]
            size = table.nbytes // max(1, len(table))
            for row in _values(table[: None if limit is None else limit - first], names):
                yield size, row
            if limit is not None and first + len(table) >= limit:
                return

    def scanned_columns(self) -> Columns:
        return Columns(pa.schema([(field.name, field.type) for field in self._schema]))

    def read(self, start: int, stop: int, columns: Columns, wanted: Sequence[str]) -> Rows:
        if self._current is None or start < self._current[0]:
            self._stream = self.batches(start)
            self._current = next(self._stream, None)
        pieces = [columns.schema.empty_table()]
        while self._current:
            first, table = self._current
            if first + len(table) > start:
                pieces.append(table[max(0, start - first) : stop - first])
            if first + len(table) >= stop:
                break
            self._current = next(self._stream, None)
        # Combined, because a slice would drag its whole batch along to the worker.
        table = pa.concat_tables(pieces, promote_options="default").combine_chunks()
        return Rows(_values(table, wanted), table)


def _values(table: pa.Table, names: Sequence[str]) -> list[Row]:
    return table.select(names).to_pylist() if names else [{}] * len(table)


class ParquetSource(TableSource):
    def __init__(self, files: list[Path]) -> None:
        super().__init__()
        self.files = files

    def batches(self, start: int) -> Iterator[tuple[int, pa.Table]]:
        first = 0
        for path in self.files:
            self._folders[first] = Path.cwd() if path.parent.name == SAVED_INPUTS else path.parent
            try:
                # A small buffer, or each row group would be read whole.
                with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                    if first >= start:  # an empty file has columns too
                        yield first, file.schema_arrow.empty_table()
                    for group in range(file.num_row_groups):
                        end = first + file.metadata.row_group(group).num_rows
                        for batch in file.iter_batches(BATCH_ROWS, [group]) if end > start else ():
                            yield first, pa.table(batch)
                            first += len(batch)
                        first = end
            except (OSError, pa.ArrowException) as error:
                raise JobError(f"Cannot read {path} as Parquet: {error}") from None


class RunSource(ParquetSource):
    """The results of a finished run. Rows that failed there fail here too."""

    def __init__(self, folder: Path) -> None:
        super().__init__(sorted(folder.glob("part-*.parquet")))
        units = len(json.loads((folder / "_run/manifest.json").read_bytes())["cuts"]) - 1
        if len(self.files) != units or not (folder / "_SUCCESS").exists():
            raise JobError(f"The run in {folder} is incomplete. Finish it before using it as data.")

    def read(self, start: int, stop: int, columns: Columns, wanted: Sequence[str]) -> Rows:
        rows = super().read(start, stop, columns, wanted)
        errors = rows.table.select(["error_code", "error"]).to_pylist()
        values = [
            RowError("upstream_error", "{error_code}: {error}".format_map(e))
            if e["error_code"]
            else row
            for row, e in zip(rows.values, errors, strict=True)
        ]
        return Rows(values, rows.table)
