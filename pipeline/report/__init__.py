"""Writes one self-contained page about a run. With more runs, it also shows what differs."""

import argparse
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from engine import allow_light_transformers
from pipeline.cli.arguments import split_eval_keys
from pipeline.cli.exits import exit_status
from pipeline.store.contents import Contents

PAGE = "_run/report.html"
MOST_ASKED_ROWS = 10_000


def write_report(
    run: Contents,
    other: Contents | None = None,
    *more: Contents,
    keys: dict[str, Any] | None = None,
    rows: Container[int] = (),
) -> Path:
    """`keys` are those of `eval.*`, and `rows` are shown besides those that are drawn."""
    from pipeline.report.page import render_page  # too slow for --help

    page = render_page([each for each in (run, other, *more) if each], keys or {}, rows)
    data = page.encode(errors="replace")  # a folder's name need not be UTF-8
    run.storage.publish(PAGE, data, replace=True, durable=False)
    return run.storage.root / PAGE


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
        "%(prog)s DIR [DIR…] [KEY=VALUE…] [--rows N,…]",
        __doc__,
        epilog=f"example: {prog} runs/a runs/b eval.grader=number",
    )
    parser.add_argument("words", metavar="DIR", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument(
        "--rows", metavar="N,…", type=_row_numbers, default=(), help="show these, as in 17,200-250"
    )
    args = parser.parse_intermixed_args(argv)

    def write() -> None:
        folders, keys = split_eval_keys(args.words)
        allow_light_transformers()
        # Verified first, so that a damaged part is named and left out, as by `status --verify`.
        runs = [Contents.at(folder, verify=True) for folder in folders]
        print(write_report(*runs, keys=keys, rows=args.rows))

    return exit_status(write)
