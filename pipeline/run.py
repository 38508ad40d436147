"""Starts, resumes or joins a run: always the same command."""

import argparse
import gc
import sys

from pipeline import signals
from pipeline.commands import exit_status

EXAMPLES = """\
examples:
  %(prog)s model=HuggingFaceTB/SmolLM2-135M-Instruct
  %(prog)s model=Qwen/Qwen3-0.6B data=questions.jsonl dp=4 sampling.max_tokens=512
  %(prog)s model=./checkpoint data=reviews.csv 'prompt.template=Rate this: {{ review }}'
"""


def parse_arguments(
    argv: list[str] | None, prog: str = "python -m pipeline.run", about: str | None = __doc__
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog, description=about, epilog=EXAMPLES, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config-dir", "-cd", help="a folder with your own experiment/*.yaml")
    parser.add_argument("--cfg", choices=["job"], help="print every key with its value, and exit")
    return parser.parse_intermixed_args(argv)


def main(argv: list[str] | None = None, prog: str = "python -m pipeline.run") -> int:
    args = parse_arguments(argv, prog)
    return exit_status(lambda: _run(args))


def _run(args: argparse.Namespace) -> None:
    gc.set_threshold(100_000)  # at the default, collecting takes a third of the imports' time
    signals.listen()
    from pipeline import overrides

    if args.cfg:
        print(overrides.as_yaml(args.overrides, args.config_dir), end="")
        return
    config = overrides.parse(args.overrides, args.config_dir)
    from pipeline.launch import launch  # slow, so not before the keys are known to be right

    launch(config)


if __name__ == "__main__":
    sys.exit(main())
