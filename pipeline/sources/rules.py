"""The steps in reading data that a run's format settles. format_1.py has the earlier ones."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.sources.arrow_values import ArrowValues
from pipeline.sources.finding import refuse_pointers
from pipeline.sources.partitions import Partition, partition_of
from pipeline.sources.records import READERS
from pipeline.sources.remote_files import DataFile
from pipeline.sources.text import Reader
from pipeline.store import checksums
from pipeline.store.manifest import Manifest
from pipeline.store.view import seen_names

# A small buffer, or each row group would be read whole.
STREAMING: dict[str, Any] = {"buffer_size": 1 << 20, "pre_buffer": False}


class Rules:
    readers: Mapping[str, Reader] = READERS

    def __init__(self) -> None:
        self._values = ArrowValues()

    def check_files(self, files: Sequence[DataFile]) -> None:
        refuse_pointers(files)

    def open_parquet(self, file: IO[bytes], verify: bool) -> pq.ParquetFile:
        if verify:
            checksums.verify(file)  # type: ignore[arg-type]
        return pq.ParquetFile(file, page_checksum_verification=True, **STREAMING)

    def partition(self, folder: PurePath) -> Partition:
        return partition_of(folder)

    def range_columns(self, file: pq.ParquetFile) -> dict[str, range]:
        """pandas keeps an index of evenly spaced numbers only in its metadata."""
        columns = {}
        for index in (file.schema_arrow.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(index, dict) and isinstance(index.get("name"), str):
                numbers = range(index["start"], index["stop"], index["step"])
                if len(numbers) == file.metadata.num_rows:  # or it describes a larger table
                    columns[index["name"]] = numbers
        return columns

    def values(
        self, pieces: Sequence[pa.Table], joined: pa.Table, names: Sequence[str]
    ) -> list[dict[str, Any]]:
        """From each piece in its own types, so that another file's doubles make no 1.0 of a 1."""
        return [row for piece in pieces for row in self._values.rows(piece, names)]

    def json_columns(self, manifest: Manifest) -> frozenset[str]:
        """Those of a run's columns that are decoded from JSON text when it is read as data."""
        irregular = set(manifest.json_columns)
        columns = {new for new, name in manifest.carried.items() if name in irregular}
        own = set(manifest.output_schema.names) - manifest.carried.keys()
        if "conversation" in own:
            columns.add(seen_names(manifest)["conversation"])
        return frozenset(columns)
