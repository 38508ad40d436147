"""Writes one self-contained page about a run. With more runs, it also shows what differs."""

import argparse
import logging
import re
from collections.abc import Container
from typing import Any

from engine import allow_light_transformers
from pipeline.base.errors import JobError
from pipeline.base.locations import BucketUrl, Location, location
from pipeline.cli.arguments import split_eval_keys
from pipeline.cli.exits import exit_status
from pipeline.store.contents import Contents
from pipeline.store.opening import open_storage

log = logging.getLogger(__name__)

PAGE = "_run/report.html"
MOST_ASKED_ROWS = 10_000


def write_report(
    run: Contents,
    other: Contents | None = None,
    *more: Contents,
    keys: dict[str, Any] | None = None,
    rows: Container[int] = (),
    target: Location | None = None,
) -> Location:
    """`keys` are those of `eval.*`, and `rows` are shown besides those that are drawn."""
    from pipeline.report.page import render_page  # too slow for --help

    page = render_page([each for each in (run, other, *more) if each], keys or {}, rows)
    data = page.encode(errors="replace")  # a folder's name need not be UTF-8
    target = target or run.storage.root / PAGE
    open_storage(target.parent).put(target.name, data, durable=False)
    return target


def _page_named(name: str) -> Location:
    target = location(name, "--output")
    if target.suffix.lower() not in (".html", ".htm"):  # which also keeps it off a run's own files
        raise JobError(f"--output must end in .html, and {target} does not.")
    return target


def _row_numbers(text: str) -> set[int]:
    rows: set[int] = set()
    for item in text.split(","):
        found = re.fullmatch(r"(\d+)(?:-(\d+))?", item.strip())
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span or len(rows) + span.stop - span.start > MOST_ASKED_ROWS:
            raise argparse.ArgumentTypeError(f"give up to {MOST_ASKED_ROWS:,}, as in 17,200-250")
        rows.update(span)
    return rows


def main(argv: list[str] | None = None, prog: str = "python -m pipeline.report") -> int:
    parser = argparse.ArgumentParser(
        prog,
        "%(prog)s DIR [DIR…] [KEY=VALUE…] [--rows N,…] [--output FILE]",
        __doc__,
        epilog=f"example: {prog} runs/a runs/b eval.grader=number",
    )
    parser.add_argument("words", metavar="DIR", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument(
        "--rows", metavar="N,…", type=_row_numbers, default=(), help="show these, as in 17,200-250"
    )
    parser.add_argument("--output", metavar="FILE", help=f"where to write it, if not to DIR/{PAGE}")
    args = parser.parse_intermixed_args(argv)

    def write() -> None:
        folders, keys = split_eval_keys(args.words)
        target = None if args.output is None else _page_named(args.output)
        allow_light_transformers()
        # Verified first, so that a damaged part is named and left out, as by `status --verify`.
        runs = [Contents.at(folder, verify=True) for folder in folders]
        page = write_report(*runs, keys=keys, rows=args.rows, target=target)
        print(page)
        if isinstance(page, BucketUrl) and target is None:
            log.info("For a file that a browser here can open, add --output report.html.")

    return exit_status(write)
