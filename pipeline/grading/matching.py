"""Graders that read an answer from the text, and compare it with the gold one."""

import functools
import threading
from abc import abstractmethod
from decimal import Decimal
from fractions import Fraction
from typing import Any

from pipeline.base.errors import JobError
from pipeline.config.schema import Eval
from pipeline.grading import answers
from pipeline.grading.fields import Fields, Record
from pipeline.grading.grader import GoldGrader, Grade, NoGold

MATH_SECONDS = 5  # for one parse or comparison, since an answer can be 9^{9^{9^9}}


class Matching(GoldGrader):
    """A gold answer may be a list of several that are right."""

    def __init__(self, settings: Eval, fields: Fields) -> None:
        super().__init__(settings, fields)
        self._read_gold = functools.lru_cache(self.read_gold)  # each sample asks, and twice

    @abstractmethod
    def read(self, text: str) -> Any:
        """The text's answer, or None."""

    def read_gold(self, text: str) -> Any:
        return self.read(text)

    def shown_gold(self, record: Record) -> Any:
        """As it is compared, or the cell itself if it cannot be read."""
        return " or ".join(map(self.show, self._golds(record))) or self.gold(record)

    def _golds(self, record: Record) -> list[Any]:
        cell = self.gold(record)
        cells = cell if isinstance(cell, list) else [cell]
        golds = [self._read_gold(str(each)) for each in cells if each is not None]
        return [gold for gold in golds if gold is not None]

    def grade(self, record: Record) -> Grade | None:
        golds = self._golds(record)
        if not golds:
            raise NoGold
        answer = self.read(self._narrowed(self._text(record)))
        if answer is None:
            return None
        return Grade(any(self.same(gold, answer) for gold in golds), answer)


class Number(Matching):
    def read(self, text: str) -> Fraction | None:
        return answers.find_number(text)

    def show(self, answer: Fraction) -> str:
        return str(Decimal(answer.numerator) / answer.denominator)


class Exact(Matching):
    def read(self, text: str) -> str | None:
        return answers.normalised(text) or None


class Regex(Exact):
    def __init__(self, settings: Eval, fields: Fields) -> None:
        if not settings.pattern:
            raise JobError(r"eval.grader=regex needs eval.pattern, as in 'Answer: (\w+)'.")
        super().__init__(settings, fields)


class Math(Matching):
    """An answer is what math-verify parses: a SymPy expression and its text."""

    def __init__(self, settings: Eval, fields: Fields) -> None:
        import math_verify  # slow

        super().__init__(settings, fields)
        # Its time limit is an alarm signal, which only the main thread can set.
        seconds = MATH_SECONDS if threading.current_thread() is threading.main_thread() else None
        boxes_first = math_verify.LatexExtractionConfig(boxed_match_priority=0)
        targets = [boxes_first, math_verify.ExprExtractionConfig()]
        self._parse = functools.partial(
            math_verify.parse, extraction_config=targets, parsing_timeout=seconds
        )
        self._verify = functools.partial(math_verify.verify, timeout_seconds=seconds)

    def read(self, text: str) -> list[Any] | None:
        if answers.last_boxed(text) is None:
            text = answers.after_hashes(text) or text
        return self._parse(text) or None

    def read_gold(self, text: str) -> list[Any] | None:
        is_bare = answers.last_boxed(text) is None and answers.after_hashes(text) is None
        return self.read(f"\\boxed{{{text.strip().strip('$')}}}" if is_bare else text)

    def same(self, first: list[Any], second: list[Any]) -> bool:
        return bool(self._verify(first, second))

    def show(self, answer: list[Any]) -> str:
        return str(answer[-1])
