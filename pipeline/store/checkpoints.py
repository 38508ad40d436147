"""What has been sampled for shards that have no part yet. Losing it costs only compute."""

import itertools
import json
import secrets
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import xxhash

from pipeline.store.storage import Storage

SCHEMA = pa.schema(
    {
        "row_index": pa.int64(),
        "sample_index": pa.int32(),
        "request_hash": pa.string(),
        "token_ids": pa.list_(pa.int32()),
        "token_logprobs": pa.list_(pa.float64()),
        "top_logprobs": pa.list_(pa.list_(pa.struct({"id": pa.int32(), "logprob": pa.float64()}))),
    }
)
REPLY = pa.field("reply", pa.large_string())  # a further column, where there is an environment
CHECKSUM_BYTES = 16


@dataclass(slots=True)
class Trace:
    """A sample from its start, as far as it has come."""

    request_hash: str
    token_ids: list[int] = field(default_factory=list)
    token_logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    reply: str | None = None  # of `prompt.environment` to the finished answer, as JSON text

    @property
    def progress(self) -> int:
        """A reply counts as one more token."""
        return len(self.token_ids) + (0 if self.reply is None else 1)


@dataclass
class ShardCheckpoint:
    traces: dict[tuple[int, int], Trace] = field(default_factory=dict)  # by row and sample
    numerics: list[dict[str, Any]] = field(default_factory=list)  # all that had a hand in them

    @classmethod
    def merge(cls, files: Iterable[bytes]) -> "ShardCheckpoint":
        """Of each sample's traces in the sound files, the longest."""
        checkpoint = cls()
        for table in _sound_tables(files):
            checkpoint.credit(json.loads(table.schema.metadata[b"numerics"]))
            for key, trace in _traces_in(table):
                known = checkpoint.traces.get(key)
                if known is None or trace.progress > known.progress:
                    checkpoint.traces[key] = trace
        return checkpoint

    @property
    def tokens(self) -> int:
        return sum(len(trace.token_ids) for trace in self.traces.values())

    @property
    def progress(self) -> int:
        return sum(trace.progress for trace in self.traces.values())

    def credit(self, numerics: Iterable[dict[str, Any]]) -> None:
        for entry in numerics:
            if entry not in self.numerics:
                self.numerics.append(entry)

    def encode(self) -> bytes:
        begun = {key: trace for key, trace in self.traces.items() if trace.token_ids}
        columns = {
            "row_index": [row for row, _ in begun],
            "sample_index": [sample for _, sample in begun],
        }
        has_replies = any(trace.reply is not None for trace in begun.values())
        schema = SCHEMA.append(REPLY) if has_replies else SCHEMA
        for name in schema.names[len(columns) :]:
            columns[name] = [getattr(trace, name) for trace in begun.values()]
        schema = schema.with_metadata({"numerics": json.dumps(self.numerics)})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, schema) as stream:
            stream.write_table(pa.table(columns, schema=schema))
        body = sink.getvalue().to_pybytes()
        return xxhash.xxh3_128_digest(body) + body


def count_tokens(files: Iterable[bytes]) -> int:
    """As many as `ShardCheckpoint.merge` would give, but with no Python object for each."""
    longest: dict[tuple[int, int], int] = {}
    for table in _sound_tables(files):
        for batch in table.to_batches():
            samples = zip(
                batch["row_index"].to_pylist(), batch["sample_index"].to_pylist(), strict=True
            )
            extents = itertools.pairwise(batch["token_ids"].offsets.to_pylist())
            for sample, (start, stop) in zip(samples, extents, strict=True):
                longest[sample] = max(longest.get(sample, 0), stop - start)
    return sum(longest.values())


def _traces_in(table: pa.Table) -> Iterator[tuple[tuple[int, int], Trace]]:
    columns = table.to_pydict()
    columns.setdefault(REPLY.name, [None] * len(table))
    for row, sample, request_hash, ids, logprobs, tops, reply in zip(
        *columns.values(), strict=True
    ):
        pairs = [[(entry["id"], entry["logprob"]) for entry in top] for top in tops]
        yield (row, sample), Trace(request_hash, ids, logprobs, pairs, reply)


def _sound_tables(files: Iterable[bytes]) -> Iterator[pa.Table]:
    for data in files:
        checksum = data[:CHECKSUM_BYTES]
        body = data[CHECKSUM_BYTES:]
        if checksum == xxhash.xxh3_128_digest(body):
            yield pa.ipc.open_stream(body).read_all()


class CheckpointFiles:
    """Each checkpoint is a new file, `<shard>.<random>`, so no two writers ever meet.

    Different shards may be read and written at once.
    """

    def __init__(self, storage: Storage, home: str) -> None:
        self._folder = f"{home}/spills"  # the name that checkpoints have on disk
        self._storage = storage
        self._known: dict[int, list[str]] = {}  # the files that a shard's next one supersedes

    def shards(self) -> set[int]:
        return set(self._by_shard())

    def count_tokens(self, shards: Container[int]) -> int:
        groups = [names for shard, names in self._by_shard().items() if shard in shards]
        return sum(self._storage.map(lambda names: count_tokens(self._read(names)), groups))

    def read(self, shard: int) -> list[bytes]:
        names = self._storage.names(self._folder, prefix=f"{shard}.")
        self._known[shard] = names
        return self._read(names)

    def write(self, shard: int, data: bytes) -> None:
        name = f"{shard}.{secrets.token_hex(8)}"
        superseded = self._known.get(shard, [])  # now, since a `read` may yet find the new file
        self._storage.put(f"{self._folder}/{name}", data)
        self._known[shard] = [name]
        for older in superseded:
            self._remove(older)

    def discard(self, shard: int) -> None:
        """Those that this launch has read or written. The end of the run takes any others."""
        for name in self._known.pop(shard, []):
            self._remove(name)

    def discard_all(self) -> None:
        self._storage.map(self._remove, self._storage.names(self._folder))

    def _by_shard(self) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        for name in self._storage.names(self._folder):
            head = name.partition(".")[0]
            if head.isdecimal():
                names.setdefault(int(head), []).append(name)
        return names

    def _read(self, names: list[str]) -> list[bytes]:
        files = (self._storage.read(f"{self._folder}/{name}") for name in names)
        return [data for data in files if data]

    def _remove(self, name: str) -> None:
        self._storage.remove(f"{self._folder}/{name}")
