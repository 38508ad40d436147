"""Reads a run back."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import suggest
from pipeline.store import SUCCESS, find_manifest
from pipeline.store.disk import Disk
from pipeline.store.parts import part_name


def load(
    path: str | os.PathLike[str], columns: Sequence[str] | None = None, filters: Any = None
) -> pd.DataFrame:
    """A run's rows, in input order. `columns` and `filters` are as in `pandas.read_parquet`."""
    disk = Disk(Path(path).expanduser())
    manifest = find_manifest(disk)
    if manifest is None:
        raise FileNotFoundError(f"There is no run in {disk.root}.")
    schema, present = manifest.output_schema, set(disk.names())
    columns = schema.names if columns is None else list(columns)
    for name in columns:
        if name not in schema.names:
            raise KeyError(f"The run has no column {name}.{suggest(name, schema.names)}")

    units = [unit for unit in manifest.units if part_name(unit) in present]
    if len(units) < len(manifest.units):
        warnings.warn(
            f"{disk.root} is incomplete: {sum(map(manifest.size, units)):,} of {manifest.rows:,} "
            "rows. Short answers finish first, so scores on these rows are biased.",
            stacklevel=2,
        )
    elif SUCCESS not in present:
        warnings.warn(f"{disk.root} is incomplete: it has no {SUCCESS}.", stacklevel=2)
    # Parts are contiguous and sorted within, so their order is the input's.
    tables = [
        pq.read_table(disk.root / part_name(u), columns=columns, filters=filters, partitioning=None)
        for u in units
    ]
    table = pa.concat_tables(tables) if tables else schema.empty_table().select(columns)
    frame = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        # pandas turns integers with a null among them into floats, which rounds the large ones.
        if pa.types.is_integer(column.type) and column.null_count:
            frame[name] = column.to_pandas(types_mapper=pd.ArrowDtype)
    return frame
