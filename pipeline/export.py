"""Writes a run's rows to one .parquet, .jsonl, .jsonl.gz or .csv file, in input order."""

import argparse
import fnmatch
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from pipeline.base.errors import JobError, failure_warning
from pipeline.base.locations import BucketUrl, Location, location
from pipeline.cli.exits import exit_status
from pipeline.store.contents import Contents
from pipeline.store.opening import open_storage

log = logging.getLogger("pipeline.export")

EXAMPLES = """\
examples:
  %(prog)s runs/a answers.jsonl
  %(prog)s s3://bucket/runs/a s3://bucket/answers.parquet
  %(prog)s runs/a hard.csv --columns question,completion --where 'level > 3'
  %(prog)s runs/judged train.jsonl --best score --per question \\
    --chat user=question,assistant=answer
  %(prog)s runs/a train.jsonl --chat 'user="Translate: " ~ text,assistant=completion'
"""


def export(
    run: Contents,
    target: str | Location,
    *,
    columns: Sequence[str] | None = None,
    where: str | None = None,
    best: str | None = None,
    per: str | None = None,
    chat: str | None = None,
) -> None:
    from pipeline.results.export import WRITERS, Export  # too slow for --help

    target = location(target, "The file to write")
    suffix = next((end for end in WRITERS if target.name.lower().endswith(end)), None)
    if suffix is None or target == target.parent:  # a bucket's own name is no file's
        raise JobError(f"{target} must end in {' or '.join(WRITERS)}.")
    if chat is not None and not suffix.startswith(".jsonl"):
        raise JobError(f"--chat writes JSON Lines, so {target} must end in .jsonl or .jsonl.gz.")
    if _is_input(target, run):
        raise JobError(f"{target} is this run's input. Choose another file.")
    if suffix == ".parquet" and _is_within(target, run.storage.root):
        raise JobError(f"Readers would take {target} for a part. Put it outside the run's folder.")
    if warning := run.shortfall():
        log.warning("Warning: %s", warning)
    rows = Export(run, columns, where, best, per, chat)
    with open_storage(target.parent).writing(target.name) as file:
        written = WRITERS[suffix](rows, file)
    stored = sum(footer.records for footer in run.parts.values())
    count = "1 row" if written == 1 else f"{written:,} rows"
    log.info("Wrote %s to %s. The run has %s.", count, target, f"{stored:,}")
    if warning := failure_warning(run.failed_rows, run.rows_done):
        log.warning("%s", warning)


def _is_input(target: Location, run: Contents) -> bool:
    if isinstance(target, Path):
        return target.resolve() in {Path(name).resolve() for name in run.manifest.files}
    data = (run.manifest.settings.get("data") or "").rstrip("/")
    is_named = str(target) == data or fnmatch.fnmatchcase(str(target), data)
    is_in_data = is_named or str(target).startswith(f"{data}/")
    return is_in_data and open_storage(target.parent).exists(target.name)


def _is_within(target: Location, folder: Location) -> bool:
    if isinstance(target, BucketUrl) or isinstance(folder, BucketUrl):
        return str(target).startswith(f"{folder}/")
    return target.resolve().is_relative_to(folder.resolve())


def main(argv: list[str] | None = None, prog: str = "python -m pipeline.export") -> int:
    parser = argparse.ArgumentParser(
        prog,
        "%(prog)s DIR FILE [options]",
        __doc__,
        epilog=EXAMPLES,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("folder", help=argparse.SUPPRESS)
    add("target", help=argparse.SUPPRESS)
    add(
        "--columns", metavar="A,B", type=lambda text: text.split(","), help="only these, or a.field"
    )
    add("--where", metavar="EXPR", help="only the rows for which this Jinja expression is true")
    add("--best", metavar="EXPR", help="only the row where this is highest, of those…")
    add("--per", metavar="COLUMN", help="…that are equal in this column")
    add("--chat", metavar="ROLE=COL,…", help='lines of {"messages": […]}, for fine-tuning')
    options = vars(parser.parse_args(argv))
    folder = options.pop("folder")
    return exit_status(lambda: export(Contents.at(folder), **options))


if __name__ == "__main__":
    sys.exit(main())
