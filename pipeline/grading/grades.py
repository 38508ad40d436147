"""Grades each sample of a run. None is ever dropped."""

import itertools
import logging
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd
from tqdm import tqdm

from pipeline.base.errors import JobError, RowError
from pipeline.config.schema import Eval
from pipeline.grading.fields import Fields, Record
from pipeline.grading.grader import Grade, NoGold
from pipeline.grading.graders import make_grader
from pipeline.store.manifest import Manifest

log = logging.getLogger(__name__)

# Why a sample has no grade, and how that is said of it.
PROBLEMS = {
    "failed": "failed",
    "cut_off": "cut off",
    "no_answer": "with no answer",
    "no_gold": "with no gold answer",
}
COLUMNS = ["row_index", "sample_index", "score", "answer", "gold", "problem"]
SHOWN_CHARACTERS = 200


class Grading:
    """Making one checks the settings against the run's columns."""

    def __init__(self, settings: Eval, manifest: Manifest) -> None:
        self.settings = settings
        fields = Fields(manifest)
        self.grader = make_grader(settings, fields)
        for key in self.grader.ignored_keys:
            if getattr(settings, key):
                log.warning("Warning: eval.grader=%s has no use for eval.%s.", settings.grader, key)
        self._group = fields.input(settings.by, "eval.by") if settings.by else None
        self._earlier_indexes = fields.earlier_indexes()
        self.columns = sorted(fields.wanted)

    def grade(self, records: Callable[[], Iterable[Record]]) -> pd.DataFrame:
        """`COLUMNS`, and what the metrics need: `cluster`, `group`, `vote` and the extras.

        Each call of `records` goes through the run from its start.
        """
        self.grader.survey(records)
        graded: list[Record] = []
        rows = itertools.groupby(records(), operator.itemgetter("row_index"))
        for index, samples in tqdm(rows, "Grading", unit=" rows", delay=2, disable=None):
            try:
                graded += self._grade_row(samples)
            except RowError as error:
                raise JobError(f"At row {index}, {error.message}.") from None
        if not graded:
            raise JobError("The run has no rows to grade.")
        grades = pd.DataFrame(graded)
        self._require_gold(grades)
        self._warn_of_unused_k()
        if self.grader.metric != "perplexity":
            grades["score"] = grades.score.fillna(min(0, grades.score.min()))
        # A judge's rows are an earlier stage's samples, so they cluster as they did there.
        indexes = [name for name in self._earlier_indexes if grades[name].notna().all()]
        coarsest = min([*indexes, "row_index"], key=lambda name: grades[name].nunique())
        return grades.assign(cluster=grades[coarsest]).drop(columns=self._earlier_indexes)

    def _grade_row(self, samples: Iterable[Record]) -> list[Record]:
        graded = []
        ballot = _Ballot(self.grader.same)
        for record in samples:
            line = {name: record[name] for name in (*COLUMNS[:2], *self._earlier_indexes)}
            gold = _short(self.grader.shown_gold(record))
            line |= {"score": math.nan, "answer": None, "gold": gold}
            line |= {"problem": None, "vote": math.nan}
            if self._group:
                line["group"] = str(self._group(record))
            grade = self._grade_sample(record)
            if isinstance(grade, str):
                line["problem"] = grade
            else:
                line |= {"score": float(grade.score), **grade.extras}
                if grade.answer is not None:
                    line["answer"] = _short(self.grader.show(grade.answer))
                if self.grader.votes:
                    line["vote"] = ballot.number_of(grade)
            graded.append(line)
        return graded

    def _grade_sample(self, record: Record) -> Grade | str:
        """Its grade, or a key of PROBLEMS."""
        if record["error_code"]:
            return "failed"
        cut_off = record["finish_reason"] == "length"
        if cut_off and self.grader.needs_whole_answer and not self.settings.grade_cut_off:
            return "cut_off"
        try:
            return self.grader.grade(record) or ("cut_off" if cut_off else "no_answer")
        except NoGold:
            return "no_gold"

    def _warn_of_unused_k(self) -> None:
        """Only its grades show that a user's function gives a mean."""
        if self.settings.k and self.settings.is_function and self.grader.metric == "mean":
            log.warning(
                "Warning: eval.k is not used, since eval.grader=%s gives more than 0 and 1.",
                self.settings.grader,
            )

    def _require_gold(self, grades: pd.DataFrame) -> None:
        tried = grades[~grades.problem.isin(["failed", "cut_off"])]
        if len(tried) and (tried.problem == "no_gold").all():
            raise JobError(
                f"eval.grader={self.settings.grader} can read no gold answer, such as "
                f"{tried.gold.iloc[0]!r}. See eval.answer_column and eval.grader."
            )


class _Ballot:
    """Numbers a row's distinct answers, so that equal ones in any spelling vote together."""

    def __init__(self, same: Callable[[Any, Any], bool]) -> None:
        self._same = same
        self._answers: dict[float, list[tuple[Any, int]]] = defaultdict(list)  # by their score
        self._numbers = itertools.count()

    def number_of(self, grade: Grade) -> int:
        alike = self._answers[grade.score]
        for answer, number in alike:
            if self._same(answer, grade.answer):
                return number
        alike.append((grade.answer, next(self._numbers)))
        return alike[-1][1]


def _short(value: Any) -> str | None:
    """Its end, where a worked solution has its result."""
    if value is None:
        return None
    text = str(value)
    return text if len(text) <= SHOWN_CHARACTERS else f"…{text[-SHOWN_CHARACTERS:]}"
