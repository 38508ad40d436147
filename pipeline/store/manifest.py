"""What a run is: settled by one scan, written once, and obeyed by every later launch."""

import base64
import errno
import functools
import json
import math
from collections.abc import Iterable
from typing import Annotated, Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import AfterValidator, BaseModel, PlainSerializer, PlainValidator, ValidationError

from pipeline.base.errors import JobError
from pipeline.base.redaction import redacted_keys
from pipeline.store.storage import Storage

MANIFEST = "_run/manifest.json"
TURNED_EAGER = "_run/eager"  # an empty file, which overrides `model_impl`
FORMAT = 2
SHARD_BYTES = 1 << 28


def _decode_schema(value: pa.Schema | str) -> pa.Schema:
    if isinstance(value, pa.Schema):
        return value
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(value)))


Schema = Annotated[
    Any,
    PlainValidator(_decode_schema),
    PlainSerializer(lambda schema: base64.b64encode(schema.serialize()).decode()),
]
Keys = Annotated[dict[str, Any], AfterValidator(redacted_keys)]


class Manifest(BaseModel, frozen=True):
    format_version: int = FORMAT
    run_id: str
    config: Keys  # every key, as the first launch had it
    settings: Keys  # those that change results and differ from their defaults
    fingerprints: dict[str, str | None]  # of model, tokenizer, data and template
    commits: dict[str, str]  # of those that are on the Hub
    files: dict[str, list[Any]]  # local path -> size, mtime, hash
    versions: dict[str, str]
    dtype: str
    model_impl: str = "native"
    chat: bool
    batch: bool = False  # the input is an OpenAI Batch file
    has_images: bool | None = None  # None in a run that began before this was recorded
    opens_thought: bool = False  # the chat template or a prefill begins the reasoning
    input_schema: Schema
    json_columns: list[str]
    output_schema: Schema
    carried: dict[str, str]
    cuts: list[int]  # shard i is the input rows from cuts[i] up to cuts[i + 1]

    @classmethod
    def parse(cls, data: bytes, place: str) -> "Manifest":
        try:
            version = json.loads(data)["format_version"]
            if version > FORMAT:
                raise JobError(f"{place} has format {version}; this is {FORMAT}. Upgrade arriero.")
            return cls.model_validate_json(data)
        except (ValueError, KeyError, TypeError, OSError) as error:
            reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise JobError(
                f"{place} is damaged ({reason}). Nothing was changed. Restore it from a copy, or "
                "choose another output."
            ) from None

    @functools.cached_property
    def part_schema(self) -> pa.Schema:
        """`output_schema` as it is read back, since Parquet changes some types."""
        sink = pa.BufferOutputStream()
        pq.ParquetWriter(sink, self.output_schema).close()
        return pq.read_schema(sink.getvalue())

    @property
    def rows(self) -> int:
        return self.cuts[-1]

    @property
    def shards(self) -> range:
        return range(len(self.cuts) - 1)

    def size(self, shard: int) -> int:
        return self.cuts[shard + 1] - self.cuts[shard]

    def span(self, shard: int) -> range:
        return range(self.cuts[shard], self.cuts[shard + 1])


def find_manifest(storage: Storage) -> Manifest | None:
    data = storage.read(MANIFEST)
    if data is None:
        parts = [name for name in storage.names() if name.endswith(".parquet")]
        if not parts:
            return None
        data = storage.read(MANIFEST)  # a peer may just have begun the run
        if data is None:
            raise JobError(
                f"{storage.root} has Parquet files, such as {min(parts)}, but no {MANIFEST}. "
                "Nothing was changed. Choose another output."
            )
    manifest = Manifest.parse(data, str(storage.root / MANIFEST))
    if manifest.model_impl == "transformers" and storage.exists(TURNED_EAGER):
        return manifest.model_copy(update={"model_impl": "eager"})
    return manifest


def publish_manifest(storage: Storage, manifest: Manifest) -> Manifest:
    """Returns the one that won, which is a peer's if two launches began together."""
    data = manifest.model_dump_json(indent=1).encode()
    try:
        if storage.publish(MANIFEST, data):
            return Manifest.parse(data, str(storage.root / MANIFEST))  # as later launches see it
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        raise JobError(
            f"{storage.root} does not support hard links, which make commits safe. Set output to a "
            "folder on a disk, then copy it."
        ) from None
    winner = find_manifest(storage)
    assert winner
    return winner


def cut_shards(sizes: Iterable[int], unit_rows: int | None) -> tuple[list[int], int]:
    """Cuts rows of these sizes into shards, whatever `dp` is. Returns their total size too."""
    cuts = {0}
    rows = 0
    filled = 0
    total = 0
    for size in sizes:
        if filled + size > SHARD_BYTES:
            cuts.add(rows)
            filled = 0
        rows += 1
        filled += size
        total += size
    # A small job spreads over 32 workers, and 10^8 rows make about 10^4 files.
    step = unit_rows or max(1, min(math.isqrt(rows), rows // 32))
    cuts.update(range(0, rows, step))
    return [*sorted(cuts), rows], total
