"""Shows a run's progress, ETA, live workers and errors. It changes nothing."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from pipeline.base.errors import JobError
from pipeline.base.redaction import redacted
from pipeline.cli.exits import exit_status
from pipeline.store.activity import Activity, duration
from pipeline.store.cards import Card, live_cards
from pipeline.store.contents import BIASED, Contents
from pipeline.store.parts import part_name


def status(run: Contents) -> dict[str, Any]:
    """The one account of a run, which the report repeats."""
    launches = [] if run.succeeded else live_cards(run.storage, run.home)
    rate = sum(card["rows_per_second"] for card in launches)
    rows_left = run.manifest.rows - run.rows_done
    last_error = (run.launches.latest() or {}).get("error")
    stopped = not run.succeeded and not launches
    return {
        "complete": run.succeeded,
        "rows_done": run.rows_done,
        "rows_total": run.manifest.rows,
        "parts_done": len(run.parts),
        "parts_total": len(run.manifest.shards),
        "saved_tokens": run.saved_tokens(),
        "errors": dict(run.failed_rows.most_common()),
        "left_out_rows": run.left_out_rows,
        "truncated_rows": run.truncated_rows,
        "truncated_tokens": run.truncated_tokens,
        "damaged_parts": {part_name(shard): reason for shard, reason in run.damaged.items()},
        "missing_parts": [part_name(shard) for shard in run.missing] if run.was_finished else [],
        "last_error": redacted(last_error) if stopped and last_error else None,
        "numerics": run.numerics,
        "workers": [worker for card in launches for worker in card["workers"]],
        "rows_per_second": rate,
        "eta_seconds": rows_left / rate if rate else None,
        **_activity(launches, rows_left),
    }


def _activity(launches: list[Card], rows_left: int) -> dict[str, Any]:
    # The card of an earlier release has no activity.
    activities = [Activity(**card["activity"]) for card in launches if "activity" in card]
    total = Activity.total(activities) if activities else None
    return {
        "phase": total and total.phase,
        "running_rows": total and total.running_rows,
        "tokens": total and total.tokens,
        "tokens_per_second": total and total.tokens_per_second,
        "max_seconds_left": total and total.most_seconds_left(rows_left),
    }


def in_words(found: dict[str, Any]) -> str:
    label = "Numerics" if len(found["numerics"]) == 1 else "Mixed numerics"
    numerics = [f"{label}: {describe_numerics(entry)}" for entry in found["numerics"]]
    return "\n".join([*_progress(found), *_problems(found), *numerics])


def describe_numerics(numerics: dict[str, Any]) -> str:
    text = "{dtype} on {device}, {kernels} kernels {kernels_version}".format_map(numerics)
    return f"{text}, tp={numerics['tp']}" if numerics["tp"] > 1 else text


def _progress(found: dict[str, Any]) -> Iterator[str]:
    if found["complete"]:
        state = "Complete"
    elif found["workers"]:
        state = "Running"
    else:
        state = "Incomplete"
    done = "{rows_done:,} of {rows_total:,} rows, in {parts_done:,} of {parts_total:,} parts"
    yield f"{state}: {done.format_map(found)}."
    needs_repair = found["damaged_parts"] or found["missing_parts"]  # which has its own advice
    if state == "Incomplete" and not found["phase"] and not needs_repair:
        yield "Nothing is running. The command that started the run resumes it."
    if 0 < found["rows_done"] < found["rows_total"]:
        yield BIASED
    if found["left_out_rows"]:
        yield "where left out {left_out_rows:,} of {rows_done:,} rows.".format_map(found)
    if found["saved_tokens"]:
        yield f"Checkpoints hold {found['saved_tokens']:,} more tokens."
    if found["phase"] == "generating":
        yield (
            "Generating: {running_rows:,} rows running, {tokens:,} tokens so far "
            "({tokens_per_second:,.0f} a second).".format_map(found)
        )
    elif found["phase"]:
        yield f"{found['phase'].capitalize()} the model."
    eta = found["eta_seconds"]
    bound = found["max_seconds_left"]
    if eta is not None and (bound is None or eta <= bound):
        yield f"ETA {duration(eta)}, at {found['rows_per_second']:,.1f} rows a second."
    if bound is not None:
        yield f"At most {duration(bound)} left at this speed, if every answer runs to its limit."
    for worker in found["workers"]:
        yield "Worker {rank} ({device} on {host}, pid {pid})".format_map(worker)


def _problems(found: dict[str, Any]) -> Iterator[str]:
    if found["last_error"]:
        yield f"The last launch ended with: {found['last_error']}"
    for code, count in found["errors"].items():
        yield f"Failed rows: {count:,} {code}"
    if found["truncated_rows"]:
        yield "Truncated rows: {truncated_rows:,}, by {truncated_tokens:,} tokens".format_map(found)
    for name, reason in found["damaged_parts"].items():
        yield f"Damaged: {name}, since {reason}."
    for name in found["missing_parts"]:
        yield f"Missing: {name}."
    if found["damaged_parts"] or found["missing_parts"]:
        yield "To compute those parts again, repeat the run with checkpoint.verify=true."


def main(argv: list[str] | None = None, prog: str = "python -m pipeline.status") -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__, epilog=f"example: {prog} runs/a")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--verify", action="store_true", help="check every part's checksums")
    args = parser.parse_args(argv)

    def show() -> None:
        found = status(Contents.at(args.folder, args.verify))
        print(json.dumps(found, indent=1) if args.json else in_words(found))
        if args.verify and found["damaged_parts"]:
            damaged = ", ".join(found["damaged_parts"])
            raise JobError(f"To repair {damaged}, repeat the run with checkpoint.verify=true.")

    return exit_status(show)


if __name__ == "__main__":
    sys.exit(main())
