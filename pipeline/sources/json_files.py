"""JSON Lines, JSON arrays, and objects that each take several lines."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from pipeline import json_text
from pipeline.errors import JobError, RowError
from pipeline.sources.source import MAX_ROW, Row, too_large
from pipeline.sources.text import Reading, Record, bounded_lines, open_text

WINDOW = 1 << 16
ARRAY = re.compile(r'\s*\[\s*[{\]"]')
INDENTED = re.compile(r'\s*\{(\s*\n\s*"|.*\[\n\s)')
SPACE = re.compile(r"\s*")
AFTER_ITEM, AFTER_OBJECT = re.compile(r"\s*[,\]]"), re.compile("")


def read_json(path: Path, reading: Reading) -> Iterator[Record]:
    """By how it starts, whatever the file's name says."""
    with open_text(path, reading.encoding) as file:
        start = file.read(WINDOW)
    array, indented = bool(ARRAY.match(start)), bool(INDENTED.match(start))
    with open_text(path, reading.encoding) as file:
        texts = _items(file, path, array) if array or indented else bounded_lines(file, path)
        for number, text in enumerate(texts, 1):
            if not text.isspace():
                place = f"{path.name}, {'item' if array or indented else 'line'} {number}"
                yield len(text), partial(_parse_json, text, place, array)


def _items(file: TextIO, path: Path, array: bool) -> Iterator[str]:
    """The text of each, with only a window of the file in memory."""
    decoder, ending = json.JSONDecoder(), AFTER_ITEM if array else AFTER_OBJECT
    window = file.read(WINDOW)
    at, line, count = window.index("[") + 1 if array else 0, 1, 0
    while True:
        at = SPACE.match(window, at).end()  # type: ignore[union-attr]
        if array and window.startswith("]", at):
            break
        try:
            end = decoder.raw_decode(window, at)[1]
            if not (after := ending.match(window, end)):
                raise json.JSONDecodeError("a comma or ] should follow it", window, end)
        except (ValueError, RecursionError) as error:
            # The window may only have cut the item short. Doubling keeps the retries linear.
            left = len(window) - at
            more = "" if isinstance(error, RecursionError) else file.read(max(WINDOW, left))
            if not (more or left or array):
                return
            if not more or left > MAX_ROW:
                raise _broken(f"{path}, item {count + 1}", window, line, at, error, more) from None
            window, line, at = window[at:] + more, line + window.count("\n", 0, at), 0
        else:
            if end - at > MAX_ROW:
                raise too_large(f"{path}, item {count + 1}")
            yield window[at:end]
            at, count = after.end() - after[0].endswith("]"), count + 1
    if (window[at + 1 :] + file.read(WINDOW)).strip():
        raise JobError(f"{path} goes on after its array. JSON Lines has one {{object}} a line.")


def _broken(place: str, window: str, line: int, at: int, error: Exception, more: str) -> JobError:
    """`line` is that of the window's start."""
    where = getattr(error, "pos", at)
    place += f", line {line + window.count(chr(10), 0, where)}"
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
