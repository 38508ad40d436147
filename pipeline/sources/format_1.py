"""How a run that began in format 1 goes on reading its data."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base import json_text
from pipeline.base.errors import JobError, RowError
from pipeline.config.legacy import warn_of_old_rule
from pipeline.sources.csv_files import csv_rows
from pipeline.sources.csv_records import split_csv
from pipeline.sources.json_files import json_records
from pipeline.sources.partitions import Partition
from pipeline.sources.remote_files import DataFile
from pipeline.sources.rules import STREAMING, Rules
from pipeline.sources.source import Columns, Source
from pipeline.sources.text import Reading, Record, text_lines, text_rows
from pipeline.store.manifest import Manifest

COMPARED_BYTES = 1 << 24  # from the start of the data, on every launch
COMPARED_ROWS = 256  # at a time


def _read_csv(path: DataFile, reading: Reading) -> Iterator[Record]:
    return csv_rows(split_csv(path, reading, skip_spaces=False), path, reading)


def _read_json(path: DataFile, reading: Reading) -> Iterator[Record]:
    return json_records(path, reading, line_prefix="")


def _read_lines(path: DataFile, reading: Reading) -> Iterator[Record]:
    return text_rows(text_lines(path, reading))


class Format1Rules(Rules):
    readers = {
        **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json),
        **dict.fromkeys((".csv", ".tsv"), _read_csv),
        ".txt": _read_lines,
    }

    def check_files(self, files: Sequence[DataFile]) -> None:
        pass

    def open_parquet(self, file: IO[bytes], verify: bool) -> pq.ParquetFile:
        return pq.ParquetFile(file, **STREAMING)

    def partition(self, folder: PurePath) -> Partition:
        return {}

    def range_columns(self, file: pq.ParquetFile) -> dict[str, range]:
        return {}

    def values(
        self, pieces: Sequence[pa.Table], joined: pa.Table, names: Sequence[str]
    ) -> list[dict[str, Any]]:
        if not names:
            return [{} for piece in pieces for _ in range(len(piece))]
        rows = joined.select(names).to_pylist()
        for name in names:
            kind = joined.schema.field(name).type
            if "arrow.json" in str(kind):
                for row in rows:
                    row[name] = _decoded(row[name], kind)
        return rows

    def json_columns(self, manifest: Manifest) -> frozenset[str]:
        return frozenset()


def _decoded(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    with contextlib.suppress(ValueError):
        return json_text.loads(value) if value and isinstance(kind, pa.JsonType) else value
    return value


def warn_if_read_otherwise(
    old: Source,
    open_current: Callable[[], Source],
    columns: Columns,
    wanted: Sequence[str],
    limit: int | None,
) -> None:
    """Says so if a new run would get other rows from the start of this data, or refuse it."""
    try:
        difference = _difference(old, open_current(), columns, wanted, limit)
    except JobError as error:
        difference = f"which a new run refuses ({str(error).removesuffix('.')})"
    if difference:
        warn_of_old_rule(f"it goes on reading the data in the old way, {difference}")


def _difference(
    old: Source, new: Source, columns: Columns, wanted: Sequence[str], limit: int | None
) -> str | None:
    count = 0
    total = 0
    for size, _ in new.scan(limit, ()):
        count += 1
        total += size
        if total > COMPARED_BYTES:
            break
    new_columns = new.scanned_columns()
    lost = sorted(set(new_columns.schema.names) - set(columns.schema.names))
    if lost:
        return f"without the column {lost[0]!r}"
    for start in range(0, count, COMPARED_ROWS):
        stop = min(count, start + COMPARED_ROWS)
        old_rows = old.read(start, stop, columns, wanted).values
        new_rows = new.read(start, stop, new_columns, wanted).values
        if repr(_comparable(old_rows)) != repr(_comparable(new_rows)):  # as text, for NaN's sake
            return "in which some rows have other values"
    return None


def _comparable(value: Any) -> Any:
    """Without null fields, since format 1 took those out of a chat later on."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    return value.code if isinstance(value, RowError) else value
