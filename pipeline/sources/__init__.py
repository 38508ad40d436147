"""Files and datasets, as rows with stable indexes."""

import re
from pathlib import Path

from pipeline import bundled
from pipeline.config import Config
from pipeline.errors import JobError
from pipeline.sources.compression import suffix_of
from pipeline.sources.finding import SUFFIXES, find_files
from pipeline.sources.records import RecordSource
from pipeline.sources.source import Columns, Row, Rows, Source, match_column
from pipeline.sources.tables import ParquetSource, RunSource
from pipeline.sources.text import Reading

__all__ = ["PROMPT_NAMES", "Columns", "Row", "Rows", "Source", "match_column", "open_source"]

PROMPT_NAMES = ("prompt", "messages")


def open_source(config: Config, template: str | None = None, commit: str | None = None) -> Source:
    """`commit` pins remote data to what a run began with."""
    data = str(bundled.SAMPLE) if config.data is None else config.data.removeprefix("file://")
    path = Path(data).expanduser().absolute()
    if not data:
        raise JobError("data is empty. Give a file, a folder, a glob, a URL or a Hub dataset.")
    # `datasets` and aiohttp are slow to import, so only those who need them do.
    if re.match(r"\w+://", data):
        from pipeline.sources.urls import fetch_files

        _refuse(config, "a URL", "split", "subset", "data_revision")
        files, commit = fetch_files(data, commit)
        source = _open_files(files, config, template)
        source.commit = commit
        return source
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
    files = find_files(data)
    _refuse(config, "files", "split", "subset", "data_revision")
    return _open_files(files, config, template)


def _open_files(files: list[Path], config: Config, template: str | None) -> Source:
    parquet = [file for file in files if suffix_of(file) == ".parquet"]
    if not parquet:
        return RecordSource(files, Reading(config.encoding, config.csv, _asked(config, template)))
    if parquet != files:
        raise JobError(f"data={config.data} mixes Parquet with other formats. Use a glob.")
    return ParquetSource(files)


def _asked(config: Config, template: str | None) -> frozenset[str]:
    """Words that name the prompt's columns, by which a header can be told from a title."""
    names = [config.prompt.column] if config.prompt.column else PROMPT_NAMES
    if template:
        code = " ".join(re.findall(r"\{[{%]([^{]*?)[%}]\}", template))
        names = [*re.findall(r"""\[['"](.+?)['"]\]""", code), *re.findall(r"[^\W\d]\w*", code)]
    return frozenset(name.strip().casefold() for name in names)


def _refuse(config: Config, kind: str, *keys: str) -> None:
    for key in keys:
        if getattr(config, key) is not None:
            raise JobError(f"{key} does not apply to {kind}. Remove it.")
