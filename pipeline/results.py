"""Reads a run back."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import suggest
from pipeline.store.contents import Contents


def load(
    path: str | os.PathLike[str], columns: Sequence[str] | None = None, filters: Any = None
) -> pd.DataFrame:
    """A run's rows, in input order. `columns` and `filters` are as in `pandas.read_parquet`."""
    run = Contents.at(path)
    schema = run.manifest.output_schema
    columns = schema.names if columns is None else list(columns)
    for name in columns:
        if name not in schema.names:
            raise KeyError(f"The run has no column {name}.{suggest(name, schema.names)}")
    if warning := run.shortfall():
        warnings.warn(warning, stacklevel=2)
    tables = [
        pq.read_table(part, columns=columns, filters=filters, partitioning=None)
        for part in run.paths
    ]
    table = pa.concat_tables(tables) if tables else schema.empty_table().select(columns)
    frame = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        # pandas turns integers with a null among them into floats, which rounds the large ones.
        if pa.types.is_integer(column.type) and column.null_count:
            frame[name] = column.to_pandas(types_mapper=pd.ArrowDtype)
    return frame
