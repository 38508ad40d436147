"""The `eval.*` keys that a stored run is graded by."""

import dataclasses
import json
from typing import Any

from pipeline.base.errors import JobError
from pipeline.config.sections import GRADER_NAMES, Eval
from pipeline.config.validation import validate_eval
from pipeline.grading.custom import is_own_module
from pipeline.store.contents import Contents
from pipeline.store.manifest import Manifest

LATEST = "_run/eval.json"  # the manifest has only those of the first launch
BY_TASK = {"choose": "choice", "score": "perplexity"}


class NoGrader(JobError):
    pass


def remember(run: Contents, settings: Eval) -> None:
    data = json.dumps(dataclasses.asdict(settings), indent=1).encode()
    run.storage.put(LATEST, data, durable=False)


def settings_of(run: Contents, given: dict[str, Any]) -> Eval:
    """Those that the run was last launched with, under any that are `given`."""
    settings = with_grader(validate_eval(_stored(run) | given), run.manifest)
    grader = str(settings.grader)
    if not given.get("grader") and settings.is_function and not is_own_module(grader):
        raise JobError(
            f"{run.storage.root} names eval.grader={grader}, which is no module of your own in the "
            "current folder or on PYTHONPATH. To run an installed one, give that key again."
        )
    return settings


def with_grader(settings: Eval, manifest: Manifest) -> Eval:
    """Choosing and scoring each have a grader that goes without saying."""
    grader = settings.grader or BY_TASK.get(manifest.config["task"]["name"])
    if grader is None:
        raise NoGrader(
            "The run has no grader. Give one, as in eval.grader=number eval.answer_column=answer. "
            f"There are {', '.join(GRADER_NAMES)} and module:function."
        )
    return dataclasses.replace(settings, grader=grader)


def _stored(run: Contents) -> dict[str, Any]:
    try:
        return dict(json.loads(run.storage.read(LATEST) or b""))
    except (ValueError, TypeError):  # absent, or cut short by a crash
        return run.manifest.config.get("eval", {})
