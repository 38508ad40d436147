"""What a launch says of its grader. No fault in `eval.*` stops a job, since it changes no row."""

import logging
import shlex

from pipeline.base.errors import JobError
from pipeline.config.schema import Eval
from pipeline.store.contents import Contents
from pipeline.store.manifest import Manifest
from pipeline.store.storage import Storage

log = logging.getLogger(__name__)


def check_grader(settings: Eval, manifest: Manifest) -> None:
    """Before the weights load."""
    if not settings.is_given:
        return
    from pipeline.grading.grades import Grading  # slow
    from pipeline.grading.settings import with_grader

    try:
        Grading(with_grader(settings, manifest), manifest)
    except JobError as error:
        log.warning("Warning: this run will have no score. %s", error)


def print_score(settings: Eval, manifest: Manifest, storage: Storage) -> None:
    """The last line of a run that is complete."""
    if not settings.is_given:
        return
    from pipeline.grading import words  # slow
    from pipeline.grading.scores import Score
    from pipeline.grading.settings import remember, with_grader

    run = Contents(storage, manifest)
    remember(run, settings)
    try:
        score = Score(run, with_grader(settings, manifest))
    except JobError as error:
        failed = run.failed_rows.total()
        folder = shlex.quote(str(storage.root))
        print(
            f"No score, and {failed:,} rows failed. {error} `python -m pipeline.eval {folder}` "
            "grades the stored rows, and takes other eval.* keys.",
            flush=True,
        )
        return
    if score.groups:
        print(words.aligned(words.groups_table(score)))
    print(words.score_line(score), flush=True)
