"""Datasets of the `datasets` library: saved in a folder, or streamed from the Hub."""

import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import HfApi

from pipeline.errors import JobError
from pipeline.sources.staging import digest, staging_folder
from pipeline.sources.tables import BATCH_ROWS, ParquetSource, TableSource


class SavedDataset(TableSource):
    def __init__(self, folder: Path, split: str | None) -> None:
        super().__init__()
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

    def batches(self, start: int) -> Iterator[tuple[int, pa.Table]]:
        for first in range(start, len(self._dataset), BATCH_ROWS):
            yield first, self._dataset[first : first + BATCH_ROWS]


class HubDataset(TableSource):
    def __init__(
        self, name: str, subset: str | None, split: str | None, revision: str | None
    ) -> None:
        super().__init__()
        self._name = name
        self._staged = staging_folder(name, subset, split)
        self._revision = revision
        try:
            self.commit = HfApi().dataset_info(name, revision=revision).sha
            splits = datasets.load_dataset(name, subset, revision=self.commit, streaming=True)
        except Exception as error:  # three libraries lie below, each with types of its own
            raise JobError(
                f"data={name} is no file or folder here, and opening it on the Hub failed. Check "
                f"data, subset and data_revision; a node with no network needs `pipeline.plan "
                f"download=true` first. The Hub said: {error}"
            ) from None
        self._dataset = _choose_split(splits, split, name).with_format("arrow")

    def batches(self, start: int) -> Iterator[tuple[int, pa.Table]]:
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
            deque(self.scan(None, ()), maxlen=0)
            schema = self.scanned_columns().schema
            with tempfile.TemporaryDirectory(dir=self._staged) as folder:
                with pq.ParquetWriter(draft := Path(folder, "draft"), schema) as writer:
                    for _, table in self.batches(0):
                        pieces = [pa.Table.from_batches([], schema), table]
                        writer.write_table(pa.concat_tables(pieces, promote_options="default"))
                draft.replace(target)
        (self._staged / digest(self._revision)).write_text(str(self.commit))


def open_hub_dataset(
    name: str, subset: str | None, split: str | None, revision: str | None
) -> TableSource:
    """From its staged copy if that is of this very commit, or if the Hub cannot be reached."""
    folder = staging_folder(name, subset, split)

    def staged(commit: str | None) -> TableSource | None:
        if not (path := folder / f"{commit}.parquet").is_file():
            return None
        source = ParquetSource([path])
        source.commit = commit
        return source

    try:
        return staged(revision) or HubDataset(name, subset, split, revision)
    except JobError:
        pointer = folder / digest(revision)
        if source := staged(pointer.read_text() if pointer.exists() else None):
            return source
        raise


def _choose_split(splits: Mapping[str, Any], split: str | None, name: str) -> Any:
    if split is None and len(splits) == 1:
        return next(iter(splits.values()))
    if split is None or split not in splits:
        raise JobError(f"Set split to one of the splits of {name}: {', '.join(splits)}.")
    return splits[split]
