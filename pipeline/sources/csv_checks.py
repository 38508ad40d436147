"""Finds a CSV that parses, but into other rows than its author meant."""

import itertools
import re
from collections.abc import Iterator

from pipeline.base.errors import JobError
from pipeline.sources.compression import suffix_of
from pipeline.sources.csv_header import NO_DELIMITER, filled
from pipeline.sources.csv_records import CsvRecord
from pipeline.sources.remote_files import DataFile
from pipeline.sources.source import has_column
from pipeline.sources.text import BOM, Reading

# A lone column under one of these has a header, whichever column the job asks for.
USUAL_HEADERS = re.compile(
    "(prompt|message|conversation|text|question|instruction|input|problem|sentence)s?|content|query"
)
WORD = re.compile(r"\s*[^\W\d]\w{0,39}\s*", re.ASCII)
SAMPLED_ROWS = 20


def checked(records: Iterator[CsvRecord], path: DataFile, reading: Reading) -> Iterator[CsvRecord]:
    """The same records, of which the first is the header if the file has one."""
    first = next(records, None)
    if first is None:
        return
    given = reading.csv
    records = itertools.chain([first], records)
    if given.header_line is None or given.header_line == 0:
        sample, records = itertools.tee(records)
        below = itertools.islice(sample, 1, 1 + SAMPLED_ROWS)
        check_first = _check_header if given.header_line is None else _check_delimiter
        check_first(first, below, path, reading)
        del sample, below  # or `tee` would keep every record for them
    names = frozenset(filter(None, map(_as_name, first.cells)))
    longest_header = 2 * len(first.text) + 100  # most rows are longer, and need no comparing
    for record in records:
        if given.quotes and given.skip_spaces is None:
            _check_spaces(record, path)
        if given.checks and record is not first:
            _check_fence(record, path)
            if given.quotes:
                _check_quotes(record, len(first.cells), path, reading)
            if given.header_line != 0 and len(record.text) <= longest_header:
                _check_repeat(record, names, path, reading)
        yield record


def _check_header(
    header: CsvRecord, below: Iterator[CsvRecord], path: DataFile, reading: Reading
) -> None:
    """A header that names nothing which the job knows may be the first row of a file with none."""
    if has_column(header.cells, reading.names.union(reading.spellings)):
        return
    # Under several columns, a job that finds none of its own says so. It cannot say it of a later
    # file, or of a lone column, which it takes for the prompts whatever the name.
    is_later_file = bool(reading.spellings)
    is_usual = USUAL_HEADERS.fullmatch(_as_name("".join(header.cells)))
    if not is_later_file and (filled(header.cells) > 1 or is_usual):
        return
    question = (
        f"{path}, line {header.line}: {header.text.strip()[:60]!r} may be the header, or the first "
        f"row. Set csv.header_line={header.line} if it is the header, or csv.header_line=0 if "
        "there is none."
    )
    if is_later_file or not _is_word(header) or any(map(_is_word, below)):
        raise JobError(question)
    reading.warn_once(path, "header", f"{question} It is taken for the header.")


def _is_word(record: CsvRecord) -> bool:
    return bool(WORD.fullmatch("".join(record.cells)))


def _check_delimiter(
    first: CsvRecord, below: Iterator[CsvRecord], path: DataFile, reading: Reading
) -> None:
    """With no header, a comma in the first prompt would cut all prompts at theirs."""
    if reading.csv.delimiter or len(first.cells) == 1:
        return
    other = next((record for record in below if len(record.cells) == 1), None)
    if other:
        raise JobError(
            f"{path}: line {first.line} has {first.delimiter!r} and line {other.line} has none. If "
            "it parts columns, set csv.delimiter to it. If each line is one prompt, rename the "
            "file to end in .txt."
        )


def _check_spaces(record: CsvRecord, path: DataFile) -> None:
    """After a space, a quote opens nothing: the cell keeps it, and ends at the next delimiter."""
    if record.skips_spaces or ' "' not in record.text:
        return
    for cell in record.cells[1:]:
        # Inside a cell that was properly quoted, the quote stands doubled in the text.
        if re.match(' +"', cell) and '"' + cell.replace('"', '""') + '"' not in record.text:
            raise JobError(
                f"{path}, line {record.line} has a space between a delimiter and a quote. Set "
                "csv.skip_spaces=true if the quote opens a cell, or false if it is text."
            )


def _check_fence(record: CsvRecord, path: DataFile) -> None:
    """The opening one passes for a title, but the closing one would be a row."""
    if record.text.strip() == "```":
        raise JobError(
            f"{path}, line {record.line} is a Markdown fence. Remove it. If it is a row, set "
            "csv.checks=false."
        )


def _check_quotes(record: CsvRecord, width: int, path: DataFile, reading: Reading) -> None:
    """Two stray quotes make one cell of all that lies between them."""
    # Only a writer that means its quotes doubles them.
    if '"' not in record.text or '""' in record.text:
        return
    lines = [line for line in record.text.replace("\r", "\n").split("\n") if line.strip()]
    if len(lines) == 1 and len(record.cells) >= width:
        return
    rows = [line.split(record.delimiter) for line in lines]
    if any(len(cells) != width or not cells[0].strip() for cells in rows):
        return
    problem = (
        f"{path}, line {record.line} has quotes around what would be {len(rows):,} whole "
        f"{'row' if len(rows) == 1 else 'rows'} without them. If quotes are only text, set "
        "csv.quotes=false. If they enclose one cell, set csv.checks=false."
    )
    if record.delimiter == "\t":  # many programs write TSV with no quoting, and few texts have tabs
        raise JobError(problem)
    if record.delimiter == NO_DELIMITER:
        suspect = suffix_of(path) == ".tsv"
    else:
        suspect = not any(cell.startswith(" ") for cells in rows for cell in cells)  # not prose
    if suspect:
        reading.warn_once(path, "quotes", f"{problem} They are taken to enclose one cell.")


def _check_repeat(
    record: CsvRecord, names: frozenset[str], path: DataFile, reading: Reading
) -> None:
    """`cat` keeps the header of each file, and their columns need not be the same."""
    cells = set(filter(None, map(_as_name, record.cells)))
    has_every_name = names <= cells and not all(name.isdigit() for name in names)
    has_only_names = len(cells) > 1 and cells <= names and not cells.isdisjoint(reading.names)
    if has_every_name or has_only_names:
        raise JobError(
            f"{path}, line {record.line} repeats the header, as when files are joined. Remove that "
            "line, or give the files as a folder or a glob. If it is a row, set csv.checks=false."
        )


def _as_name(cell: str) -> str:
    if cell.startswith(BOM):  # which also keeps a quote behind it from opening the cell
        cell = cell.removeprefix(BOM).strip('"')
    return cell.strip().casefold()
