"""A finished run as the input of a later stage."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from pipeline.base.errors import JobError
from pipeline.base.locations import Location
from pipeline.sources.parquet import ParquetSource
from pipeline.sources.remote_files import DataFile
from pipeline.sources.rules import Rules
from pipeline.sources.source import Columns, Row, Rows
from pipeline.sources.tables import UpstreamError
from pipeline.store.contents import Contents
from pipeline.store.parts import part_name
from pipeline.store.view import View


def finished_run(place: Location) -> Contents:
    run = Contents.at(place)
    if not run.succeeded:
        damage = "".join(f" {part_name(shard)} is damaged." for shard in run.damaged)
        raise JobError(
            f"The run in {place} is incomplete.{damage[:500]} Finish it before using it as data."
        )
    return run


def part_names(run: Contents) -> list[str]:
    """In the order of the rows."""
    return [part_name(shard) for shard in run.manifest.shards]


def _or_upstream_error(cells: Any, code: str | None, message: str | None) -> Row:
    if not code:
        return cells
    error = UpstreamError("upstream_error", f"{code}: {message}")
    error.cells = cells
    return error


class RunSource(ParquetSource):
    """The results of a finished run. Rows that failed there fail here too."""

    def __init__(self, run: Contents, parts: Sequence[DataFile], rules: Rules) -> None:
        super().__init__(parts, rules)
        self._as_json = rules.json_columns(run.manifest)
        self._view = View(run)

    def scanned_columns(self) -> Columns:
        return Columns(super().scanned_columns().schema, self._as_json, self._view.details)

    def read(self, start: int, stop: int, columns: Columns, wanted: Sequence[str]) -> Rows:
        errors = [self._seen_name("error_code"), self._seen_name("error")]
        absent = [
            self._view.schema.field(name) for name in errors if name not in columns.schema.names
        ]
        with_errors = dataclasses.replace(columns, schema=pa.schema([*columns.schema, *absent]))
        rows = super().read(start, stop, with_errors, wanted)
        codes, messages = (rows.table[name].to_pylist() for name in errors)
        return Rows(list(map(_or_upstream_error, rows.values, codes, messages)), rows.table)

    def _seen_name(self, stored: str) -> str:
        return self._view.names[stored]

    def _values(self, pieces: list[pa.Table], joined: pa.Table, names: Sequence[str]) -> list[Row]:
        rows = self._rules.values(pieces, joined, names)
        for name in self._as_json.intersection(names):
            for row in rows:
                row[name] = json.loads(row[name] or "null")
        return list(rows)

    def _unreadable(self, file: DataFile, error: Exception) -> JobError:
        return JobError(
            f"{file} is damaged ({error}). Repeat the run that wrote it with "
            "checkpoint.verify=true, which computes that part again."
        )
