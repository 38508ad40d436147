"""What Arrow's tables cannot do for every type."""

from collections.abc import Iterable, Iterator

import pyarrow as pa


def take_rows(table: pa.Table, positions: Iterable[int]) -> pa.Table:
    """By slices, since `Table.take` does not know every type. A position may be repeated."""
    pieces = [table.slice(span.start, len(span)) for span in _spans(positions)]
    return pa.concat_tables(pieces).combine_chunks()


def _spans(positions: Iterable[int]) -> Iterator[range]:
    """Neighbours are joined. The first may be empty, so there is always one."""
    start = 0
    stop = 0
    for position in positions:
        if position != stop:
            yield range(start, stop)
            start = position
        stop = position + 1
    yield range(start, stop)
