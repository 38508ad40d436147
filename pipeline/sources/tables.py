"""Sources that are already Arrow tables. Their columns keep their types."""

import contextlib
import json
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import json_text
from pipeline.errors import JobError, RowError
from pipeline.sources.compression import DAMAGE, is_compressed, open_bytes
from pipeline.sources.source import MAX_ROW, Columns, Row, Rows, Source, match_column, too_large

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
            for at in range(len(table)) if table.nbytes > MAX_ROW else ():
                if table[at : at + 1].nbytes > MAX_ROW and (limit is None or first + at < limit):
                    raise too_large(f"Row {first + at} of the data")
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
        pieces = [pa.Table.from_batches([], columns.schema)]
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
    rows = table.select(names).to_pylist() if names else [{}] * len(table)
    for name in names:
        if "arrow.json" in str(kind := table.schema.field(name).type):
            for row in rows:
                row[name] = _decoded(row[name], kind)
    return rows


def _decoded(value: Any, kind: pa.DataType) -> Any:
    """`datasets` keeps objects whose keys differ as JSON text, such as messages with tool calls."""
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    with contextlib.suppress(ValueError):
        return json_text.loads(value) if value and isinstance(kind, pa.JsonType) else value
    return value


class ParquetSource(TableSource):
    def __init__(self, files: list[Path]) -> None:
        super().__init__()
        self.files = files

    def batches(self, start: int) -> Iterator[tuple[int, pa.Table]]:
        first = 0
        for path in self.files:
            self._folders[first] = Path.cwd() if path.parent.name == SAVED_INPUTS else path.parent
            try:
                with _open_parquet(path) as file:
                    if first >= start:  # an empty file has columns too
                        yield first, pa.Table.from_batches([], file.schema_arrow)
                    for group in range(file.num_row_groups):
                        about = file.metadata.row_group(group)
                        end = first + about.num_rows
                        fitting = MAX_ROW * about.num_rows // max(1, about.total_byte_size)
                        rows = max(1, min(BATCH_ROWS, fitting))
                        for batch in file.iter_batches(rows, [group]) if end > start else ():
                            yield first, pa.table(batch)
                            first += len(batch)
                        first = end
            except (*DAMAGE, pa.ArrowException) as error:
                raise JobError(f"Cannot read {path} as Parquet: {error}") from None


@contextlib.contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    """`a.parquet.gz` can be a gzipped file, or one whose pages are: pandas names it so."""
    with contextlib.ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if is_compressed(path) and file.read(4) != b"PAR1":
            file = stack.enter_context(tempfile.TemporaryFile())  # Parquet is read from its end
            shutil.copyfileobj(stack.enter_context(open_bytes(path)), file)
        # A small buffer, or each row group would be read whole.
        yield stack.enter_context(pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False))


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
