"""Reads a run back."""

import glob
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.config import DEFAULTS
from pipeline.errors import suggest
from pipeline.store.contents import Contents, NoRun
from pipeline.store.manifest import MANIFEST

Location = str | os.PathLike[str]


def load(
    path: Location | Sequence[Location], columns: Sequence[str] | None = None, filters: Any = None
) -> pd.DataFrame:
    """A run's rows, in input order. `columns` and `filters` are as in `pandas.read_parquet`.

    A glob or a list gives several runs, with a column `run` and one for each key that differs.
    """
    if isinstance(path, str | os.PathLike):
        pattern = os.path.expanduser(path)
        if os.path.exists(pattern) or not glob.has_magic(pattern):
            return _load(Contents.at(path), columns, filters)
        path = [name for name in sorted(glob.glob(pattern)) if Path(name, MANIFEST).is_file()]
        if not path:
            raise NoRun(f"{pattern} matches no run.")
    runs = [Contents.at(each) for each in path]
    frames, differing = [], differences(runs)
    for at, run in enumerate(runs):
        labels = {"run": str(run.disk.root)} | {key: own[at] for key, own in differing.items()}
        frame = _load(run, columns, filters)
        frame = frame.rename(columns={name: f"input_{name}" for name in labels})
        frames.append(frame.assign(**labels)[[*labels, *frame.columns]])
    return pd.concat(frames, ignore_index=True)


def differences(runs: Sequence[Contents]) -> dict[str, list[Any]]:
    """For each key that changes results and differs, its value in each run. Lists are JSON."""
    settings = [DEFAULTS | run.manifest.settings for run in runs]
    values = {
        key: [
            json.dumps(v) if isinstance(v := own.get(key), list | dict) else v for own in settings
        ]
        for key in dict.fromkeys(key for own in settings for key in own)
    }
    return {key: own for key, own in values.items() if len(set(own)) > 1}


def _load(run: Contents, columns: Sequence[str] | None, filters: Any) -> pd.DataFrame:
    schema = run.manifest.output_schema
    columns = schema.names if columns is None else list(columns)
    for name in columns:
        if name not in schema.names:
            raise KeyError(f"The run has no column {name}.{suggest(name, schema.names)}")
    if warning := run.shortfall():
        warnings.warn(warning, stacklevel=3)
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
