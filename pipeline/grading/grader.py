"""What every grader is. It grades one sample that has not failed."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pipeline.config.schema import Eval
from pipeline.grading import answers
from pipeline.grading.fields import Fields, Record


class Grade(NamedTuple):
    score: float
    answer: Any = None  # what the sample says, as `Grader.same` compares it
    extras: dict[str, float] = {}  # what other metrics need of the sample


class NoGold(Exception):
    """The row has no gold answer that this grader can read."""


class Grader(ABC):
    metric = "accuracy"
    needs_whole_answer = True  # so a sample that was cut off is wrong
    ignored_keys: tuple[str, ...] = ()  # of `eval.*`
    votes = False  # whether a row's answers can be counted for a majority

    def __init__(self, settings: Eval, fields: Fields) -> None:
        self._pattern = re.compile(settings.pattern) if settings.pattern else None

    def survey(self, records: Callable[[], Iterable[Record]]) -> None:  # noqa: B027
        """A look at the whole run, before any sample is graded."""

    @abstractmethod
    def grade(self, record: Record) -> Grade | None:
        """None if the sample has no answer."""

    def gold(self, record: Record) -> Any:
        return None

    def shown_gold(self, record: Record) -> Any:
        return self.gold(record)

    def same(self, first: Any, second: Any) -> bool:
        return bool(first == second)

    def show(self, answer: Any) -> str:
        return str(answer)

    def _narrowed(self, value: Any) -> str:
        """The part of a completion that can hold its answer."""
        text = answers.after_reasoning("" if value is None else str(value))
        if self._pattern is None:
            return text
        matches = list(self._pattern.finditer(text))
        if not matches:
            return ""
        return next((group for group in matches[-1].groups() if group is not None), matches[-1][0])


class GoldGrader(Grader):
    """It compares a sample's answer with the gold one in its row."""

    votes = True

    def __init__(self, settings: Eval, fields: Fields) -> None:
        super().__init__(settings, fields)
        self._text = fields.graded(settings.column)
        self._gold_name = settings.answer_column or "answer"
        self._gold = fields.input(self._gold_name, "eval.answer_column")

    def gold(self, record: Record) -> Any:
        return self._gold(record)
