"""What a Parquet file's footer says of its rows, which is enough to plan a job."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.sources.source import MAX_ROW
from pipeline.sources.tables import BATCH_ROWS

SMALL_COLUMN_BYTES = 1 << 20  # in a row group; writers give up on a larger dictionary


class Group(NamedTuple):
    rows: int
    row_bytes: int  # on average


class Footer(NamedTuple):
    schema: pa.Schema
    ranges: dict[str, range]  # the columns that are only in its metadata
    groups: list[Group]


def read_footer(file: pq.ParquetFile, ranges: dict[str, range]) -> Footer:
    groups = [
        Group(group.num_rows, group.total_byte_size // group.num_rows)
        for group in row_groups(file)
        if group.num_rows
    ]
    return Footer(file.schema_arrow, ranges, groups)


def row_groups(file: pq.ParquetFile) -> list[pq.RowGroupMetaData]:
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    # No page's checksum covers these counts, and Arrow passes over rows that they leave out.
    if sum(group.num_rows for group in groups) != file.metadata.num_rows:
        raise OSError("its footer has two counts of rows")
    return groups


def batch_rows(group: pq.RowGroupMetaData) -> int:
    fitting = MAX_ROW * group.num_rows // max(1, group.total_byte_size)
    return max(1, min(BATCH_ROWS, fitting))


def unpacked_excess(file: pq.ParquetFile) -> int:
    """The bytes that a row takes beyond what the footer counts, by the file's first rows.

    A dictionary stores a long text once, however many rows have it. Such a column is small in the
    file, so reading a little of it costs little.
    """
    groups = row_groups(file)
    number = next(number for number, group in enumerate(groups) if group.num_rows)
    group = groups[number]
    chunks = [group.column(index) for index in range(group.num_columns)]
    small = [
        chunk
        for chunk in chunks
        if chunk.has_dictionary_page and chunk.total_compressed_size <= SMALL_COLUMN_BYTES
    ]
    paths = [chunk.path_in_schema for chunk in small]
    batch = next(file.iter_batches(batch_rows(group), [number], paths, use_threads=False))
    counted = sum(chunk.total_uncompressed_size for chunk in small) // group.num_rows
    return max(0, batch.nbytes // len(batch) - counted)
