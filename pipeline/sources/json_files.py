"""JSON Lines and JSON arrays."""

import itertools
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from pipeline.errors import JobError, RowError
from pipeline.sources.source import Row
from pipeline.sources.text import MAX_RECORD, Record, open_text

MAX_NESTING = 100


def read_json(path: Path, encoding: str) -> Iterator[Record]:
    """An array of objects, or one on each line, whatever the file's name says."""
    # Bytes that do not decode are kept as surrogates, and so spoil only their own row.
    with open_text(path, encoding, None, "surrogateescape") as file:
        is_array = re.match(r"\s*\[\s*[{\]\"]", file.read(1 << 12))
    with open_text(path, encoding, None, "surrogateescape") as file:
        texts = _array_items(file, path) if is_array else file
        for number, text in enumerate(texts, 1):
            if not text.isspace():
                place = f"{path.name}, {'item' if is_array else 'line'} {number}"
                yield len(text), partial(_parse_json, text, place)


def _array_items(file: TextIO, path: Path) -> Iterator[str]:
    """The text of each item, with only a window of the array in memory."""
    decoder, space = json.JSONDecoder(), re.compile(r"\s*")
    ending = re.compile(r"\s*([,\]])\s*")
    window = file.read(1 << 16).lstrip()[1:].lstrip()
    at, count = 0, 0
    separator = ending.match(window)
    while not separator or separator[1] == ",":
        try:
            start = space.match(window, at).end()  # type: ignore[union-attr]
            end = decoder.raw_decode(window, start)[1]
            if not (separator := ending.match(window, end)):
                raise ValueError("a comma or ] should follow it")
        except (ValueError, RecursionError) as error:
            # The window may only have cut the item short. Doubling keeps the retries linear.
            more = file.read(max(1 << 16, len(window) - at))
            if not more or len(window) - at > MAX_RECORD:
                reason = getattr(error, "msg", error)
                raise JobError(f"{path}: item {count + 1} is not valid JSON: {reason}.") from None
            window, at, separator = window[at:] + more, 0, None
        else:
            yield window[start:end]
            at, count = separator.end(), count + 1
    if (window[separator.end() :] + file.read(1 << 16)).strip():
        raise JobError(f"{path} goes on after its array. JSON Lines has one {{object}} a line.")


def _parse_json(text: str, place: str) -> Row:
    try:
        value = json.loads(text)
        if not text.isascii() or "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeError:
        problem = "has bytes that do not decode (see the key encoding) or half a surrogate pair"
    except (ValueError, RecursionError) as error:
        problem = f"is not valid JSON: {getattr(error, 'msg', error)}"
    else:
        if not isinstance(value, dict):
            problem = "is not a JSON object"
        elif text.count("[") + text.count("{") > MAX_NESTING and _nesting(value) > MAX_NESTING:
            problem = f"is nested more than {MAX_NESTING} deep"
        else:
            return value
    return RowError("bad_row", f"{place} {problem}")


def _nesting(value: Any) -> int:
    depth, level = 0, [value]
    while level := [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]:
        depth, level = depth + 1, list(itertools.chain.from_iterable(level))
    return depth
