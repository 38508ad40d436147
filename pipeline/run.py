"""Starts, resumes or joins a run: always the same command."""

import argparse
import gc
import logging
import signal
import sys
from typing import NoReturn

from engine import EngineError
from pipeline.errors import JobError, Stopped

EXAMPLES = """\
examples:
  %(prog)s model=HuggingFaceTB/SmolLM2-135M-Instruct
  %(prog)s model=Qwen/Qwen3-0.6B data=questions.jsonl dp=4 sampling.max_tokens=512
  %(prog)s model=./checkpoint data=reviews.csv 'prompt.template=Rate this: {{ review }}'
"""
STOPPED = 75  # EX_TEMPFAIL: try again


def main(argv: list[str] | None = None, prog: str = "python -m pipeline.run") -> int:
    parser = argparse.ArgumentParser(
        prog, description=__doc__, epilog=EXAMPLES, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config-dir", "-cd", help="a folder with your own experiment/*.yaml")
    parser.add_argument("--cfg", choices=["job"], help="print every key with its value, and exit")
    args = parser.parse_intermixed_args(argv)

    gc.set_threshold(100_000)  # at the default, collecting takes a third of the imports' time
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pipeline").setLevel(logging.INFO)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, _stop)
    try:
        from pipeline import overrides

        if args.cfg:
            print(overrides.as_yaml(args.overrides, args.config_dir), end="")
            return 0
        config = overrides.parse(args.overrides, args.config_dir)
        from pipeline.launch import launch  # slow, so not before the keys are known to be right

        launch(config)
    except (JobError, EngineError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except Stopped as stop:
        print(f"Stopped by {stop}. The same command resumes the run.", file=sys.stderr)
        return STOPPED
    return 0


def _stop(number: int, _: object) -> NoReturn:
    raise Stopped(signal.Signals(number).name)


if __name__ == "__main__":
    sys.exit(main())
