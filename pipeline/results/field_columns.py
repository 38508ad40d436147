"""Fields of objects as an export's columns: `--columns json.product`."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base import json_text
from pipeline.base.errors import JobError
from pipeline.prompts.template import untyped_columns
from pipeline.sources.source import match_column
from pipeline.store.contents import Contents
from pipeline.store.view import View


class Field(NamedTuple):
    column: str
    path: list[str]


class ViewWithFields(View):
    def __init__(self, run: Contents) -> None:
        super().__init__(run)
        self.fields: dict[str, Field] = {}

    def include(self, name: str) -> str:
        """The name of the column that `--columns` means. A field becomes one."""
        stored = list(self.names.values())
        known = untyped_columns(stored)
        if "." not in name or match_column(name, stored):
            return known.find(name, "--columns")
        if name in self.fields:
            return name
        column, *path = name.split(".")
        column = known.find(column, "--columns")
        no_rows = pa.chunked_array([], self.schema.field(column).type)
        self.schema = self.schema.append(pa.field(name, _values(no_rows, path, name).type))
        self.fields[name] = Field(column, path)
        return name

    def tables(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        fields = {name: self.fields[name] for name in columns if name in self.fields}
        stored = {name for name in columns if name not in fields}
        stored |= {field.column for field in fields.values()}
        for table in super().tables(sorted(stored)):
            for name, field in fields.items():
                table = table.append_column(name, _values(table[field.column], field.path, name))
            yield table.select(columns)


def _values(cells: pa.ChunkedArray, path: list[str], name: str) -> pa.ChunkedArray:
    """A struct's field keeps its type. JSON text has no one type, so its field is text."""
    if not path:
        return cells
    if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
        texts = [_field_of_json(cell, path) for cell in cells.to_pylist()]
        return pa.chunked_array([texts], cells.type)
    names = [field.name for field in cells.type] if pa.types.is_struct(cells.type) else []
    if path[0] not in names:
        others = f"The fields there are {names}." if names else f"The value there is {cells.type}."
        raise JobError(f"--columns has {name}, but there is no field {path[0]!r}. {others}")
    return _values(pc.struct_field(cells, names.index(path[0])), path[1:], name)


def _field_of_json(text: str | None, path: list[str]) -> str | None:
    try:
        value: Any = json_text.loads(text or "")
    except ValueError:
        return None
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)
