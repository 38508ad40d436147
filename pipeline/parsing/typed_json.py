"""`parse=[json]`: a column whose type follows from a JSON schema."""

import functools
import json
import logging
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.base import json_text

log = logging.getLogger(__name__)

MAX_DEPTH = 16
KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class Shape(NamedTuple):
    type: pa.DataType
    convert: Callable[[Any], Any]  # gives None for a value that the type cannot hold


def _only(kind: type) -> Callable[[Any], Any]:
    return lambda value: value if type(value) is kind else None


def _integer(value: Any) -> int | None:
    fits = type(value) in (int, float) and abs(value) < 2**63 and value == int(value)
    return int(value) if fits else None


def _number(value: Any) -> float | None:
    fits = type(value) in (int, float) and abs(value) <= sys.float_info.max
    return float(value) if fits else None


def _text(value: Any) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False)


SCALARS = {
    "string": Shape(pa.string(), _only(str)),
    "boolean": Shape(pa.bool_(), _only(bool)),
    "integer": Shape(pa.int64(), _integer),
    "number": Shape(pa.float64(), _number),
}
AS_TEXT = Shape(pa.string(), _text)  # for what has no one type


class TypedJson:
    def __init__(self, schema: str) -> None:
        self._root = json.loads(schema)
        self.type, self._convert = self._shape(self._root, ())
        self._warn_once = functools.cache(log.warning)

    def parse(self, text: str) -> Any:
        try:
            value = json_text.loads(text)
        except ValueError:
            return None
        typed = self._convert(value)
        if typed is None and value is not None:
            self._warn_once(
                "Warning: an answer does not fit the type of the column json, which is null for "
                'it. The text is in completion. A schema without "type" allows a value of any type.'
            )
        return typed

    def _shape(self, schema: Any, outer: tuple[Any, ...]) -> Shape:
        """`outer` has the schemas that this one lies in."""
        if not isinstance(schema, dict) or schema in outer or len(outer) > MAX_DEPTH:
            return AS_TEXT
        outer = (*outer, schema)
        if "$ref" in schema:
            return self._shape(self._follow(schema["$ref"]), outer)
        kinds = _kinds(schema)
        options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if options and not kinds:
            shapes = [
                self._shape(option, outer) for option in options if option != {"type": "null"}
            ]
            alike = shapes and all(shape == shapes[0] for shape in shapes)
            return shapes[0] if alike else AS_TEXT
        if kinds == {"object"} and schema.get("properties"):
            fields = schema["properties"].items()
            return _struct({name: self._shape(field, outer) for name, field in fields})
        if kinds == {"array"} and "prefixItems" not in schema:
            return _list(self._shape(schema.get("items"), outer))
        if kinds == {"integer", "number"}:
            return SCALARS["number"]
        return SCALARS.get(kinds.pop(), AS_TEXT) if len(kinds) == 1 else AS_TEXT

    def _follow(self, reference: str) -> Any:
        schema = self._root
        for name in reference.split("/")[1:]:
            schema = schema.get(name) if isinstance(schema, dict) else None
        return schema


def _kinds(schema: dict[str, Any]) -> set[str]:
    """Those of JSON that it allows, but for null, which every column does."""
    if "type" in schema:
        kinds = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    elif "properties" in schema:
        kinds = ["object"]
    else:
        values = [schema["const"]] if "const" in schema else schema.get("enum", [])
        kinds = [KINDS.get(type(value), "nested") for value in values]
    return set(kinds) - {"null"}


def _struct(fields: dict[str, Shape]) -> Shape:
    def convert(value: Any) -> dict[str, Any] | None:
        if not isinstance(value, dict):
            return None
        return {name: shape.convert(value.get(name)) for name, shape in fields.items()}

    return Shape(pa.struct({name: shape.type for name, shape in fields.items()}), convert)


def _list(item: Shape) -> Shape:
    def convert(value: Any) -> list[Any] | None:
        return [*map(item.convert, value)] if isinstance(value, list) else None

    return Shape(pa.list_(item.type), convert)
