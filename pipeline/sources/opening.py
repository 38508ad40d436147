"""Opens what `data` names, with the reader that suits it."""

import enum
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, TypeVar

from pipeline.base.errors import JobError
from pipeline.base.locations import BUCKET_URL, location
from pipeline.base.redaction import redacted_url
from pipeline.config import bundled
from pipeline.config.schema import Config
from pipeline.sources.compression import suffix_of
from pipeline.sources.finding import SUFFIXES, find_files, root_of
from pipeline.sources.format_1 import Format1Rules
from pipeline.sources.parquet import ParquetSource
from pipeline.sources.records import RecordSource
from pipeline.sources.remote_files import DataFile, Pin, read_pins
from pipeline.sources.rules import Rules
from pipeline.sources.runs import RunSource, finished_run, part_names
from pipeline.sources.source import PROMPT_NAMES, Source
from pipeline.sources.tables import SAVED_INPUTS
from pipeline.sources.text import Reading

DATASET_KEYS = ("split", "subset", "data_revision")
File = TypeVar("File", bound=DataFile)


class Kind(enum.Enum):
    URL = "a URL"
    SAVED = "a saved dataset"
    RUN = "a run"
    HUB = "a Hub dataset"
    FILES = "files"


def open_source(
    config: Config,
    template: str | None = None,
    commit: str | None = None,
    known_files: Mapping[str, list[Any]] | None = None,
) -> Source:
    """`commit` and `known_files`, from a manifest, keep remote data to what its run began with."""
    data = str(bundled.SAMPLE) if config.data is None else config.data.removeprefix("file://")
    if not data:
        raise JobError("data is empty. Give a file, a folder, a glob, a URL or a Hub dataset.")
    kind = _kind_of(data)
    path = Path(data).expanduser().absolute()
    rules = Format1Rules() if config.legacy else Rules()
    found = find_files(data) if kind is Kind.FILES else []  # first: a typo is the likelier fault
    for key in DATASET_KEYS:
        if getattr(config, key) is not None and key not in dataset_keys(data):
            raise JobError(f"{key} does not apply to {kind.value}. Remove it.")

    # `datasets` and aiohttp are slow to import, so only those who need them do.
    match kind:
        case Kind.URL:
            pins = read_pins(known_files) if commit and known_files else {}
            return _open_url(data, config, template, rules, commit, pins)
        case Kind.SAVED:
            from pipeline.sources.hub import SavedDataset

            return SavedDataset(path, config.split, rules)
        case Kind.HUB:
            from pipeline.sources.hub import open_hub_dataset

            revision = commit or config.data_revision
            return open_hub_dataset(data, config.subset, config.split, revision, rules)
        case Kind.RUN:
            run = finished_run(path)
            return RunSource(run, [path / name for name in part_names(run)], rules)
        case Kind.FILES:
            root = root_of(data)
            folders = {file: file.relative_to(root).parent for file in found}
            source = _open_files(folders, config, template, rules)
            source.pattern = data
            return source


def dataset_keys(data: str) -> set[str]:
    """Which of `split`, `subset` and `data_revision` this data has a use for. Nothing is opened."""
    kind = _kind_of(data.removeprefix("file://"))
    if kind is Kind.HUB:
        return set(DATASET_KEYS)
    return {"split"} if kind is Kind.SAVED else set()


def _kind_of(data: str) -> Kind:
    if re.match(r"\w+://", data) or BUCKET_URL.fullmatch(data):
        return Kind.URL
    path = Path(data).expanduser()
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return Kind.SAVED
    if (path / "_run/manifest.json").is_file():
        return Kind.RUN
    hub_like = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", data) and suffix_of(path) not in SUFFIXES
    return Kind.HUB if hub_like and not path.exists() else Kind.FILES


def _open_url(
    url: str,
    config: Config,
    template: str | None,
    rules: Rules,
    commit: str | None,
    pins: Mapping[str, Pin],
) -> Source:
    from pipeline.sources import downloads, streaming

    listing = streaming.find_streamed(url, commit, config.download)
    if listing is None:
        copies, commit = downloads.fetch_files(url, commit)
        source = _open_files(copies, config, template, rules)
        source.commit = commit
        return source

    files = streaming.pinned_files(listing, pins) if pins else None
    if listing.is_run:
        run = finished_run(location(url, "data"))
        files = files or streaming.choose_parts(listing, part_names(run))
        source = RunSource(run, files, rules)
    else:
        files = files or streaming.choose_files(url, listing)
        depth = len(listing.root.parts)
        folders = {file: PurePath(*file.path.parent.parts[depth:]) for file in files}
        source = _open_files(folders, config, template, rules)
    source.commit = streaming.fingerprint_of(files, listing.is_run)
    source.row_counts = {file: file.pin.rows for file in files if file.pin.rows is not None}
    return source


def _open_files(
    folders: Mapping[File, PurePath], config: Config, template: str | None, rules: Rules
) -> Source:
    """`folders` has each file's folder, as seen from the root of the data."""
    files = list(folders)
    rules.check_files(files)
    parquet = [file for file in files if suffix_of(file) == ".parquet"]
    if not parquet:
        given_as_rows = isinstance(files[0], Path) and files[0].parent.name == SAVED_INPUTS
        reading = Reading(config.encoding, config.csv, _asked(config, template), not given_as_rows)
        return RecordSource(files, reading, rules.readers)
    if parquet != files:
        data = redacted_url(str(config.data))
        raise JobError(f"data={data} mixes Parquet with other formats. Use a glob.")
    return ParquetSource(files, rules, [rules.partition(folder) for folder in folders.values()])


def _asked(config: Config, template: str | None) -> frozenset[str]:
    """Words that name the prompt's columns, by which a header can be told from a title."""
    names = [config.prompt.column] if config.prompt.column else PROMPT_NAMES
    if template:
        code = " ".join(re.findall(r"\{[{%]([^{]*?)[%}]\}", template))
        names = [*re.findall(r"""\[['"](.+?)['"]\]""", code), *re.findall(r"[^\W\d]\w*", code)]
    return frozenset(name.strip().casefold() for name in names)
