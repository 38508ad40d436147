"""Starts, resumes or joins a run: always the same command."""

import argparse
import contextlib
import functools
import gc
import sys
from typing import TYPE_CHECKING

from engine import allow_light_transformers
from pipeline.base import signals
from pipeline.base.errors import JobError, failure_warning
from pipeline.cli.arguments import parse_arguments
from pipeline.cli.exits import exit_status
from pipeline.cli.sweeps import for_each_job

if TYPE_CHECKING:
    from pipeline.config.schema import Config
    from pipeline.launch.launcher import Session


def main(argv: list[str] | None = None, prog: str = "python -m pipeline.run") -> int:
    args = parse_arguments(argv, prog, __doc__)
    return exit_status(lambda: _run(args))


def _run(args: argparse.Namespace) -> None:
    gc.set_threshold(100_000)  # at the default, collecting takes a third of the imports' time
    signals.listen()
    stack = contextlib.ExitStack()
    finished: list[Config] = []

    @functools.cache
    def session() -> "Session":
        from pipeline.launch.launcher import Session  # slow, so only once the keys are right

        return stack.enter_context(contextlib.closing(Session()))

    def run_job(config: "Config") -> None:
        # A sweep's next model may need Transformers with torch.
        if not args.multirun and not config.eval.is_function:  # and so may the user's code
            allow_light_transformers()
        signals.check()
        session().run(config)  # launch/launcher.py tells a row's way from here
        finished.append(config)

    with stack:
        for_each_job(args, run_job)
    if len(finished) > 1:
        _sum_up_sweep(finished)
    gc.freeze()  # or Python's exit would walk all that the imports made


def _sum_up_sweep(configs: list["Config"]) -> None:
    """A sweep's later jobs have buried the last lines of its earlier ones."""
    from pipeline.grading.settings import BY_TASK
    from pipeline.store.contents import Contents, NoRun

    graded = []
    for config in configs:
        folder = config.output_folder()
        with contextlib.suppress(NoRun):  # this node may only have lent its devices
            run = Contents.at(folder)
            if warning := failure_warning(run.failed_rows, run.rows_done):
                print(f"{warning} That run is {folder}.", flush=True)
            has_grader = config.eval.grader or config.task.name in BY_TASK
            if has_grader and run.succeeded:
                graded.append(folder)
    if len(set(graded)) > 1:
        from pipeline.grading.evaluation import evaluate

        try:
            print(f"\n{evaluate(graded)}", flush=True)
        except JobError as error:
            if any(config.eval.is_given for config in configs):  # or no score was asked for
                print(f"The runs are not compared. {error}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
