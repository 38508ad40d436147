"""`task=embed` and `task=classify`: one vector for each row, and no tokens."""

import dataclasses
import sys
from abc import abstractmethod
from typing import Any

import numpy as np

from engine import PoolerSpec, SampleTokens, SamplingParams
from pipeline.base.errors import JobError, RowError
from pipeline.config.schema import Config, Sampling
from pipeline.model.files import Model, token_ids
from pipeline.prompts.chats import user_message
from pipeline.prompts.encoder import Encoded, PromptInput, require_unicode, too_long
from pipeline.prompts.framing import Frame, Framed
from pipeline.prompts.plan import PromptPlan
from pipeline.prompts.sandbox import MAX_TEXT, too_much_text
from pipeline.store.checkpoints import Trace
from pipeline.tasks.score import as_text
from pipeline.tasks.task import PendingRow, Read, Record, Sample, Task, as_request_hash, failed

ONE_RESULT = SamplingParams(max_tokens=1)
UNLIMITED = sys.maxsize  # for a text that is cut later, token by token


class Pooled(Task):
    """A checkpoint holds no vector, so a resume computes the rows of open shards again."""

    def __init__(self, config: Config, model: Model, plan: PromptPlan, *others: Any) -> None:
        settings = config.prompt
        # The model reads a whole chat, and no answer follows.
        options = {"add_generation_prompt": False} | settings.chat_template_kwargs
        prompt = dataclasses.replace(settings, chat_template_kwargs=options)
        super().__init__(dataclasses.replace(config, prompt=prompt), model, plan, *others)
        self.pooler: PoolerSpec = model.model_config.pooler
        self._limit = self.capped(model.max_model_len)
        self._cuts = settings.truncate != "error" or self.pooler.truncates
        special = settings.add_special_tokens is not False
        self._single = Frame.of(self.tokenizer, False, special)
        self._frame = Frame.of(self.tokenizer, bool(settings.pair_column), special)
        if self._limit <= self._frame.size:
            raise JobError(
                f"A prompt may have {self._limit} tokens, and the tokenizer's own take "
                f"{self._frame.size}. Raise prompt.max_tokens or max_model_len."
            )

    @abstractmethod
    def columns(self, vector: np.ndarray) -> Record: ...

    def value(self, row: dict[str, Any]) -> str | list[Any]:
        """Text, a chat or token ids."""
        return self.encoder.value(row)

    def prompt_input(self, row: dict[str, Any], sampling: Sampling, read: Read) -> PromptInput:
        value = self.value(row)
        if not isinstance(value, str):
            if self.config.prompt.pair_column:
                raise RowError("bad_row", "the first of a pair is not text")
            return PromptInput(row, value, self._limit, read)
        if self.plan.template is None:  # which would have the prompt that the job wants
            value = self.pooler.prompt + value
        is_plain = not self.plan.chat and not self.plan.truncate_column
        return PromptInput(row, self._cased(value), UNLIMITED if is_plain else self._limit, read)

    def samples(self, row: PendingRow, encoded: Encoded) -> list[Sample]:
        framed = Framed(encoded.ids, encoded.truncated, None)
        if row.prompt.limit == UNLIMITED:
            framed = self._fit(self._single.inside(encoded.ids), row.prompt.row)
        ids = framed.ids
        while len(ids) > 1 and ids[-1] == self.pooler.padding:
            ids.pop()
        request = row.request(encoded._replace(ids=ids), ONE_RESULT, pair_start=framed.pair_start)
        pooler = self.pooler
        settings = pooler.type, pooler.normalize, pooler.dimensions, framed.pair_start
        request_hash = as_request_hash(self.digest(request, *settings))
        record = self.record(request, framed.truncated, 0, request_hash)
        return [Sample(request, record, Trace(request_hash))]

    def advance(self, sample: Sample, new: SampleTokens) -> Record:
        if new.finish == "error":
            return sample.record | failed(self.explain(sample))
        assert new.vector is not None
        no_tokens = {"finish_reason": "stop", "token_ids": [], "completion_tokens": 0}
        return sample.record | no_tokens | self.columns(new.vector)

    def finish(self, sample: Sample) -> None:
        return None

    def _cased(self, text: str) -> str:
        return text.lower() if self.pooler.lower_case else text

    def _fit(self, first: list[int], row: dict[str, Any]) -> Framed:
        second = self._second_text(row) if self.config.prompt.pair_column else []
        framed = self._frame.around(first, second, self._limit, self.config.prompt.truncate)
        if framed.truncated and not self._cuts:
            length = len(framed.ids) + framed.truncated
            raise too_long(str(length), self._limit, length)
        return framed

    def _second_text(self, row: dict[str, Any]) -> list[int]:
        text = as_text(row.get(str(self.plan.answers)), "the second of the pair")
        if len(text) > MAX_TEXT:
            raise too_much_text()
        require_unicode(text)
        ids = token_ids(self.tokenizer, self._cased(text), special=False)
        self.encoder.require_known_tokens(ids)
        return ids


class Embed(Pooled):
    def columns(self, vector: np.ndarray) -> Record:
        return {"embedding": vector}


class Classify(Pooled):
    def columns(self, vector: np.ndarray) -> Record:
        return {"scores": vector, "predicted_label": self.pooler.labels[vector.argmax()]}

    def value(self, row: dict[str, Any]) -> str | list[Any]:
        """With the answer that a reward model judges."""
        value = super().value(row)
        if not self.config.prompt.continuation_column:
            return value
        cell = row.get(str(self.plan.answers))
        answer = cell if isinstance(cell, str) else as_text(cell, "the continuation")
        if isinstance(value, str) and not self.plan.chat:
            delimiter = self.config.prompt.target_delimiter
            return value + (" " if delimiter is None else delimiter) + answer
        chat = [user_message(value)] if isinstance(value, str) else value
        return [*chat, {"role": "assistant", "content": answer}]
