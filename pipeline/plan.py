"""Shows what a run would do, with no GPU and no weights. download=true stages what it needs."""

import argparse
import sys

from pipeline.commands import exit_status
from pipeline.run import parse_arguments


def main(argv: list[str] | None = None, prog: str = "python -m pipeline.plan") -> int:
    args = parse_arguments(argv, prog, __doc__)
    return exit_status(lambda: _plan(args))


def _plan(args: argparse.Namespace) -> None:
    from pipeline import overrides

    if args.cfg:
        print(overrides.as_yaml(args.overrides, args.config_dir), end="")
        return
    config = overrides.parse(args.overrides, args.config_dir)
    from pipeline.forecast import forecast  # slow, so not before the keys are known to be right

    for line in forecast(config):
        print(line, flush=True)


if __name__ == "__main__":
    sys.exit(main())
