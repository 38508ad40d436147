"""Picking a table's rows by slices."""

import pyarrow as pa
import pytest

from pipeline.base.tables import take_rows


@pytest.mark.parametrize("positions", [[], [0, 1, 2, 3], [1, 3], [0, 0, 1, 1, 3, 3], [2, 0]])
def test_rows_come_in_the_order_of_their_positions(positions):
    texts = ["a", "b", "c", "d"]
    table = pa.table({"text": pa.array(texts, pa.string_view())})
    taken = take_rows(table, positions)
    assert taken.schema == table.schema
    assert taken["text"].to_pylist() == [texts[at] for at in positions]
