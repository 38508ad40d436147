"""Parquet files, on a disk or remote. They are read by row group and by column."""

import bisect
import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.errors import JobError
from pipeline.sources.compression import DAMAGE, is_compressed, open_bytes
from pipeline.sources.footers import Footer, batch_rows, read_footer, row_groups, unpacked_excess
from pipeline.sources.partitions import Partition, partition_schema, with_partition
from pipeline.sources.remote_files import DataFile, RemoteFile
from pipeline.sources.rules import Rules
from pipeline.sources.source import Row, has_column
from pipeline.sources.tables import SAVED_INPUTS, TableSource
from pipeline.store.buckets.threads import AT_ONCE, in_threads


class ParquetSource(TableSource):
    def __init__(
        self, files: Sequence[DataFile], rules: Rules, partitions: Sequence[Partition] = ()
    ) -> None:
        super().__init__(rules)
        self.files = files
        self.partitions = partitions or [{} for _ in files]
        self._partition_schema = partition_schema(partitions)
        self._verified: set[DataFile] = set()
        self._open_file: DataFile | None = None
        self._skips_from = 0  # the first row that a new stream would reach sooner than the open one
        self._group_starts: list[int] = []  # of remote files, once they are scanned

    def scan(self, limit: int | None, wanted: Sequence[str]) -> Iterator[tuple[int, Row]]:
        """Files on a disk are read in full, which finds their faults before the job begins."""
        if not any(isinstance(file, RemoteFile) for file in self.files):
            return super().scan(limit, wanted)
        values = self._wanted_values(wanted) if wanted else itertools.repeat({})
        return zip(self._sizes_from_footers(limit), values, strict=False)

    def cheap_start(self, starts: range) -> int:
        place = bisect.bisect_left(self._group_starts, starts.start)
        later = self._group_starts[place : place + 1]
        return later[0] if later and later[0] in starts else starts.start

    def batches(self, start: int, names: Sequence[str] | None) -> Iterator[tuple[int, pa.Table]]:
        first = 0
        for file, partition in zip(self.files, self.partitions, strict=True):
            self._folders[first] = _folder_of(file)
            rows = self.row_counts.get(file)
            if rows is None or first + rows > start or first >= start:
                self._open_file = file
                with self._open(file, verify=file not in self._verified) as parquet:
                    self._verified.add(file)
                    self.row_counts[file] = parquet.metadata.num_rows
                    yield from self._file_batches(file, parquet, partition, first, start, names)
            first += self.row_counts[file]

    def _needs_new_stream(self, start: int, names: Sequence[str]) -> bool:
        return names != self._stream_names or start >= self._skips_from

    def _file_batches(
        self,
        file: DataFile,
        parquet: pq.ParquetFile,
        partition: Partition,
        first: int,
        start: int,
        names: Sequence[str] | None,
    ) -> Iterator[tuple[int, pa.Table]]:
        """`first` is the index of the file's first row. Row groups before `start` are not read."""
        ranges = self._rules.range_columns(parquet)
        columns = None if names is None else self._stored_names(parquet.schema_arrow, names)
        threaded = isinstance(file, Path)  # no signal could end a request on Arrow's threads
        file_end = first + parquet.metadata.num_rows
        index = first
        if index >= start:  # an empty file has columns too
            yield index, self._no_rows(parquet.schema_arrow, ranges, partition)
        for number, group in enumerate(row_groups(parquet)):
            end = index + group.num_rows
            if end > start:
                # To skip within a compressed file, it would be unpacked again.
                self._skips_from = 1 + (file_end if is_compressed(file) else end)
                size = batch_rows(group)
                for batch in parquet.iter_batches(size, [number], columns, threaded):
                    table = _with_ranges(pa.table(batch), ranges, index - first)
                    yield index, self._completed(table, partition)
                    index += len(batch)
                if index != end:
                    raise OSError(f"row group {number} lacks rows that its footer counts")
            index = end

    def _sizes_from_footers(self, limit: int | None) -> Iterator[int]:
        """Of each row. It settles the columns as it goes."""
        first = 0
        excess = None
        self._group_starts = []
        for file, partition, footer in zip(
            self.files, self.partitions, self._footers(), strict=True
        ):
            self._open_file = file
            self._add_schema(self._no_rows(footer.schema, footer.ranges, partition).schema, first)
            self.row_counts[file] = sum(group.rows for group in footer.groups)
            if excess is None and self.row_counts[file]:
                with self._open(file, verify=False) as parquet:
                    excess = unpacked_excess(parquet)
            for group in footer.groups:
                self._group_starts.append(first)
                count = group.rows if limit is None else min(group.rows, limit - first)
                yield from itertools.repeat(group.row_bytes + (excess or 0), count)
                first += count
            if first == limit:
                return

    def _footers(self) -> Iterator[Footer]:
        """More and more at a time, so that a small `limit` fetches few that it does not need."""
        done = 0
        while done < len(self.files):
            files = self.files[done : done + min(max(1, done), AT_ONCE)]
            yield from in_threads(self._footer, files)
            done += len(files)

    def _footer(self, file: DataFile) -> Footer:
        with self._open(file, verify=False) as parquet:
            return read_footer(parquet, self._rules.range_columns(parquet))

    def _wanted_values(self, wanted: Sequence[str]) -> Iterator[Row]:
        for _, table in self.batches(0, wanted):
            yield from self._scanned_values(table, wanted)

    @contextlib.contextmanager
    def _open(self, file: DataFile, verify: bool) -> Iterator[pq.ParquetFile]:
        """`a.parquet.gz` can be a gzipped file, or one whose pages are: pandas names it so."""
        try:
            with contextlib.ExitStack() as stack:
                raw: IO[bytes] = stack.enter_context(file.open("rb"))
                if is_compressed(file) and raw.read(4) != b"PAR1":
                    raw = stack.enter_context(tempfile.TemporaryFile())  # it is read from its end
                    shutil.copyfileobj(stack.enter_context(open_bytes(file)), raw)
                yield stack.enter_context(self._rules.open_parquet(raw, verify))
        except (*DAMAGE, pa.ArrowException, ValueError) as error:
            raise self._unreadable(file, error) from None

    def _no_rows(
        self, schema: pa.Schema, ranges: dict[str, range], partition: Partition
    ) -> pa.Table:
        table = _with_ranges(pa.Table.from_batches([], schema), ranges, 0)
        return self._completed(table, partition)

    def _completed(self, table: pa.Table, partition: Partition) -> pa.Table:
        table = table.rename_columns([*map(self._seen_name, table.column_names)])
        return with_partition(table, partition, self._partition_schema)

    def _stored_names(self, schema: pa.Schema, names: Sequence[str]) -> list[str]:
        """In any letter case."""
        asked = {name.strip().casefold() for name in names}
        return [name for name in schema.names if has_column([self._seen_name(name)], asked)]

    def _seen_name(self, stored: str) -> str:
        return stored

    def _unreadable(self, file: DataFile, error: Exception) -> JobError:
        return JobError(f"Cannot read {file} as Parquet: {error}")

    def _place(self, row: int) -> str:
        return str(self._open_file)


def _folder_of(file: DataFile) -> Path:
    if isinstance(file, RemoteFile) or file.parent.name == SAVED_INPUTS:
        return Path.cwd()
    return file.parent


def _with_ranges(table: pa.Table, ranges: dict[str, range], offset: int) -> pa.Table:
    for name, numbers in ranges.items():
        if name not in table.column_names:
            cells = pa.array(numbers[offset : offset + len(table)], pa.int64())
            table = table.append_column(name, cells)
    return table
