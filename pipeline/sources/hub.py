"""Datasets of the `datasets` library: saved in a folder, or streamed from the Hub."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from huggingface_hub import HfApi

from pipeline.errors import JobError
from pipeline.sources.tables import BATCH_ROWS, TableSource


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
        try:
            self.commit = HfApi().dataset_info(name, revision=revision).sha
            splits = datasets.load_dataset(name, subset, revision=self.commit, streaming=True)
        except Exception as error:  # three libraries lie below, each with types of its own
            raise JobError(
                f"data={name} is no file or folder here, and opening it on the Hub failed. Check "
                f"data, subset and data_revision. The Hub said: {error}"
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


def _choose_split(splits: Mapping[str, Any], split: str | None, name: str) -> Any:
    if split is None and len(splits) == 1:
        return next(iter(splits.values()))
    if split is None or split not in splits:
        raise JobError(f"Set split to one of the splits of {name}: {', '.join(splits)}.")
    return splits[split]
