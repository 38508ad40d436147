"""`pipeline.evaluate`: the scores of stored runs, and each one's difference from the first."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

import pandas as pd

from pipeline.grading import words
from pipeline.grading.grades import COLUMNS
from pipeline.grading.intervals import Estimate
from pipeline.grading.scores import Comparison, Score, against_first
from pipeline.grading.settings import settings_of
from pipeline.results.finding import Folders, find_runs
from pipeline.results.names import run_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    runs: list[Score]
    comparisons: list[Comparison]

    @property
    def metrics(self) -> dict[str, Estimate]:
        """The first run's."""
        return self.runs[0].metrics

    @property
    def grades(self) -> pd.DataFrame:
        """A line for each sample of each run."""
        frames = [score.grades[COLUMNS].assign(run=score.name) for score in self.runs]
        return pd.concat(frames, ignore_index=True)[["run", *COLUMNS]]

    def to_dict(self) -> dict[str, Any]:
        return {
            "runs": [score.to_dict() for score in self.runs],
            "comparisons": [dataclasses.asdict(each) for each in self.comparisons],
        }

    def __repr__(self) -> str:
        blocks = [words.aligned(words.runs_table(self.runs))]
        for score in self.runs:
            if score.groups:
                blocks.append(f"{score.name}\n{words.aligned(words.groups_table(score))}")
        if self.comparisons:
            names = {str(score.path): score.name for score in self.runs}
            blocks.append(words.aligned(words.comparisons_table(self.comparisons, names)))
        return "\n\n".join([*blocks, words.footnote(self.runs)])


def evaluate(*paths: Folders, **keys: Any) -> Evaluation:
    """Grades stored runs. A path may be a glob or a list. Keys are those of `eval.*`, as in
    `grader="number"`, and replace the ones that a run was made with."""
    given = keys.pop("eval", {}) | {key.removeprefix("eval."): keys[key] for key in keys}
    runs = [run for path in paths for run in find_runs(path)]
    if not runs:
        raise TypeError("evaluate() needs the folder of a run")
    scores = []
    for run, name in zip(runs, run_names(runs), strict=True):
        if warning := run.shortfall():
            log.warning("Warning: %s", warning)
        scores.append(Score(run, settings_of(run, given), name))
    return Evaluation(scores, against_first(scores))
