"""Files and datasets, as rows with stable indexes."""

import glob
import logging
import re
from pathlib import Path

import conf
from pipeline.config import Config
from pipeline.errors import JobError, suggest
from pipeline.sources.records import READERS, RecordSource
from pipeline.sources.source import Columns, Row, Rows, Source, match_column
from pipeline.sources.tables import ParquetSource, RunSource
from pipeline.sources.text import suffix_of

__all__ = ["Columns", "Row", "Rows", "Source", "match_column", "open_source"]

log = logging.getLogger(__name__)

SUFFIXES = [*READERS, ".parquet"]


def open_source(config: Config, commit: str | None = None) -> Source:
    """`commit` pins a Hub dataset to what a run began with."""
    data = str(conf.SAMPLE) if config.data is None else config.data
    path = Path(data).expanduser().absolute()
    if not data or "://" in data:
        raise JobError(f"data={data} is not a file, a folder, a glob or a Hub dataset.")
    # `datasets` takes a second or two to import, so only those who need it do.
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        from pipeline.sources.hub import SavedDataset

        _refuse(config, "a saved dataset", "subset", "data_revision")
        return SavedDataset(path, config.split)
    if (path / "_run/manifest.json").is_file():
        _refuse(config, "a run", "split", "subset", "data_revision")
        return RunSource(path)
    hub_like = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", data) and suffix_of(path) not in SUFFIXES
    if hub_like and not path.exists():
        from pipeline.sources.hub import open_hub_dataset

        return open_hub_dataset(data, config.subset, config.split, commit or config.data_revision)

    files = _find_files(path)
    _refuse(config, "files", "split", "subset", "data_revision")
    parquet = [file for file in files if suffix_of(file) == ".parquet"]
    if parquet and parquet != files:
        raise JobError(f"data={data} mixes Parquet with other formats. Choose one with a glob.")
    return ParquetSource(files) if parquet else RecordSource(files, config.encoding)


def _refuse(config: Config, kind: str, *keys: str) -> None:
    for key in keys:
        if getattr(config, key) is not None:
            raise JobError(f"{key} does not apply to {kind}. Remove it.")


def _find_files(path: Path) -> list[Path]:
    """Every visible data file, in name order."""
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    names = [path] if path.is_file() else map(Path, sorted(glob.glob(pattern, recursive=True)))
    found = [name for name in names if name.is_file()]
    if path.is_dir():  # by Parquet's convention, a leading underscore marks bookkeeping
        found = [f for f in found if not any(p[0] == "_" for p in f.relative_to(path).parent.parts)]
    if not found:
        beside = [entry.name for entry in path.parent.glob("*")]
        raise JobError(f"data matches no file: {path}.{suggest(path.name, beside)}")
    files = [file for file in found if suffix_of(file) in SUFFIXES]
    others = ", ".join(file.name for file in found if suffix_of(file) not in SUFFIXES)
    if not files:
        raise JobError(f"Cannot read {others[:500]}. Data files end in {', '.join(SUFFIXES)}.")
    if others:
        log.warning("Left out, since they are not data files: %s", others[:2000])
    return files
