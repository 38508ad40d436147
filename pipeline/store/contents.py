"""What a run's folder holds. Looking changes nothing, so it is safe during a run."""

import io
import itertools
import json
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, Self

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.errors import JobError
from pipeline.base.locations import BucketUrl, location
from pipeline.store import checksums
from pipeline.store.checkpoints import CheckpointFiles
from pipeline.store.footers import unchanged_footers
from pipeline.store.launches import Launches
from pipeline.store.manifest import MANIFEST, Manifest, find_manifest
from pipeline.store.opening import open_storage
from pipeline.store.parts import PART_PREFIX, DamagedPart, Footer, part_name, read_footer, shard_of
from pipeline.store.storage import Storage, Version

SUCCESS = "_SUCCESS"
BIASED = "Short answers finish first, so scores on these rows are biased."
DECODED_ROWS = 256  # at a time
# Of the parts that are fetched from a bucket together.
BATCH_PARTS = 64
BATCH_BYTES = 1 << 27


class NoRun(JobError, FileNotFoundError):
    pass


def home_of(manifest: Manifest) -> str:
    return f"_run/{manifest.run_id}"


class Contents:
    """A shard is done exactly when its part exists; nothing else records progress."""

    def __init__(
        self, storage: Storage, manifest: Manifest, verify: bool = False, *, lazy: bool = False
    ) -> None:
        """If it is `lazy`, parts count by their names until their footers are read."""
        self.storage = storage
        self.manifest = manifest
        self.home = home_of(manifest)
        self.checkpoints = CheckpointFiles(storage, self.home)
        self.launches = Launches(storage, self.home)
        self.unfinished = set(manifest.shards)
        self.rows_done = 0
        self.damaged: dict[int, str] = {}  # shard -> what is wrong with its part
        # These are of the sound footers that have been read.
        self.parts: dict[int, Footer] = {}
        self.rows_in_footers = 0
        self.failed_rows: Counter[str] = Counter()
        self.left_out_rows = 0  # by `where`; they count as done
        self.truncated_rows = 0
        self.truncated_tokens = 0
        self.numerics: list[dict[str, Any]] = []
        self._verify = verify
        self._counting = threading.RLock()
        self._footers_name = f"{self.home}/footers"
        self.was_finished = storage.exists(SUCCESS)  # first: a peer may finish during the checks
        # Whatever _SUCCESS says: a part may have been deleted or cut short since.
        self._versions = self._list_parts()
        if self.was_finished and not verify:
            for footer in unchanged_footers(storage.read(self._footers_name), self._versions):
                self._count(footer)
        if not lazy:
            self.read_footers()

    @classmethod
    def at(cls, path: str | os.PathLike[str] | BucketUrl, verify: bool = False) -> Self:
        storage = open_storage(location(path, "A run's folder"))
        manifest = find_manifest(storage)
        if manifest is None:
            raise NoRun(f"There is no run in {storage.root}: it has no {MANIFEST}.")
        return cls(storage, manifest, verify)

    @property
    def complete(self) -> bool:
        return not self.unfinished

    @property
    def succeeded(self) -> bool:
        return self.complete and self.was_finished

    @property
    def missing(self) -> list[int]:
        """The shards that have no part at all, sound or damaged."""
        return sorted(self.unfinished.difference(self.damaged))

    @property
    def unread(self) -> list[int]:
        """The shards whose parts are known only by name."""
        return sorted(set(self.manifest.shards).difference(self.unfinished, self.parts))

    @property
    def json_columns(self) -> list[str]:
        """Those that are stored as JSON text."""
        manifest = self.manifest
        return [new for new, name in manifest.carried.items() if name in manifest.json_columns]

    def files(self) -> Iterator[tuple[int, bytes]]:
        """Each sound part's shard and bytes, in order."""
        for shards in self._in_batches(sorted(self.parts)):
            found = self.storage.map(self.storage.read, map(part_name, shards))
            for shard, data in zip(shards, found, strict=True):
                yield shard, data or b""

    def row_groups(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        for shard, data in self.files():
            try:
                checksums.verify(io.BytesIO(data))
                part = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
                for number in range(part.num_row_groups):
                    table = part.read_row_group(number, columns)
                    # Arrow takes the name a.b for the field b of a column a too.
                    yield table if columns is None else table.select(columns)
            except (OSError, ValueError, pa.ArrowException) as error:
                raise JobError(
                    f"{self.storage.root / part_name(shard)} is damaged ({error}). Repeat the run "
                    "with checkpoint.verify=true."
                ) from None

    def records(self, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
        """Every row, in order, with the columns that are stored as JSON text decoded."""
        for table in self.row_groups(columns):
            yield from decoded_rows(table, self.json_columns)

    def saved_tokens(self) -> int:
        """In checkpoints."""
        return self.checkpoints.count_tokens(self.unfinished)

    def shortfall(self) -> str | None:
        """A warning for whoever reads a run that is not finished."""
        if self.complete:
            return None if self.succeeded else f"{self.storage.root} is incomplete: no {SUCCESS}."
        damage = "".join(f" {part_name(shard)} is damaged." for shard in self.damaged)
        return (
            f"{self.storage.root} is incomplete: {self.rows_done:,} of {self.manifest.rows:,} rows."
            f"{damage} {BIASED}"
        )

    def read_footers(self, between_batches: Callable[[], None] = lambda: None) -> None:
        unread = self.unread
        for shards in self._in_batches(unread) if self._verify else [unread]:
            for shard, found in zip(shards, self.storage.map(self._inspect, shards), strict=True):
                self._note(shard, found)
            between_batches()

    def check(self, shard: int) -> bool:
        """Whether a sound part is there, whoever wrote it."""
        if shard not in self.parts:
            self._note(shard, self._inspect(shard))
        return shard in self.parts

    def _list_parts(self) -> dict[int, Version]:
        versions = {}
        for name, version in self.storage.versions(prefix=PART_PREFIX).items():
            shard = shard_of(name)
            if shard is not None and shard in self.unfinished:
                versions[shard] = version
        self._count_rows(versions)
        return versions

    def _in_batches(self, shards: list[int]) -> Iterator[list[int]]:
        most_parts = BATCH_PARTS if self.storage.remote else 1
        batch: list[int] = []
        size = 0
        for shard in shards:
            batch.append(shard)
            size += self._versions[shard].size if shard in self._versions else 0
            if len(batch) == most_parts or size >= BATCH_BYTES:
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch

    def _inspect(self, shard: int) -> Footer | DamagedPart | None:
        try:
            with self._open(part_name(shard)) as file:
                return read_footer(file, self.manifest, shard, self._verify)
        except FileNotFoundError:
            return None
        except DamagedPart as damage:
            return damage

    def _open(self, name: str) -> BinaryIO:
        if not (self._verify and self.storage.remote):
            return self.storage.open(name)
        data = self.storage.read(name)  # one request, where each read would be another
        if data is None:
            raise FileNotFoundError(name)
        return io.BytesIO(data)

    def _note(self, shard: int, found: Footer | DamagedPart | None) -> None:
        if isinstance(found, Footer):
            self._count(found)
            return
        with self._counting:
            if shard in self.parts:  # another thread has just committed it
                return
            if found:
                self._note_damage(shard, str(found))
            if shard not in self.unfinished:
                self.rows_done -= self.manifest.size(shard)
                self.unfinished.add(shard)

    def _note_damage(self, shard: int, reason: str) -> None:
        self.damaged[shard] = reason

    def _count_rows(self, shards: Iterable[int]) -> None:
        with self._counting:
            new = self.unfinished.intersection(shards)
            self.rows_done += sum(map(self.manifest.size, new))
            self.unfinished -= new

    def _count(self, footer: Footer) -> None:
        with self._counting:
            if footer.unit in self.parts:
                return
            self.damaged.pop(footer.unit, None)
            self.rows_in_footers += self.manifest.size(footer.unit)
            # A new counter, since another thread may be going through the old one.
            self.failed_rows = self.failed_rows + Counter(footer.failed_rows)
            self.left_out_rows += footer.left_out_rows
            self.truncated_rows += footer.truncated_rows
            self.truncated_tokens += footer.truncated_tokens
            for numerics in (footer.numerics, *footer.other_numerics):
                if numerics and numerics not in self.numerics:
                    self.numerics.append(numerics)
            # Last, so that whoever sees it also sees it counted.
            self.parts[footer.unit] = footer
            self._count_rows([footer.unit])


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
