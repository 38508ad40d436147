"""Reads a run back."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.errors import JobError, suggest
from pipeline.base.locations import Location
from pipeline.results.finding import Folders, find_runs, is_one_folder
from pipeline.store import checksums
from pipeline.store.contents import Contents, differences
from pipeline.store.parts import part_name


def load(path: Folders, columns: Sequence[str] | None = None, filters: Any = None) -> pd.DataFrame:
    """A run's rows, in input order. `columns` and `filters` are as in `pandas.read_parquet`.

    A glob or a list gives several runs, with a column `run` and one for each key that differs.
    """
    runs = find_runs(path)
    if is_one_folder(path):
        return _load(runs[0], columns, filters)
    differing = differences(runs)
    frames = []
    for at, run in enumerate(runs):
        labels = {"run": str(run.storage.root)} | {key: own[at] for key, own in differing.items()}
        frame = _load(run, columns, filters)
        frame = frame.rename(columns={name: f"input_{name}" for name in labels})
        frames.append(frame.assign(**labels)[[*labels, *frame.columns]])
    return pd.concat(frames, ignore_index=True)


def _load(run: Contents, columns: Sequence[str] | None, filters: Any) -> pd.DataFrame:
    schema = run.manifest.output_schema
    columns = schema.names if columns is None else list(columns)
    for name in columns:
        if name not in schema.names:
            raise KeyError(f"The run has no column {name}.{suggest(name, schema.names)}")
    if warning := run.shortfall():
        warnings.warn(warning, stacklevel=3)
    tables = [
        _read(data, run.storage.root / part_name(shard), columns, filters)
        for shard, data in run.files()
    ]
    table = (
        pa.concat_tables(tables) if tables else pa.Table.from_batches([], schema).select(columns)
    )
    frame = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_integer(column.type) and column.null_count:
            frame[name] = column.to_pandas(types_mapper=pd.ArrowDtype)
        elif any(map(_turns_to_floats, column.chunks)):
            frame[name] = pd.Series(column.to_pylist(), dtype=object)
    return frame


def _read(data: bytes, part: Location, columns: list[str], filters: Any) -> pa.Table:
    try:
        checksums.verify(io.BytesIO(data))
        return pq.read_table(
            pa.BufferReader(data),
            columns=columns,
            filters=filters,
            partitioning=None,
            page_checksum_verification=True,
        )
    except (OSError, pa.ArrowException) as error:
        if filters is not None and not isinstance(error, OSError):
            raise  # Arrow's own message fits a mistake in the filters
        raise JobError(
            f"{part} is damaged ({error}). Repeat the run with checkpoint.verify=true."
        ) from None


def _turns_to_floats(array: pa.Array) -> bool:
    """pandas does that to integers with a null among them, which rounds the large ones."""
    if pa.types.is_struct(array.type):
        return any(map(_turns_to_floats, array.flatten()))
    if pa.types.is_nested(array.type):
        return _turns_to_floats(array.values)
    return pa.types.is_integer(array.type) and array.null_count > 0
