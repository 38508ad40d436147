"""Datasets of the `datasets` library: saved in a folder, or streamed from the Hub."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import HfApi
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from pipeline.base.drafts import replacing
from pipeline.base.errors import JobError
from pipeline.sources.parquet import ParquetSource
from pipeline.sources.rules import Rules
from pipeline.sources.staging import digest, staging_folder
from pipeline.sources.tables import BATCH_ROWS, TableSource, join_tables


class SavedDataset(TableSource):
    def __init__(self, folder: Path, split: str | None, rules: Rules) -> None:
        super().__init__(rules)
        try:
            loaded = datasets.load_from_disk(str(folder))
        except (OSError, ValueError, KeyError) as error:
            raise JobError(f"Cannot load the saved dataset {folder}: {error}") from None
        if isinstance(loaded, Mapping):
            loaded = _choose_split(loaded, split, str(folder))
        elif split not in (None, str(loaded.split)):
            raise JobError(f"split={split} was given, but {folder} has no splits.")
        self._folders = {0: folder}
        self._dataset = loaded.with_format("arrow")
        self.files = [Path(file["filename"]) for file in loaded.cache_files]

    def batches(self, start: int, names: Sequence[str] | None) -> Iterator[tuple[int, pa.Table]]:
        for first in range(start, len(self._dataset), BATCH_ROWS):
            yield first, self._dataset[first : first + BATCH_ROWS]


class HubDataset(TableSource):
    def __init__(
        self, name: str, subset: str | None, split: str | None, revision: str | None, rules: Rules
    ) -> None:
        super().__init__(rules)
        self._name = name
        self._staged = staging_folder(name, subset, split)
        self._revision = revision
        try:
            self.commit = HfApi().dataset_info(name, revision=revision).sha
            splits = datasets.load_dataset(name, subset, revision=self.commit, streaming=True)
        except Exception as error:  # three libraries lie below, each with types of its own
            raise JobError(_explain(error, name)) from None
        self._dataset = _choose_split(splits, split, name).with_format("arrow")

    def batches(self, start: int, names: Sequence[str] | None) -> Iterator[tuple[int, pa.Table]]:
        first = 0
        try:
            for table in self._dataset.iter(BATCH_ROWS):
                yield first, table
                first += len(table)
        except Exception as error:
            raise JobError(f"Streaming {self._name} failed after row {first}: {error}") from None

    def stage(self) -> None:
        target = self._staged / f"{self.commit}.parquet"
        self._staged.mkdir(parents=True, exist_ok=True)
        if not target.exists():
            for _ in self.scan(None, ()):  # which settles the columns
                pass
            schema = self.scanned_columns().schema
            with replacing(target) as draft, pq.ParquetWriter(draft, schema) as writer:
                for _, table in self.batches(0, None):
                    writer.write_table(join_tables([table], schema))
        (self._staged / digest(self._revision)).write_text(str(self.commit))


def open_hub_dataset(
    name: str, subset: str | None, split: str | None, revision: str | None, rules: Rules
) -> TableSource:
    """From its staged copy if that is of this very commit, or if the Hub cannot be reached."""
    folder = staging_folder(name, subset, split)

    def staged(commit: str | None) -> TableSource | None:
        path = folder / f"{commit}.parquet"
        if not path.is_file():
            return None
        source = ParquetSource([path], rules)
        source.commit = commit
        return source

    try:
        return staged(revision) or HubDataset(name, subset, split, revision, rules)
    except JobError:
        pointer = folder / digest(revision)
        source = staged(pointer.read_text()) if pointer.exists() else None
        if source:
            return source
        raise


def _explain(error: Exception, name: str) -> str:
    """In our keys, where `datasets` would advise arguments of its own."""
    subsets = re.search(r"(?:available configs|not found. Available): (\[.*\])", str(error))
    if subsets:
        return f"Set subset to one of the subsets of {name}: {subsets[1]}."
    if "Dataset scripts are no longer supported" in str(error):
        return (
            f"{name} is built by a script, which cannot be run. If the Hub has converted it, give "
            f"those files: data=hf://datasets/{name}@refs/convert/parquet/SUBSET/SPLIT."
        )
    if isinstance(error, GatedRepoError) or "is a gated dataset" in str(error):
        return (
            f"{name} is gated. Ask for access at https://huggingface.co/datasets/{name}, and then "
            "run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, RepositoryNotFoundError):
        return (
            f"data={name} is no file or folder here, and no dataset that the Hub shows you. Check "
            "its spelling; a private dataset needs `hf auth login`."
        )
    return (
        f"data={name} is no file or folder here, and opening it on the Hub failed. Check data, "
        "subset and data_revision; a node with no network needs `pipeline.plan download=true` "
        f"first. The Hub said: {error}"
    )


def _choose_split(splits: Mapping[str, Any], split: str | None, name: str) -> Any:
    if split is None and len(splits) == 1:
        return next(iter(splits.values()))
    if split is None or split not in splits:
        raise JobError(f"Set split to one of the splits of {name}: {', '.join(splits)}.")
    return splits[split]
