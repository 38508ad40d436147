"""One run's score, and the difference between two."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from pipeline.base.errors import JobError
from pipeline.base.fingerprints import data_difference
from pipeline.config.schema import Eval
from pipeline.grading.grades import PROBLEMS, Grading
from pipeline.grading.intervals import Difference, Estimate, Ratio
from pipeline.grading.metrics import metrics_of
from pipeline.store.contents import Contents

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    rows: int
    metrics: dict[str, Estimate]


class Score:
    """`grades` has a line for each sample, and `problems` counts those with no grade."""

    def __init__(self, run: Contents, settings: Eval, name: str = "") -> None:
        grading = Grading(settings, run.manifest)
        self.path = run.storage.root
        self.name = name
        self.settings = settings
        self.complete = run.succeeded
        self.data = run.manifest.fingerprints["data"]
        self.grades = grading.grade(lambda: run.records(grading.columns))
        if not grading.grader.votes:
            self.grades = self.grades.drop(columns="vote")
        self.metric = grading.grader.metric
        self.rows = int(self.grades.row_index.nunique())
        self.samples = len(self.grades)
        self.problems = {name: int((self.grades.problem == name).sum()) for name in PROBLEMS}
        self._require_enough_samples()
        self.metrics = self._estimates(self.grades)
        groups = self.grades.groupby("group") if settings.by else ()
        self.groups = {
            value: Group(int(grades.row_index.nunique()), self._estimates(grades))
            for value, grades in groups
        }

    def ratios(self, grades: pd.DataFrame) -> dict[str, Ratio]:
        return metrics_of(grades, self.metric, self.settings.k)

    def to_dict(self) -> dict[str, Any]:
        found = {"path": str(self.path), "name": self.name, "complete": self.complete}
        found |= {"grader": self.settings.grader, "rows": self.rows, "samples": self.samples}
        found |= self.problems
        found["metrics"] = {name: dataclasses.asdict(each) for name, each in self.metrics.items()}
        if self.groups:
            found["by"] = {value: dataclasses.asdict(each) for value, each in self.groups.items()}
        return found

    def _estimates(self, grades: pd.DataFrame) -> dict[str, Estimate]:
        return {name: ratio.estimate() for name, ratio in self.ratios(grades).items()}

    def _require_enough_samples(self) -> None:
        samples = int(self.grades.sample_index.max()) + 1
        if self.metric == "accuracy" and max(self.settings.k, default=0) > samples:
            raise JobError(
                f"eval.k has {max(self.settings.k)}, but a row of {self.path} has {samples} "
                "samples. Lower it, or run with a higher sampling.n."
            )


@dataclass(frozen=True)
class Comparison:
    """The second run less the first, on the rows that both have."""

    first: str
    second: str
    rows: int
    better: int  # rows on which the second scores higher
    worse: int
    metrics: dict[str, Difference]


def against_first(scores: Sequence[Score]) -> list[Comparison]:
    comparisons = (_compare(scores[0], score) for score in scores[1:])
    return [comparison for comparison in comparisons if comparison]


def _compare(first: Score, second: Score) -> Comparison | None:
    """None, with a warning, if their rows are not the same questions."""
    ours = _graded_rows(first)
    theirs = _graded_rows(second)
    shared = ours.index.intersection(theirs.index)
    ours = ours.loc[shared]
    theirs = theirs.loc[shared]
    pair = f"{first.name} and {second.name}"
    if first.metric != second.metric:
        obstacle = f"one has {first.metric} and the other {second.metric}"
    elif shared.empty:
        obstacle = "they have no row in common"
    elif first.data != second.data and not ours.gold.equals(theirs.gold):
        obstacle = "they have different data, with other gold answers"
    else:
        obstacle = None
    if obstacle:
        log.warning("Warning: %s are not compared, since %s.", pair, obstacle)
        return None
    if difference := data_difference(first.data, second.data):
        log.warning("Warning: %s %s. Rows are paired by position.", pair, difference)

    before = first.ratios(_within(first.grades, ours.cluster))
    after = second.ratios(_within(second.grades, ours.cluster))
    return Comparison(
        first=str(first.path),
        second=str(second.path),
        rows=len(shared),
        better=int((theirs.score > ours.score).sum()),
        worse=int((theirs.score < ours.score).sum()),
        metrics={name: after[name].minus(before[name]) for name in before if name in after},
    )


def _graded_rows(score: Score) -> pd.DataFrame:
    rows = score.grades.dropna(subset="score").groupby("row_index")
    return rows.agg({"score": "mean", "gold": "first", "cluster": "first"})


def _within(grades: pd.DataFrame, clusters: pd.Series) -> pd.DataFrame:
    """The grades of the rows that `clusters` has, in those clusters."""
    kept = grades[grades.row_index.isin(clusters.index)]
    return kept.assign(cluster=kept.row_index.map(clusters))
