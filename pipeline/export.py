"""Writes a run's rows to one .parquet or .jsonl file, in input order."""

import argparse
import json
import logging
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_json

from pipeline.commands import exit_status
from pipeline.errors import JobError
from pipeline.store.contents import Contents

log = logging.getLogger("pipeline.export")

JSON_BATCH_ROWS = 256


def export(run: Contents, target: Path) -> None:
    write = WRITERS.get(target.suffix.lower())
    if write is None:
        raise JobError(f"{target} must end in {' or '.join(WRITERS)}.")
    if target.resolve() in {Path(name).resolve() for name in run.manifest.files}:
        raise JobError(f"{target} is this run's input. Choose another file.")
    if write is _write_parquet and target.resolve().is_relative_to(run.disk.root.resolve()):
        raise JobError(f"Readers would take {target} for a part. Put it outside the run's folder.")
    if warning := run.shortfall():
        log.warning("Warning: %s", warning)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            write(run, file)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    log.info("Wrote the results of %s rows to %s.", f"{run.rows_done:,}", target)


def _row_groups(run: Contents) -> Iterator[pa.Table]:
    for path in run.paths:
        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as part:
                yield from map(part.read_row_group, range(part.num_row_groups))
        except (OSError, pa.ArrowException) as error:
            raise JobError(
                f"{path} is damaged ({error}). Repeat the run with checkpoint.verify=true."
            ) from None


def _write_parquet(run: Contents, file: BinaryIO) -> None:
    schema = run.manifest.output_schema
    with pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer:
        for table in _row_groups(run):
            writer.write_table(table.cast(schema))


def _write_jsonl(run: Contents, file: BinaryIO) -> None:
    manifest = run.manifest
    as_json = [new for new, name in manifest.carried.items() if name in manifest.json_columns]
    for table in _row_groups(run):
        for batch in table.to_batches(JSON_BATCH_ROWS):
            for row in batch.to_pylist():
                row |= {name: json.loads(row[name] or "null") for name in as_json}
                file.write(to_json(row, bytes_mode="base64", inf_nan_mode="null") + b"\n")


WRITERS = {".parquet": _write_parquet, ".jsonl": _write_jsonl}


def main(argv: list[str] | None = None, prog: str = "python -m pipeline.export") -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("target", metavar="FILE", type=Path)
    args = parser.parse_args(argv)
    return exit_status(lambda: export(Contents.at(args.folder), args.target.expanduser()))


if __name__ == "__main__":
    sys.exit(main())
