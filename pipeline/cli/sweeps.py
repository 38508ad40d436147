"""Turns a command line into its jobs: one, or those of a sweep."""

import argparse
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from engine import EngineError
from pipeline.base.errors import JobError
from pipeline.base.redaction import redacted, redacted_url

if TYPE_CHECKING:
    from pipeline.config.schema import Config


def for_each_job(args: argparse.Namespace, work: Callable[["Config"], None]) -> None:
    """Gives `work` each config. A sweep goes on past a job that fails, and fails at its end."""
    # Imported in this order and no sooner, so that neither --help nor a mistyped key waits.
    from pipeline.config.keys import require_known_keys

    require_known_keys(args.overrides)
    from pipeline.config import overrides

    def run(job: list[str]) -> None:
        if args.cfg:
            print(overrides.as_yaml(job, args.config_dir), end="")
        else:
            work(overrides.parse(job, args.config_dir))

    jobs = overrides.sweep(args.overrides) if args.multirun else [args.overrides]
    if len(jobs) == 1:
        run(jobs[0])
    else:
        _run_sweep(jobs, run)


def _run_sweep(jobs: list[list[str]], run: Callable[[list[str]], None]) -> None:
    common = set(jobs[0]).intersection(*jobs)
    failed = []
    for number, job in enumerate(jobs, 1):
        name = " ".join(redacted_url(argument) for argument in job if argument not in common)
        print(f"Job {number} of {len(jobs)}: {name}", flush=True)
        try:
            run(job)
        except (JobError, EngineError) as error:
            print(redacted(f"Error: {error}"), file=sys.stderr)
            failed.append(name)
    if failed:
        raise JobError(f"{len(failed)} of {len(jobs)} jobs failed: {'; '.join(failed)}.")
