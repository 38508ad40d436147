"""`task=generate` with turns or an environment: each sample is a conversation of many requests.

To the engine and in checkpoints, turn t of sample s is the row's sample `t * TURN_STRIDE + s`. So
the first turn draws what a plain run does, and each later one has draws of its own.
"""

import dataclasses
import hashlib
import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.base import json_text
from pipeline.base.errors import RowError
from pipeline.config.schema import Sampling
from pipeline.prompts.chats import Message, clean_chat, user_message
from pipeline.prompts.encoder import Encoded, PromptInput
from pipeline.prompts.tool_calls import as_json_values
from pipeline.tasks.generate import Generate
from pipeline.tasks.task import (
    InputRow,
    PendingRow,
    Read,
    Record,
    Sample,
    Started,
    as_request_hash,
    failed,
)

TURN_STRIDE = 65_536  # the most samples that a row can have. Stored results depend on it
ANSWERS = "answers"  # a key of a turn's record, for the conversation that it belongs to


@dataclass(eq=False)
class Conversation:
    """One sample of a row, as far as it has come."""

    row: PendingRow
    sample_index: int
    turn: Sample  # the latest
    system: list[Message]  # the job's or the row's, which rendering adds by itself
    chat: list[Message]
    questions: list[str]  # the user's turns that are still to come
    record: Record = field(default_factory=dict)  # of the latest answer
    completions: list[str] = field(default_factory=list)
    request_hashes: list[str] = field(default_factory=list)

    @property
    def messages(self) -> list[Message]:
        return as_json_values([*self.system, *self.chat])

    @property
    def has_failed(self) -> bool:
        return "error" in self.record

    @property
    def next_sample(self) -> int:
        return len(self.completions) * TURN_STRIDE + self.sample_index

    def fail(self, error: RowError) -> None:
        kept = ("row_index", "sample_index", "prompt_tokens", "truncated_tokens")
        self.record = {name: self.record[name] for name in kept} | failed(error)

    def final_record(self) -> Record:
        digest = hashlib.sha256(json.dumps(["turns", *self.request_hashes]).encode())
        return self.record | {
            "completions": self.completions,
            "conversation": json.dumps(self.messages, ensure_ascii=False),
            "request_hash": as_request_hash(digest),
        }


class Converse(Generate):
    """`start_batch` gives the first turns. A worker's `Conversations` carries them on."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._encoding = threading.Lock()  # first and later turns come from different threads

    def start_batch(self, rows: Sequence[InputRow]) -> list[Started]:
        with self._encoding:
            return super().start_batch(rows)

    def prompt_input(self, row: dict[str, Any], sampling: Sampling, read: Read) -> PromptInput:
        if self.config.prompt.turns_column is None:
            return super().prompt_input(row, sampling, read)
        first = user_message(self._questions(row)[0])
        return PromptInput(row, [first], self._prompt_limit(sampling), read)

    def samples(self, row: PendingRow, encoded: Encoded) -> list[Sample]:
        cells = row.prompt.row
        chat = _as_chat(row.prompt.value)
        system = self._system_messages(cells, chat)
        questions = self._questions(cells)[1:] if self.config.prompt.turns_column else []
        samples = super().samples(row, encoded)
        request = dataclasses.replace(samples[0].request, followed=True)
        for index, sample in enumerate(samples):
            sample.request = request
            sample.record[ANSWERS] = Conversation(row, index, sample, system, chat[:], questions[:])
        return samples

    def add_answer(self, conversation: Conversation, record: Record) -> None:
        del conversation.turn.record[ANSWERS]  # a cycle, which would keep both in memory
        conversation.record = record
        conversation.request_hashes.append(record["request_hash"])
        if not conversation.has_failed:
            conversation.completions.append(record["completion"])
            conversation.chat.append(self.assistant_message(conversation.turn, record))

    def add_reply(self, conversation: Conversation) -> bool:
        """Appends what follows the latest answer, and returns whether that is to be answered."""
        if conversation.has_failed:
            return False
        reply = json.loads(conversation.turn.trace.reply or "[]")
        if isinstance(reply, dict):
            conversation.fail(RowError(reply["error_code"], reply["error"]))
            return False
        if not reply and conversation.questions:
            reply = [user_message(conversation.questions.pop(0))]
        conversation.chat += reply
        if reply and len(conversation.completions) == self.config.prompt.max_turns:
            self._warn_once(
                "Warning: prompt.max_turns has ended a conversation. Such a one's last message has "
                "no answer."
            )
            return False
        if reply and conversation.record["finish_reason"] == "length":
            self._warn_once(
                "Warning: a conversation goes on from an answer that sampling.max_tokens cut off."
            )
        return bool(reply)

    def begin_turns(self, conversations: Sequence[Conversation]) -> None:
        """Renders and tokenises each whole chat. A conversation gets its next turn, or fails."""
        prompts = [
            conversation.row.prompt._replace(value=conversation.chat, read=_read_no_image)
            for conversation in conversations
        ]
        with self._encoding:
            batch = self.encoder.encode_batch(prompts)
        for conversation, encoded in zip(conversations, batch, strict=True):
            try:
                conversation.turn = self._later_turn(conversation, encoded)
            except RowError as error:
                turn = len(conversation.completions) + 1
                conversation.fail(RowError(error.code, f"in turn {turn}, {error.message}"))

    def _later_turn(self, conversation: Conversation, encoded: Encoded | RowError) -> Sample:
        if isinstance(encoded, RowError):
            raise encoded
        if encoded.images:
            raise RowError("bad_row", _read_no_image(""))
        row = conversation.row
        alone = dataclasses.replace(row, sampling=dataclasses.replace(row.sampling, n=1))
        (sample,) = super().samples(alone, encoded)
        sample.request = dataclasses.replace(sample.request, followed=True)
        sample.record |= {"sample_index": conversation.sample_index, ANSWERS: conversation}
        self.store_prompt([sample])
        return sample

    def _questions(self, row: dict[str, Any]) -> list[str]:
        column = str(self.plan.column)
        questions = json_text.as_list(row.get(column))
        is_list = isinstance(questions, list) and len(questions) > 0
        if not is_list or not all(isinstance(question, str) for question in questions):
            raise RowError("bad_turns", f"the column {column!r} is no list of the user's messages")
        most = self.config.prompt.max_turns
        if len(questions) > most:
            problem = f"the row has {len(questions)} turns, but prompt.max_turns={most}"
            raise RowError("bad_turns", problem)
        return questions

    def _system_messages(self, row: dict[str, Any], chat: list[Message]) -> list[Message]:
        own = row.get(self.plan.system) if self.plan.system else None
        text = own or self.config.prompt.system
        if text is None or chat[0]["role"] == "system":
            return []
        return [{"role": "system", "content": text}]


def _as_chat(prompt: str | list[Any]) -> list[Message]:
    """Token ids are no messages, and so make an error row."""
    return [user_message(prompt)] if isinstance(prompt, str) else clean_chat(prompt)


def _read_no_image(_: str) -> str:
    return "a conversation cannot have images"
