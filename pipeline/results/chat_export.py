"""Rows as the chats of a fine-tuning file: `--chat user=question,assistant=answer`."""

import logging
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from pipeline.base.errors import JobError, RowError
from pipeline.prompts.chats import chat_in, is_stored_chat_name
from pipeline.prompts.expressions import Expression
from pipeline.prompts.template import untyped_columns
from pipeline.sources.source import UnknownColumn, match_column
from pipeline.store.view import View

log = logging.getLogger(__name__)

ROLES = ("system", "user", "assistant")
ANSWERS = ("completion", "content", "conversation")  # the columns that a finish reason speaks of
BETWEEN_TURNS = re.compile(r",(?=\s*\w+\s*=(?!=))")  # an instruction has commas of its own
SIGN_OF_EXPRESSION = re.compile(r"""["'~|]|\.\w""")
Record = dict[str, Any]


class Turn:
    """`ROLE=COLUMN`, or with an expression, as in `user="Translate: " ~ text`."""

    def __init__(self, text: str, names: Sequence[str]) -> None:
        self.role, equals, source = (part.strip() for part in text.partition("="))
        if self.role not in ROLES or not equals:
            raise JobError(
                f"--chat has {text!r}. Write ROLE=COLUMN for each turn, as in "
                f"user=question,assistant=answer. The roles are {', '.join(ROLES)}."
            )
        if match_column(source, names) or not SIGN_OF_EXPRESSION.search(source):
            source = _column(source, names)
        self._source = source
        self._expression = Expression(source, "--chat", names)
        self.needed = list(self._expression.names.values())
        # `row["a b"]` needs every column, but speaks of one.
        self.columns = [name for name in self.needed if name.casefold() in source.casefold()]
        if any(name.endswith("rendered_prompt") for name in self.columns):
            log.warning(
                "Warning: a rendered prompt has the markers of any chat template in it, and a "
                "trainer would add them again. Give the text itself, as in "
                """--chat 'user="Translate: " ~ text,assistant=answer'."""
            )

    def messages(self, row: Record) -> list[Record]:
        try:
            return _messages(self.role, self._expression(row), self._source)
        except RowError as error:
            raise JobError(f"{error.message}.") from None


class ChatLines:
    def __init__(self, view: View, option: str, inputs: Container[str]) -> None:
        names = list(view.names.values())
        self._turns = [Turn(text, names) for text in BETWEEN_TURNS.split(option)]
        said = [column for turn in self._turns for column in turn.columns]
        possible = [name for column in said for name in _finish_reasons(column, inputs)]
        self._finish_reasons = [name for name in dict.fromkeys(possible) if name in names]
        needed = [name for turn in self._turns for name in turn.needed]
        self.columns = needed + self._finish_reasons

    def of(self, rows: Iterable[Record], others: Sequence[str]) -> Iterator[Record]:
        """`others` are columns to write beside the messages."""
        incomplete = 0
        cut_off = 0
        for row in rows:
            turns = {turn: turn.messages(row) for turn in self._turns}
            spoken = (messages for turn, messages in turns.items() if turn.role != "system")
            # A conversation that failed keeps its messages so far.
            if not all(spoken) or any(row[name] == "error" for name in self._finish_reasons):
                incomplete += 1
                continue
            if any(row[name] == "length" for name in self._finish_reasons):
                cut_off += 1
            messages = [message for turn in turns.values() for message in turn]
            yield {name: row[name] for name in others} | {"messages": messages}
        if incomplete:
            log.warning(
                "Warning: %s rows are left out, since a turn is empty or failed.", f"{incomplete:,}"
            )
        if cut_off:
            condition = " and ".join(f"{name} == 'stop'" for name in self._finish_reasons)
            log.warning(
                'Warning: %s chats have an answer that was cut off. --where "%s" leaves them out.',
                f"{cut_off:,}",
                condition,
            )


def _column(name: str, names: Sequence[str]) -> str:
    try:
        return untyped_columns(names).find(name, "--chat")
    except UnknownColumn as error:
        hint = 'Fixed text goes in quotes, as in system="Be brief."'
        raise UnknownColumn(f"{error}\n{hint}", name) from None


def _finish_reasons(column: str, inputs: Container[str]) -> Iterator[str]:
    """The names that it may have: of `answer` and of `answer_content`, `answer_finish_reason`."""
    yield f"{column}_finish_reason"
    stage, joint, name = column.rpartition("_")
    if name in ANSWERS and (stage or column not in inputs):
        yield f"{stage}{joint}finish_reason"


def _messages(role: str, cell: Any, column: str) -> list[Record]:
    """A cell that holds a chat gives all of its messages, under their own roles."""
    if cell is None or cell == "":
        return []
    if isinstance(cell, str) and is_stored_chat_name(column):
        try:
            cell = chat_in(cell)
        except RowError as error:
            raise JobError(f"--chat names the column {column!r}, where {error.message}.") from None
    if isinstance(cell, str | int | float):
        return [{"role": role, "content": str(cell)}]
    if isinstance(cell, list) and all(isinstance(item, dict) and "role" in item for item in cell):
        return [{key: part for key, part in item.items() if part is not None} for item in cell]
    raise JobError(f"--chat names the column {column!r}, which holds neither text nor messages.")
