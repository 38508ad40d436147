"""CSV and TSV. Cells stay text, exactly as typed."""

import itertools
from collections import Counter
from collections.abc import Iterator
from functools import partial

from pipeline.base.errors import JobError, RowError
from pipeline.sources.csv_checks import checked
from pipeline.sources.csv_header import filled
from pipeline.sources.csv_records import CsvRecord, split_csv
from pipeline.sources.remote_files import DataFile
from pipeline.sources.source import Row
from pipeline.sources.text import Reading, Record


def read_csv(path: DataFile, reading: Reading) -> Iterator[Record]:
    records = split_csv(path, reading, reading.csv.skip_spaces)
    return csv_rows(checked(records, path, reading), path, reading)


def csv_rows(records: Iterator[CsvRecord], path: DataFile, reading: Reading) -> Iterator[Record]:
    first = next(records, None)
    if first is None:
        return
    if reading.csv.header_line == 0:
        header = [""] * len(first.cells)
        width = len(header)
        records = itertools.chain([first], records)
    else:
        header = first.cells
        width = max(index + 1 for index, cell in enumerate(header) if cell.strip())
    names = _column_names(header, path, first.line, reading)
    for record in records:
        yield len(record.text), partial(_parse_cells, names, width, record.cells, path, record.line)


def _column_names(header: list[str], path: DataFile, line: int, reading: Reading) -> list[str]:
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


def _parse_cells(names: list[str], width: int, cells: list[str], path: DataFile, line: int) -> Row:
    """Columns beyond `width` have no name. Unless one has text, it is a spreadsheet's padding."""
    if filled(cells[len(names) :]):
        problem = f"has {len(cells)} cells under a header of {len(names)}; quote any delimiters"
        return RowError("bad_row", f"{path.name}, line {line} {problem}")
    # Some programs leave out the empty cells that end a row.
    row = dict(itertools.zip_longest(names[:width], cells[:width], fillvalue=""))
    return row | {
        name: cell for name, cell in zip(names[width:], cells[width:], strict=False) if cell
    }
