"""CSV and TSV. Cells stay text, exactly as typed."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pipeline.errors import JobError, RowError
from pipeline.sources.source import Row
from pipeline.sources.text import MAX_RECORD, Record, open_text, suffix_of

DELIMITERS = ",;\t"


def read_csv(path: Path, encoding: str) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD)
    with open_text(path, encoding, "") as file:
        head = list(itertools.islice(file, 100))
        delimiter, above_header = _find_header(head, path)
        # Strict, or one stray quote would swallow the rows after it.
        reader = csv.reader(itertools.chain(head, file), delimiter=delimiter, strict=True)
        line = 1
        try:
            names = None
            for cells in itertools.islice(reader, above_header, None):
                if not _filled(cells):
                    pass
                elif names is None:
                    names = _column_names(cells, path)
                else:
                    yield sum(map(len, cells)), partial(_parse_cells, names, cells, path, line)
                line = reader.line_num + 1
        except csv.Error as error:
            raise JobError(
                f"{path}: the record that starts on line {line} is badly quoted ({error}). A cell "
                'that starts with " must end with one, and double those inside it.'
            ) from None


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(head: list[str], path: Path) -> tuple[str, int]:
    """The delimiter, and how many records (a title, say) lie above the header."""
    delimiters = "\t" if suffix_of(path) == ".tsv" else DELIMITERS
    readings = {
        delimiter: [r for r in enumerate(csv.reader(head, delimiter=delimiter)) if _filled(r[1])]
        for delimiter in delimiters
    }
    if not all(readings.values()):
        return min(delimiters, key=lambda delimiter: len(readings[delimiter])), 0

    def agreement(delimiter: str) -> int:
        """How many records are as wide as the first, if that one splits at all."""
        records = [cells for _, cells in readings[delimiter]]
        return sum(len(cells) == len(records[0]) for cells in records) * (_filled(records[0]) > 1)

    best = max(delimiters, key=agreement)
    first = readings[best][0][1]
    if agreement(best) > len(readings[best]) / 2 or any(map(_names_a_prompt, first)):
        return best, 0
    # The first line is unlike the rest: a title, or the name of the only column.
    for delimiter, records in readings.items():
        wide = [(index, cells) for index, cells in records[1:] if _filled(cells) > 1]
        if wide and any(map(_names_a_prompt, wide[0][1])):
            return delimiter, wide[0][0]
        regular = len(wide) > max(1, len(records) / 2) and len({len(c) for _, c in wide}) == 1
        if regular and any(_filled(cells) > _filled(records[0][1]) for _, cells in wide):
            raise JobError(
                f"{path}: the first line, {first[0][:60]!r}, has fewer cells than the rows. If it "
                "is a title, delete it. If it is the header, quote the cells that hold delimiters."
            )
    return best, 0


def _names_a_prompt(cell: str) -> bool:
    return cell.strip().casefold() in ("prompt", "messages")


def _column_names(header: list[str], path: Path) -> list[str]:
    names = [cell.strip() or f"column_{index + 1}" for index, cell in enumerate(header)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise JobError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    return names


def _parse_cells(names: list[str], cells: list[str], path: Path, line: int) -> Row:
    if _filled(cells[len(names) :]):
        problem = f"has {len(cells)} cells under a header of {len(names)}; quote any delimiters"
        return RowError("bad_row", f"{path.name}, line {line} {problem}")
    return dict(itertools.zip_longest(names, cells[: len(names)]))
