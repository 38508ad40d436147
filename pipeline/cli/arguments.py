"""Command lines that take keys."""

import argparse
import os
import re
from typing import Any

from pipeline.base.errors import JobError
from pipeline.base.redaction import redacted_url

EXAMPLES = """\
examples:
  %(prog)s model=HuggingFaceTB/SmolLM2-135M-Instruct
  %(prog)s model=Qwen/Qwen3-0.6B data=questions.jsonl dp=4 sampling.max_tokens=512
  %(prog)s model=./checkpoint data=reviews.csv 'prompt.template=Rate this: {{ review }}'
  %(prog)s experiment=gsm8k model=Qwen/Qwen3-0.6B limit=100

common keys:
  model, data, output, limit       a Hub id or folder; files, a URL or a dataset; a folder or s3://…
  dp, tp, pp                       replicas, and each one's tensor ranks and pipeline stages
  prompt.column, prompt.template   where a row's prompt comes from
  sampling.max_tokens, .temperature, .n, .stop, .json_schema
  task                             generate, score, choose, embed or classify
  eval.grader, eval.answer_column  end the run with its score
"""


def parse_arguments(
    argv: list[str] | None, prog: str = "python -m pipeline.run", about: str | None = None
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog,
        "%(prog)s [options] KEY=VALUE…",
        about,
        epilog=EXAMPLES,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep, as in model=a,b")
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="has your own experiment/*.yaml")
    parser.add_argument("--cfg", choices=["job"], help="print every key with its value, and exit")
    args, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        parser.error(
            f"{redacted_url(unknown[0])} is no option. Settings are written KEY=VALUE, as in dp=2."
        )
    return args


def split_eval_keys(words: list[str]) -> tuple[list[str], dict[str, Any]]:
    """The folders of runs, and the values of the `eval.*` keys among them."""
    from pipeline.config.keys import require_known_keys  # these are too slow for --help

    keys = [word for word in words if re.match(r"[\w.+]+=", word) and not os.path.isdir(word)]
    folders = [word for word in words if word not in keys]
    require_known_keys(keys)
    for key in keys:
        if not key.lstrip("+").startswith("eval."):
            raise JobError(f"{key} cannot change a stored run. Only eval.* keys apply here.")
    if not folders:
        raise JobError("Name the folder of a run.")
    from pipeline.config.overrides import eval_keys

    return folders, eval_keys(keys) if keys else {}
