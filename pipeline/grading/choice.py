"""`eval.grader=choice`: multiple choice, whether it was scored or generated."""

import re
import string
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

from pipeline.base import json_text
from pipeline.base.errors import JobError, RowError
from pipeline.config.schema import Eval
from pipeline.grading import answers
from pipeline.grading.fields import Fields, Record
from pipeline.grading.grader import GoldGrader, Grade, NoGold

LETTERS = string.ascii_uppercase
NUMBER = re.compile(r"-?[0-9]{1,100}(\.[0-9]{1,100})?")


class Choice(GoldGrader):
    """Under `task=choose` the answer is the best choice. Otherwise the text names a letter."""

    def __init__(self, settings: Eval, fields: Fields) -> None:
        super().__init__(settings, fields)
        self._choices = fields.choices()
        self._scored = fields.task == "choose"
        if self._scored:
            fields.read("choice_index", "choice_logprobs")
            self.ignored_keys = ("column", "pattern", "grade_cut_off")
        self._numbers_are_choices = False

    def survey(self, records: Callable[[], Iterable[Record]]) -> None:
        """Among choices that are numbers, a gold 2 is the third choice or the choice "2".

        A column means the same in every row, so the reading that fits more rows is taken.
        """
        fit_as_index = 0
        fit_as_choice = 0
        doubt = None
        for record in records():
            try:
                gold = self.gold(record)
            except RowError:  # grading reports it, with its row
                continue
            choices = self._texts(record)
            if _number(gold) is None or not choices:
                continue
            as_index = _as_index(gold, len(choices))
            as_choice = _as_choice(gold, choices)
            if as_index is not None:
                fit_as_index += 1
            if as_choice is not None:
                fit_as_choice += 1
            if as_index != as_choice and not isinstance(gold, str) and doubt is None:
                doubt = f"At row {record['row_index']}, the gold answer {gold}"
        if doubt and fit_as_index == fit_as_choice:
            name = self._gold_name
            raise JobError(
                f"{doubt} may be a choice itself or an index from 0, since the choices are "
                f"numbers. For the choice, give 'eval.answer_column={name}|string'. For the "
                f"index, give 'eval.answer_column=\"{LETTERS}\"[{name}|int]'."
            )
        self._numbers_are_choices = fit_as_choice >= fit_as_index

    def grade(self, record: Record) -> Grade | None:
        choices = self._texts(record)
        logprobs = record["choice_logprobs"] if self._scored else []
        count = len(logprobs or choices or LETTERS)
        gold = self._index_of(self.gold(record), choices, count)
        if gold is None:
            raise NoGold
        if not self._scored:
            letter = answers.find_letter(self._narrowed(self._text(record)), count)
            return None if letter is None else Grade(letter == gold, letter)
        extras = {}
        if choices:
            by_character = [sum_ / len(text) for sum_, text in zip(logprobs, choices, strict=True)]
            extras["score_norm"] = float(by_character.index(max(by_character)) == gold)
        return Grade(record["choice_index"] == gold, record["choice_index"], extras)

    def show(self, answer: int) -> str:
        return str(answer) if self._scored else LETTERS[answer]

    def _texts(self, record: Record) -> list[str]:
        """Of the row's choices, or none if the run has not stored them."""
        cell = json_text.as_list(self._choices(record), parse_int=str, parse_float=str)
        return [str(choice) for choice in cell] if isinstance(cell, list | tuple) else []

    def _index_of(self, gold: Any, choices: list[str], count: int) -> int | None:
        """A gold answer is a choice's own text, an index from 0, or a letter."""
        if isinstance(gold, bool):  # as BoolQ has it, for the choices no and yes
            return _as_index(int(gold), count)
        if _number(gold) is not None:
            if choices and self._numbers_are_choices:
                return _as_choice(gold, choices)
            return _as_index(gold, count)
        if not isinstance(gold, str):
            return None
        if gold in choices:
            return choices.index(gold)
        letter = gold.strip("() ").upper()
        return LETTERS.index(letter) if letter in list(LETTERS[:count]) else None


def _number(value: Any) -> Decimal | None:
    text = str(value).strip("() ")
    return Decimal(text) if NUMBER.fullmatch(text) else None


def _as_index(gold: Any, count: int) -> int | None:
    number = _number(gold)
    if number is None or not 0 <= number < count or number % 1:
        return None
    return int(number)


def _as_choice(gold: Any, choices: list[str]) -> int | None:
    if str(gold) in choices:
        return choices.index(str(gold))
    numbers = [_number(choice) for choice in choices]
    return numbers.index(_number(gold)) if _number(gold) in numbers else None
