"""CSV and TSV. Cells stay text, exactly as typed."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from pipeline.errors import JobError, RowError
from pipeline.sources.csv_header import filled, find_header
from pipeline.sources.source import MAX_ROW, Row, too_large
from pipeline.sources.text import Reading, Record, decoded_lines, open_text

HEAD_LINES, HEAD_CHARACTERS = 100, 1 << 20


def read_csv(path: Path, reading: Reading) -> Iterator[Record]:
    csv.field_size_limit(2 * MAX_ROW)
    given = reading.csv
    skipped = max(0, (given.header_line or 0) - 1)
    with open_text(path, reading.encoding, "") as file:
        lines = itertools.islice(decoded_lines(file, path), skipped, None)
        head = _head(lines)
        delimiter, start = find_header(head, path, reading)
        rest, names = itertools.chain(head[start - 1 :], lines), None
        for line, size, cells in _records(rest, skipped + start, path, delimiter, given.quoting):
            if names is None:
                headed = given.header_line != 0
                names = _column_names(cells if headed else [""] * len(cells), path, line, reading)
                width = max(i + 1 for i, cell in enumerate(cells) if cell.strip() or not headed)
                if headed:
                    continue
            yield size, partial(_parse_cells, names, width, cells, path, line)
    if names is None and skipped:
        raise JobError(f"{path} has no header at csv.header_line={given.header_line}.")


def _head(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) >= HEAD_LINES and line.strip(",;\t\r\n ") or size > HEAD_CHARACTERS:
            break
    return head


def _records(
    lines: Iterable[str], first: int, path: Path, delimiter: str, quoting: int
) -> Iterator[tuple[int, int, list[str]]]:
    """Those that are not blank, each with its first line and its size."""
    line, size = first, 0

    def measured(text: str) -> str:
        nonlocal size
        if (size := size + len(text)) > MAX_ROW:
            raise too_large(f"{path}, line {line}, if its quotes are closed,")
        return text

    # Strict, or one stray quote would swallow the rows after it.
    options: dict = {"delimiter": delimiter, "quoting": quoting, "strict": True}
    reader = csv.reader(map(measured, lines), **options)
    try:
        for cells in reader:
            if filled(cells):
                yield line, size, cells
            line, size = first + reader.line_num, 0
    except csv.Error as error:
        raise JobError(
            f'{path}, line {line} is badly quoted ({error}). A cell that starts with " must end '
            "with one, and double those inside it. If quotes are only text, set csv.quotes=false."
        ) from None


def _column_names(header: list[str], path: Path, line: int, reading: Reading) -> list[str]:
    names = [cell.strip() or f"column_{index + 1}" for index, cell in enumerate(header)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise JobError(
            f"{path}, line {line} has two columns named {repeated[0]!r}. Rename one, or set "
            "csv.header_line if this is not the header."
        )
    # Across files, Prompt and prompt are one column.
    folded = Counter(name.casefold() for name in names)
    return [
        reading.spellings.setdefault(name.casefold(), name)
        if folded[name.casefold()] == 1
        else name
        for name in names
    ]


def _parse_cells(names: list[str], width: int, cells: list[str], path: Path, line: int) -> Row:
    """Columns beyond `width` have no name. Unless one has text, it is a spreadsheet's padding."""
    if filled(cells[len(names) :]):
        problem = f"has {len(cells)} cells under a header of {len(names)}; quote any delimiters"
        return RowError("bad_row", f"{path.name}, line {line} {problem}")
    # Some programs leave out the empty cells that end a row.
    row = dict(itertools.zip_longest(names[:width], cells[:width], fillvalue=""))
    return row | {
        name: cell for name, cell in zip(names[width:], cells[width:], strict=False) if cell
    }
