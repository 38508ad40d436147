"""One shard's Parquet file, and what its footer says."""

import functools
import io
import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.store import checksums
from pipeline.store.buckets.failures import BucketError
from pipeline.store.manifest import Manifest

KEY = b"arriero"
ROW_GROUP_BYTES = 1 << 26
PART_PREFIX = "part-"
PART_NAME = re.compile(r"part-(\d{6}|[1-9]\d{6,})\.parquet")
SORTED_SHARDS = 10**6  # the names of so many sort as their numbers do


@dataclass(frozen=True)
class Footer:
    run_id: str
    unit: int  # the shard, under the name that it has on disk
    records: int
    failed_rows: dict[str, int]  # input rows, by error code
    numerics: dict[str, Any]
    other_numerics: list[dict[str, Any]]  # of tokens that came from checkpoints or earlier runs
    worker: dict[str, Any]
    # These are not stored, but counted as the part is opened.
    left_out_rows: int
    truncated_rows: int
    truncated_tokens: int


def part_name(shard: int) -> str:
    return f"{PART_PREFIX}{shard:06}.parquet"


@functools.lru_cache(maxsize=1 << 14)  # most of a listing was in the last one
def shard_of(name: str) -> int | None:
    match = PART_NAME.fullmatch(name)
    return int(match[1]) if match else None


def encode_part(
    table: pa.Table,
    run_id: str,
    shard: int,
    numerics: dict[str, Any],
    other_numerics: list[dict[str, Any]],
    worker: dict[str, Any],
) -> bytes:
    errors = table.select(["row_index", "error_code"]).drop_null().to_pydict()
    code_by_row = dict(zip(errors["row_index"], errors["error_code"], strict=True))
    footer = {
        "run_id": run_id,
        "unit": shard,
        "records": len(table),
        "failed_rows": Counter(code_by_row.values()),
        "numerics": numerics,
        "other_numerics": other_numerics,
        "worker": worker,
    }
    rows_per_group = max(1, ROW_GROUP_BYTES * len(table) // max(1, table.nbytes))
    sink = io.BytesIO()
    # With dictionaries, token ids take three times as long to write, and compress worse.
    options = {"compression": "zstd", "use_dictionary": False, "write_page_checksum": True}
    with pq.ParquetWriter(sink, table.schema, **options) as file:
        file.write_table(table, rows_per_group)
        # Beside the Arrow schema and not in it, so that all parts' schemas stay equal.
        file.add_key_value_metadata({KEY: json.dumps(footer), **checksums.BLANK})
    checksums.seal(sink)
    return sink.getvalue()


class DamagedPart(Exception):
    pass


def read_footer(file: BinaryIO, manifest: Manifest, shard: int, verify: bool = False) -> Footer:
    try:
        part = pq.ParquetFile(file, page_checksum_verification=True)
        if verify:
            checksums.verify(file)
            part.scan_contents()
        cuts = _truncations(part) if "prompt.truncate" in manifest.settings else []
        left_out = _left_out(part, manifest.size(shard)) if "where" in manifest.settings else 0
        stored = json.loads(part.metadata.metadata[KEY])
        footer = Footer(
            **stored, left_out_rows=left_out, truncated_rows=len(cuts), truncated_tokens=sum(cuts)
        )
        schema = part.schema_arrow
        groups = map(part.metadata.row_group, range(part.num_row_groups))
        row_counts = {part.metadata.num_rows, sum(group.num_rows for group in groups)}
    except BucketError:  # which says nothing of the part
        raise
    except (OSError, pa.ArrowException, ValueError, KeyError, TypeError) as error:
        raise DamagedPart(f"it cannot be read: {error}") from None
    if (footer.run_id, footer.unit) != (manifest.run_id, shard):
        raise DamagedPart("it belongs to another run or shard")
    if schema != manifest.part_schema or row_counts != {footer.records}:
        raise DamagedPart("its columns or rows were changed")
    return footer


def _left_out(part: pq.ParquetFile, input_rows: int) -> int:
    return input_rows - len(part.read(["row_index"])["row_index"].unique())


def _truncations(part: pq.ParquetFile) -> list[int]:
    """The tokens that each truncated input row lost, once however many samples it has."""
    columns = part.read(["row_index", "truncated_tokens"]).to_pydict()
    by_row = dict(zip(columns["row_index"], columns["truncated_tokens"], strict=True))
    return [tokens for tokens in by_row.values() if tokens]
