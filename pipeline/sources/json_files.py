"""JSON Lines, JSON arrays, and objects that each take several lines."""

import itertools
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, TextIO

from pipeline.base import json_text
from pipeline.base.errors import JobError, RowError
from pipeline.sources.compression import suffix_of
from pipeline.sources.json_tables import find_table
from pipeline.sources.remote_files import DataFile
from pipeline.sources.source import MAX_ROW, Row, TooLarge, too_large
from pipeline.sources.text import BOM, Reading, Record, bounded_lines, open_text

WINDOW = 1 << 16
ARRAY = re.compile(r'\s*\[\s*[{\]"]')
INDENTED = re.compile(r'\s*\{(\s*\n\s*"|.*\[\n\s)')
SPACE = re.compile(r"\s*")
AFTER_ITEM = re.compile(r"\s*[,\]]")
AFTER_OBJECT = re.compile("")


def read_json(path: DataFile, reading: Reading) -> Iterator[Record]:
    records = json_records(path, reading, line_prefix=BOM)
    try:
        head = list(itertools.islice(records, 1))
    except TooLarge as error:
        raise JobError(f"{error} If it is a whole table, save that as JSON Lines.") from None
    head += itertools.islice(records, 1)
    if len(head) == 1 and reading.finds_tables and not ARRAY.match(_start(path, reading)):
        size, parse = head[0]
        rows = _table_rows(parse(), path, reading)
        if rows is not None:
            for row in rows:
                yield size // len(rows), row.copy
            return
    yield from head
    yield from records


def json_records(path: DataFile, reading: Reading, line_prefix: str) -> Iterator[Record]:
    """By how the file starts, whatever its name says. `line_prefix` is dropped where it occurs."""
    start = _start(path, reading)
    array = bool(ARRAY.match(start))
    in_items = array or bool(INDENTED.match(start))
    with open_text(path, reading.encoding) as file:
        texts = _items(file, path, array) if in_items else bounded_lines(file, path)
        for number, text in enumerate(texts, 1):
            text = text.removeprefix(line_prefix)
            if text and not text.isspace():
                place = f"{path.name}, {'item' if in_items else 'line'} {number}"
                yield len(text), partial(_parse_json, text, place, array)


def _start(path: DataFile, reading: Reading) -> str:
    with open_text(path, reading.encoding) as file:
        return file.read(WINDOW)


def _table_rows(value: Row, path: DataFile, reading: Reading) -> list[dict[str, Any]] | None:
    """The rows in a file's only object, unless that is one row."""
    table = None if isinstance(value, RowError) else find_table(value, reading.names)
    if table is None:
        return None
    if table.certain:
        return table.rows
    doubt = f"{path} is one object, which could be a row or a table. It is read as"
    if suffix_of(path) == ".json":
        advice = f"a table of {len(table.rows):,} rows. If it is one row, put it in [ ]."
        reading.warn_once(path, "table", f"{doubt} {advice}")
        return table.rows
    reading.warn_once(path, "table", f"{doubt} a row. If it is a table, rename it to end in .json.")
    return None


def _items(file: TextIO, path: DataFile, array: bool) -> Iterator[str]:
    """The text of each, with only a window of the file in memory."""
    decoder = json.JSONDecoder(parse_int=str)  # it only finds ends, and `int` refuses long numbers
    ending = AFTER_ITEM if array else AFTER_OBJECT
    window = file.read(WINDOW)
    at = window.index("[") + 1 if array else 0
    line = 1  # on which the window starts
    count = 0
    while True:
        at = SPACE.match(window, at).end()  # type: ignore[union-attr]
        if array and window.startswith("]", at):
            break
        try:
            end = decoder.raw_decode(window, at)[1]
            after = ending.match(window, end)
            if not after:
                raise json.JSONDecodeError("a comma or ] should follow it", window, end)
        except (ValueError, RecursionError) as error:
            # The window may only have cut the item short. Doubling keeps the retries linear.
            left = len(window) - at
            more = "" if isinstance(error, RecursionError) else file.read(max(WINDOW, left))
            if not (more or left or array):
                return
            if not more or left > MAX_ROW:
                raise _broken(f"{path}, item {count + 1}", window, line, at, error, more) from None
            line += window.count("\n", 0, at)
            window = window[at:] + more
            at = 0
        else:
            if end - at > MAX_ROW:
                raise too_large(f"{path}, item {count + 1}")
            yield window[at:end]
            count += 1
            at = after.end()
            if after[0].endswith("]"):  # the next turn must meet it, to end the array
                at -= 1
    if (window[at + 1 :] + file.read(WINDOW)).strip():
        raise JobError(f"{path} goes on after its array. JSON Lines has one {{object}} a line.")


def _broken(place: str, window: str, line: int, at: int, error: Exception, more: str) -> JobError:
    """`line` is that of the window's start."""
    where = getattr(error, "pos", at)
    line += window.count("\n", 0, where)
    place += f", line {line}"
    reason = str(getattr(error, "msg", error))
    if isinstance(error, RecursionError):
        return JobError(f"{place} is nested more than {json_text.MAX_NESTING} deep.")
    if more and (reason.startswith("Unterminated") or where > len(window) - WINDOW):
        return too_large(place)
    return JobError(f"{place} is not valid JSON: {reason}.")


def _parse_json(text: str, place: str, in_array: bool) -> Row:
    try:
        value = json_text.loads(text)
    except ValueError as error:
        return RowError("bad_row", f"{place} {error}")
    if in_array and isinstance(value, str):
        return {"text": value}
    return value if isinstance(value, dict) else RowError("bad_row", f"{place} is no JSON object")
