"""What a run's folder holds. Looking changes nothing, so it is safe during a run."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.errors import JobError
from pipeline.base.locations import BucketUrl, Location, location
from pipeline.store import checksums
from pipeline.store.checkpoints import CheckpointFiles, count_tokens
from pipeline.store.launches import Launches
from pipeline.store.manifest import MANIFEST, Manifest, find_manifest
from pipeline.store.opening import open_storage
from pipeline.store.parts import DamagedPart, Footer, part_name, read_footer
from pipeline.store.storage import Storage

SUCCESS = "_SUCCESS"
BIASED = "Short answers finish first, so scores on these rows are biased."
DECODED_ROWS = 256  # at a time


class NoRun(JobError, FileNotFoundError):
    pass


class Contents:
    """A shard is done exactly when its part exists; nothing else records progress."""

    def __init__(self, storage: Storage, manifest: Manifest, verify: bool = False) -> None:
        self.storage = storage
        self.manifest = manifest
        self.home = f"_run/{manifest.run_id}"
        self.checkpoints = CheckpointFiles(storage, self.home)
        self.launches = Launches(storage, self.home)
        self.parts: dict[int, Footer] = {}
        self.damaged: dict[int, str] = {}  # shard -> what is wrong with its part
        self.rows_done = 0
        self.failed_rows: Counter[str] = Counter()
        self.left_out_rows = 0  # by `where`; they count as done
        self.truncated_rows = 0
        self.truncated_tokens = 0
        self.numerics: list[dict[str, Any]] = []
        self._verify = verify
        self.was_finished = storage.exists(SUCCESS)  # first: a peer may finish during the checks
        # Whatever _SUCCESS says: a part may have been deleted or cut short since.
        for shard in manifest.shards:
            self.check(shard)

    @classmethod
    def at(cls, path: str | os.PathLike[str] | BucketUrl, verify: bool = False) -> Self:
        storage = open_storage(location(path, "A run's folder"))
        manifest = find_manifest(storage)
        if manifest is None:
            raise NoRun(f"There is no run in {storage.root}: it has no {MANIFEST}.")
        return cls(storage, manifest, verify)

    @property
    def complete(self) -> bool:
        return len(self.parts) == len(self.manifest.shards)

    @property
    def succeeded(self) -> bool:
        return self.complete and self.storage.exists(SUCCESS)

    @property
    def missing(self) -> list[int]:
        """The shards that have no part at all, sound or damaged."""
        present = self.parts.keys() | self.damaged.keys()
        return [shard for shard in self.manifest.shards if shard not in present]

    @property
    def paths(self) -> list[Location]:
        """Of the sound parts. Each is contiguous and sorted, so this is the input's order."""
        return [self.storage.root / part_name(shard) for shard in sorted(self.parts)]

    @property
    def json_columns(self) -> list[str]:
        """Those that are stored as JSON text."""
        manifest = self.manifest
        return [new for new, name in manifest.carried.items() if name in manifest.json_columns]

    def files(self) -> Iterator[tuple[int, bytes]]:
        """Each sound part's shard and bytes, in order."""
        for shard in sorted(self.parts):
            yield shard, self.storage.read(part_name(shard)) or b""

    def row_groups(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        for path in self.paths:
            try:
                with self.storage.open(path.name) as file:
                    checksums.verify(file)
                    part = pq.ParquetFile(file, page_checksum_verification=True)
                    for number in range(part.num_row_groups):
                        table = part.read_row_group(number, columns)
                        # Arrow takes the name a.b for the field b of a column a too.
                        yield table if columns is None else table.select(columns)
            except (OSError, ValueError, pa.ArrowException) as error:
                raise JobError(
                    f"{path} is damaged ({error}). Repeat the run with checkpoint.verify=true."
                ) from None

    def records(self, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
        """Every row, in order, with the columns that are stored as JSON text decoded."""
        for table in self.row_groups(columns):
            yield from decoded_rows(table, self.json_columns)

    def saved_tokens(self) -> int:
        """In checkpoints."""
        shards = self.checkpoints.shards() - self.parts.keys()
        return sum(count_tokens(self.checkpoints.read(shard)) for shard in shards)

    def shortfall(self) -> str | None:
        """A warning for whoever reads a run that is not finished."""
        if self.complete:
            return None if self.succeeded else f"{self.storage.root} is incomplete: no {SUCCESS}."
        damage = "".join(f" {part_name(shard)} is damaged." for shard in self.damaged)
        return (
            f"{self.storage.root} is incomplete: {self.rows_done:,} of {self.manifest.rows:,} rows."
            f"{damage} {BIASED}"
        )

    def check(self, shard: int) -> bool:
        """Whether a sound part is there, whoever wrote it."""
        if shard not in self.parts:
            try:
                with self.storage.open(part_name(shard)) as file:
                    self._count(read_footer(file, self.manifest, shard, self._verify))
            except FileNotFoundError:
                pass
            except DamagedPart as damage:
                self._note_damage(shard, str(damage))
        return shard in self.parts

    def _note_damage(self, shard: int, reason: str) -> None:
        self.damaged[shard] = reason

    def _count(self, footer: Footer) -> None:
        self.damaged.pop(footer.unit, None)
        self.rows_done += self.manifest.size(footer.unit)
        # A new counter, since another thread may be going through the old one.
        self.failed_rows = self.failed_rows + Counter(footer.failed_rows)
        self.left_out_rows += footer.left_out_rows
        self.truncated_rows += footer.truncated_rows
        self.truncated_tokens += footer.truncated_tokens
        for numerics in (footer.numerics, *footer.other_numerics):
            if numerics and numerics not in self.numerics:
                self.numerics.append(numerics)
        self.parts[footer.unit] = footer  # last, so that whoever sees it also sees it counted


def decoded_rows(table: pa.Table, json_columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    as_json = [name for name in json_columns if name in table.column_names]
    for batch in table.to_batches(DECODED_ROWS):
        for row in batch.to_pylist():
            yield row | {name: json.loads(row[name] or "null") for name in as_json}


def differences(runs: Sequence[Contents]) -> dict[str, list[Any]]:
    """For each key that changes results and differs, its value in each run. Lists are JSON."""
    from pipeline.config.schema import DEFAULTS  # slow, and `status` has no need of it

    settings = [DEFAULTS | run.manifest.settings for run in runs]
    found = {}
    for key in dict.fromkeys(itertools.chain(*settings)):
        values = [_hashable(own.get(key)) for own in settings]
        if len(set(values)) > 1:
            found[key] = values
    return found


def _hashable(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value
