"""From Arrow's cells to the values that the same row has in JSON Lines."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from pipeline.base import json_text

log = logging.getLogger(__name__)

REQUEST_COLUMNS = ("tools", "body")
REQUEST_ITEMS = ({"role"}, {"from", "value"}, {"function"}, {"name", "parameters"})  # their fields
IMAGE_FIELDS = {"bytes", "path"}


class ArrowValues:
    """A struct has the keys of all rows, and a null for each key that its own row lacked.

    Chats, tools and Batch requests differ in their keys as a rule, so there a null is taken for
    that padding. In any other column it stays, as it does in pandas, with a warning.
    """

    def __init__(self) -> None:
        self._warn_of_nulls = functools.cache(_warn_of_nulls)

    def rows(self, table: pa.Table, names: Sequence[str]) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
        present = set(table.column_names)
        for name in names:
            cells = self._cells(name, table[name]) if name in present else [None] * len(table)
            for row, cell in zip(rows, cells, strict=True):
                row[name] = cell
        return rows

    def _cells(self, name: str, column: pa.ChunkedArray) -> list[Any]:
        cells = column.to_pylist()
        if not _holds_objects(column.type):
            return cells
        padded = name.strip().casefold() in REQUEST_COLUMNS or _lists_messages_or_tools(column.type)
        return [self._value(cell, column.type, name, padded) for cell in cells]

    def _value(self, value: Any, kind: pa.DataType, column: str, padded: bool) -> Any:
        if value is None:
            return None
        if isinstance(kind, pa.JsonType):  # how `datasets` keeps objects whose keys differ
            with contextlib.suppress(ValueError):
                return json_text.loads(value)
        if pa.types.is_map(kind):
            return {key: self._value(item, kind.item_type, column, padded) for key, item in value}
        if pa.types.is_struct(kind):
            return self._object(value, kind, column, padded)
        if isinstance(value, list) and hasattr(kind, "value_type"):
            return [self._value(item, kind.value_type, column, padded) for item in value]
        return value

    def _object(self, value: dict, kind: pa.StructType, column: str, padded: bool) -> dict:
        result = {}
        for field in kind:
            if _may_be_padding(value, field):
                if padded:
                    continue
                if value.keys() != IMAGE_FIELDS:
                    self._warn_of_nulls(column, "kept, and show where a whole object is printed")
            if padded and field.name == "arguments" and _has_padding(value[field.name], field.type):
                self._warn_of_nulls(column, "left out of the arguments of tool calls")
            result[field.name] = self._value(value[field.name], field.type, column, padded)
        return result


def _warn_of_nulls(column: str, fate: str) -> None:
    log.warning(
        "Warning: in the column %r, a null field cannot be told from an absent key, since Parquet "
        "and datasets store both alike. Such nulls are %s. JSON Lines and JSON text keep the two "
        "apart.",
        column,
        fate,
    )


def _may_be_padding(value: dict, field: pa.Field) -> bool:
    """Padding makes room for another row's value, so a field that is always null has none."""
    return value[field.name] is None and not pa.types.is_null(field.type)


def _has_padding(value: Any, kind: pa.DataType) -> bool:
    if value is None or not pa.types.is_struct(kind):
        return False
    return any(_may_be_padding(value, f) or _has_padding(value[f.name], f.type) for f in kind)


def _holds_objects(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.JsonType | pa.StructType | pa.MapType):
        return True
    return hasattr(kind, "value_type") and _holds_objects(kind.value_type)


def _lists_messages_or_tools(kind: pa.DataType) -> bool:
    item = getattr(kind, "value_type", pa.null())
    fields = {field.name.casefold() for field in item} if pa.types.is_struct(item) else set()
    return any(needed <= fields for needed in REQUEST_ITEMS)
