"""Writes the rows and columns that were asked for, in the format that the file's name says."""

import gzip
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.errors import JobError
from pipeline.results.chat_export import ChatLines
from pipeline.results.csv_export import write_csv
from pipeline.results.field_columns import ViewWithFields
from pipeline.results.json_lines import JsonValues, json_line
from pipeline.results.openai_export import output_lines
from pipeline.results.selection import Record, Selection
from pipeline.sources.source import UnknownColumn
from pipeline.store.contents import Contents


class Export:
    """Each `write_…` returns the number of rows or lines that it wrote."""

    def __init__(
        self,
        run: Contents,
        columns: Sequence[str] | None,
        where: str | None,
        best: str | None,
        per: str | None,
        chat: str | None,
    ) -> None:
        self._manifest = run.manifest
        self._view = ViewWithFields(run)
        try:
            self._asked = _distinct(map(self._view.include, columns or ()))
            self._chat = None if chat is None else ChatLines(self._view, chat, run.manifest.carried)
            self._selection = Selection(self._view, where, best, per)
        except UnknownColumn as error:
            if error.name not in self._view.names:
                raise
            raise JobError(
                f"The run has output_column={run.manifest.config['output_column']}, so an export "
                f"knows the column {error.name!r} as {self._view.names[error.name]!r}."
            ) from None
        self._columns = self._asked or self._view.schema.names

    def write_parquet(self, file: IO[bytes]) -> int:
        schema = pa.schema(map(self._view.schema.field, self._columns))
        count = 0
        with pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer:
            for table in filter(len, self._selection.tables(self._columns)):
                writer.write_table(table.cast(schema))
                count += len(table)
        return count

    def write_csv(self, file: IO[bytes]) -> int:
        return write_csv(file, self._columns, self._spelled(self._columns, self._manifest.carried))

    def write_jsonl(self, file: IO[bytes]) -> int:
        count = 0
        for line in self._lines():
            file.write(json_line(line))
            count += 1
        return count

    def write_jsonl_gz(self, file: IO[bytes]) -> int:
        # With no name and no time, the same rows give the same bytes.
        with gzip.GzipFile("", "wb", 6, file, mtime=0) as compressed:
            return self.write_jsonl(compressed)  # type: ignore[arg-type]

    def _lines(self) -> Iterator[Record]:
        inputs = self._manifest.carried
        if self._chat:
            rows = self._spelled(_distinct([*self._asked, *self._chat.columns]), inputs)
            return self._chat.of(rows, self._asked)
        if self._manifest.batch and not self._asked:
            names = self._view.names.items()
            rows = self._spelled(self._columns, ["custom_id"])
            stored = ({name: row[seen] for name, seen in names} for row in rows)
            config = self._manifest.config
            return output_lines(stored, config["model"], config.get("parse", ()))
        return self._spelled(self._columns, inputs)

    def _spelled(self, columns: Sequence[str], inputs: Iterable[str]) -> Iterator[Record]:
        """The rows, with the values of `inputs` as JSON can hold them."""
        inputs = [*inputs, *self._view.fields]
        values = JsonValues(self._view.schema.field(name) for name in inputs if name in columns)
        try:
            yield from map(values.of, self._selection.records(columns))
        except OverflowError as error:  # a date outside the years 1 to 9999
            raise JobError(
                f"JSON cannot hold a value ({error}). Export to a .parquet file."
            ) from None


WRITERS: dict[str, Callable[[Export, Any], int]] = {
    ".parquet": Export.write_parquet,
    ".jsonl": Export.write_jsonl,
    ".jsonl.gz": Export.write_jsonl_gz,
    ".csv": Export.write_csv,
}


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
