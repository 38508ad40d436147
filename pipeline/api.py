"""A job as a function call, for notebooks and scripts."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from engine import EngineError
from pipeline.base import signals
from pipeline.base.errors import JobError, Stopped
from pipeline.base.locations import BucketUrl, Location
from pipeline.config import overrides
from pipeline.config.schema import Config
from pipeline.launch.launcher import launch
from pipeline.results import loading
from pipeline.sources.in_memory import save_rows
from pipeline.sources.staging import staging_folder
from pipeline.sources.tables import SAVED_INPUTS
from pipeline.store.contents import Contents


@dataclass(frozen=True)
class Run:
    path: Location  # a Path, unless the run is in a bucket

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def complete(self) -> bool:
        return Contents.at(self.path).succeeded

    def load(self, columns: Sequence[str] | None = None, filters: Any = None) -> pd.DataFrame:
        return loading.load(self.path, columns, filters)


def run_job(*, config_dir: str | None = None, **keys: Any) -> Run:
    """Starts, resumes or joins a run. It takes the command's keys, with a dict for each section.

    `data` may also be a list, a DataFrame, a Dataset or a Run. A failure raises JobError. An
    interrupt saves and then raises KeyboardInterrupt, and the same call resumes.
    """
    config = config_of(keys, config_dir)
    logger = logging.getLogger("pipeline")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    with inside_a_program():
        launch(config)
    return Run(config.output_folder())


def config_of(keys: dict[str, Any], config_dir: str | None) -> Config:
    """Rows that are in memory are saved first, and the file becomes `data`."""
    data = keys.get("data")
    others = {key: value for key, value in keys.items() if key != "data"}
    if data is None:
        return overrides.from_python(others, config_dir)
    if isinstance(data, str | os.PathLike | BucketUrl):
        return overrides.from_python(keys, config_dir)
    config = overrides.from_python(others, config_dir, functools.partial(_save, data))
    if config.output or isinstance(config.output_folder(), Path):
        return config
    # Each machine keeps the rows in a place of its own, and all must find one run in the bucket.
    anywhere = dataclasses.replace(config, data=Path(str(config.data)).name)
    return dataclasses.replace(config, output=str(anywhere.output_folder()))


def _save(rows: Any, runs: Location) -> Path:
    """Beside the output, or on this machine if that is in a bucket."""
    folder = runs if isinstance(runs, Path) else staging_folder("rows")
    return save_rows(rows, folder / SAVED_INPUTS)


@contextlib.contextmanager
def inside_a_program() -> Iterator[None]:
    """The caller gets its signal handlers back, and hears of any failure as a JobError."""
    try:
        with signals.borrowed():
            yield
    except EngineError as error:
        raise JobError(str(error)) from None
    except Stopped as stop:  # the caller's own handler has let the program live
        raise JobError(f"Stopped by {stop}. The same call resumes the run.") from None
