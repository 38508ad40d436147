"""A stored sample, in the form and at the length in which the page shows it."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.base.errors import RowError
from pipeline.grading.scores import Score
from pipeline.prompts.chats import KEYS, chat_in, is_stored_chat_name
from pipeline.report.prompts import Prompts
from pipeline.store.contents import Contents
from pipeline.store.view import DETAILS

Record = dict[str, Any]

GRADE = "\0grade"  # its key in a record, which no column has
ADDED = "\0added"  # likewise, of those of OPTIONAL that are the run's own and no input's
OPTIONAL = ("completions", "predicted_label", "scores", "embedding")
SHOWN_CHARACTERS = 2000
SHARED_CHARACTERS = 200  # before the place where two answers part
SHOWN_CHOICES = 26
SHOWN_TURNS = 40
UNSHOWN = ("token_ids", "tokens", "token_logprobs", "top_logprobs")
# What a chained run carries of an earlier one, besides its answers.
BOOKKEEPING = {*DETAILS, "row_index", "logprob", "finish_reason"}


class Turn(NamedTuple):
    role: str
    text: str


@dataclass(frozen=True)
class Sample:
    record: Record  # only its numbers and labels
    kind: str
    inputs: dict[str, str | list[Turn]]
    prompt: str | None
    shared: str  # the start of the result, which another run's has too
    result: str


class Samples:
    """Reads a run's records, each with its `grade` if the run has a score."""

    def __init__(self, run: Contents, score: Score | None) -> None:
        self.run = run
        self.prompts = Prompts(run)
        self.metric = score.metric if score else None
        self._score = score
        carried = run.manifest.carried
        self._inputs = [name for name in carried if not _is_bookkeeping(name, carried)]
        own = set(run.manifest.output_schema.names) - carried.keys()
        self._added = own.intersection(OPTIONAL)
        if "conversation" in own:
            self._inputs.append("conversation")
        self._is_right_or_wrong = score is not None and score.grades.score.isin([0, 1]).all()

    def records(self) -> Iterator[Record]:
        manifest = self.run.manifest
        names = manifest.output_schema.names
        stored = self.run.records([n for n in names if n not in UNSHOWN or n in manifest.carried])
        records = (each | {ADDED: {name: each[name] for name in self._added}} for each in stored)
        if self._score is None:
            return records
        grades = self._score.grades[["score", "answer", "gold", "problem"]].astype(object)
        lines = grades.where(grades.notna(), None).itertuples(index=False)
        return (record | {GRADE: line} for record, line in zip(records, lines, strict=True))

    def is_right(self, record: Record) -> bool | None:
        return record[GRADE].score == 1 if self._is_right_or_wrong else None

    def kind(self, record: Record) -> str:
        if record["error_code"]:
            return "failed"
        if record["finish_reason"] == "length":
            return "cut off"
        return {True: "right", False: "wrong", None: "finished"}[self.is_right(record)]

    def shown(self, record: Record, against: Record | None = None) -> Sample:
        """`against` is the same sample in another run."""
        result = _all_answers(record) if against else _result(record)
        shared = ""
        if against and _all_answers(against) != result:
            shared = os.path.commonprefix([result, _all_answers(against)])
            result = result.removeprefix(shared)
        if len(shared) > SHARED_CHARACTERS:
            same = len(shared) - SHARED_CHARACTERS
            shared = f"[{same:,} equal characters] …{shared[same:]}"
        inputs = {
            name: _turns(name, record[name]) or _text(record[name])
            for name in self._inputs
            if record[name] is not None
        }
        prompt = self.prompts.of(record)
        labels = self._labels(record)
        return Sample(
            labels, self.kind(record), inputs, prompt and _text(prompt), shared, _text(result)
        )

    def _labels(self, record: Record) -> Record:
        names = ("row_index", "sample_index", "finish_reason", "error_code", "logprob", "is_greedy")
        labels = {name: record.get(name) for name in (*names, "truncated_tokens")}
        choice_logprobs = record.get("choice_logprobs") or []
        labels["choice_logprobs"] = choice_logprobs if len(choice_logprobs) <= SHOWN_CHOICES else []
        labels["grade"] = None if self.metric == "perplexity" else record.get(GRADE)
        labels["right"] = self.is_right(record)
        return labels


def _is_bookkeeping(name: str, carried: Iterable[str]) -> bool:
    """An earlier stage's columns share the prefix of its row index, as in input_row_index."""
    stages = [each.removesuffix("row_index") for each in carried if each.endswith("_row_index")]
    return any(name.startswith(stage) and name[len(stage) :] in BOOKKEEPING for stage in stages)


def _result(record: Record) -> str:
    added = record[ADDED]
    vector = added.get("scores") or added.get("embedding")
    if vector:
        numbers = ", ".join(f"{number:.7g}" for number in vector)
        return f"{added.get('predicted_label') or ''} [{numbers}]".lstrip()
    return record["error"] or record["completion"] or ""


def _all_answers(record: Record) -> str:
    """Two conversations can part before their last turn."""
    answers = record[ADDED].get("completions")
    return "\n\n".join(answers) if answers and not record["error"] else _result(record)


def _turns(column: str, value: Any) -> list[Turn] | None:
    if isinstance(value, dict):  # the body of a line of a Batch file
        value = value.get("messages") if column == "body" else None
    if isinstance(value, str) and is_stored_chat_name(column):
        try:
            value = chat_in(value)
        except RowError:
            return None
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return None
    turns = []
    for message in value:
        parts = {KEYS.get(key, key): part for key, part in message.items() if part is not None}
        if "role" not in parts:
            return None
        role = _text(parts.pop("role"))
        texts = _content(parts.pop("content", ""))
        if parts:  # such as tool calls
            texts.append(_json(parts))
        turns.append(Turn(role, _text("\n".join(filter(None, texts)))))
    if len(turns) > SHOWN_TURNS:
        gap = Turn("…", f"{len(turns) - SHOWN_TURNS:,} more turns")
        turns[SHOWN_TURNS // 2 : -SHOWN_TURNS // 2] = [gap]
    return turns


def _content(content: Any) -> list[str]:
    """A part that is no text, such as an image, is named by its type."""
    if not isinstance(content, list):
        return [_json(content)]
    return [
        _json(part.get("text") or f"[{part.get('type')}]" if isinstance(part, dict) else part)
        for part in content
    ]


def _json(value: Any) -> str:
    """Text stays as it is."""

    def describe(other: Any) -> str:
        return f"({len(other):,} bytes)" if isinstance(other, bytes) else str(other)

    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=describe)


def _text(value: Any) -> str:
    """Both ends of a long one, since a prompt's question and an answer's result come last."""
    text = _json(value)
    cut = len(text) - SHOWN_CHARACTERS
    if cut <= 0:
        return text
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]} … [{cut:,} more characters] … {text[-half:]}"
