"""Rows of a table as JSON Lines. Where JSON cannot hold a value, a warning says so."""

import base64
import functools
import logging
import math
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from pydantic_core import to_json

log = logging.getLogger(__name__)


class JsonValues:
    """Spells the values of these columns that JSON has no type for."""

    def __init__(self, fields: Iterable[pa.Field]) -> None:
        self._columns = []
        self._warn_once = functools.cache(_warn)
        for field in fields:
            self._columns.append(field.name)
            if "time64[ns]" in str(field.type):
                _warn(field.name, "times of day are cut to microseconds")

    def of(self, row: dict[str, Any]) -> dict[str, Any]:
        return row | {column: self._spell(row[column], column) for column in self._columns}

    def _spell(self, value: Any, column: str) -> Any:
        match value:
            case None | str() | int():
                return value
            case bytes():  # pydantic would write the URL-safe alphabet
                return base64.b64encode(value).decode()
            case list() | tuple():
                return [self._spell(item, column) for item in value]
            case dict():
                return {key: self._spell(item, column) for key, item in value.items()}
            case float() if not math.isfinite(value):
                self._warn_once(column, "NaN and infinities are written as null")
                return None
        # Of pandas' Timestamp and Timedelta, pydantic would keep only the microseconds.
        if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
            return value.isoformat()
        return value


def json_line(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null") + b"\n"


def _warn(column: str, loss: str) -> None:
    log.warning("Warning: in the column %r, %s. A .parquet export keeps them.", column, loss)
