"""One unit's Parquet file, and what its footer says."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.store.manifest import Manifest

KEY = b"arriero"
ROW_GROUP_BYTES = 1 << 26


@dataclass(frozen=True)
class Footer:
    run_id: str
    unit: int
    records: int
    failed_rows: dict[str, int]  # input rows, by error code
    numerics: dict[str, Any]
    other_numerics: list[dict[str, Any]]  # of tokens that came from spills or earlier runs
    worker: dict[str, Any]


def part_name(unit: int) -> str:
    return f"part-{unit:06}.parquet"


def encode_part(
    table: pa.Table,
    run_id: str,
    unit: int,
    numerics: dict[str, Any],
    other_numerics: list[dict[str, Any]],
    worker: dict[str, Any],
) -> bytes:
    errors = table.select(["row_index", "error_code"]).drop_null().to_pydict()
    failed = Counter(dict(zip(errors["row_index"], errors["error_code"], strict=True)).values())
    footer = Footer(run_id, unit, len(table), failed, numerics, other_numerics, worker)
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, compression="zstd", write_page_checksum=True) as file:
        file.write_table(table, max(1, ROW_GROUP_BYTES * len(table) // max(1, table.nbytes)))
        # Beside the Arrow schema and not in it, so that all parts' schemas stay equal.
        file.add_key_value_metadata({KEY: json.dumps(vars(footer))})
    return sink.getvalue().to_pybytes()


class DamagedPart(Exception):
    pass


def read_footer(file: BinaryIO, manifest: Manifest, unit: int, verify: bool = False) -> Footer:
    try:
        part = pq.ParquetFile(file, page_checksum_verification=verify)
        footer = Footer(**json.loads(part.metadata.metadata[KEY]))
        names = part.schema_arrow.names
        if verify:
            part.scan_contents()
    except (OSError, pa.ArrowException, ValueError, KeyError, TypeError) as error:
        raise DamagedPart(f"it cannot be read: {error}") from None
    if (footer.run_id, footer.unit) != (manifest.run_id, unit):
        raise DamagedPart("it belongs to another run or unit")
    if names != manifest.output_schema.names or footer.records != part.metadata.num_rows:
        raise DamagedPart("its columns or rows were changed")
    return footer
