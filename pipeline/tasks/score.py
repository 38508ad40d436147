"""`task=score` and `task=choose`: the log-probabilities of texts that are given."""

from collections.abc import Sequence
from typing import Any

from engine import SamplingParams
from pipeline.base import json_text
from pipeline.base.errors import RowError
from pipeline.config.schema import Sampling
from pipeline.prompts.chats import split_answer
from pipeline.prompts.encoder import Encoded, PromptInput
from pipeline.store.checkpoints import Trace
from pipeline.tasks.task import PendingRow, Read, Record, Sample, Task, as_request_hash

MOST_CHOICES = 4096


class Score(Task):
    def prompt_input(self, row: dict[str, Any], sampling: Sampling, read: Read) -> PromptInput:
        value, texts = self._texts(row)
        context = self.model.max_model_len
        # The last token is only predicted, and so takes no room. A missing BOS then takes that.
        room = context + 1 if texts or self.encoder.adds_bos else context
        endings = [self._delimiter(value) + text for text in texts]
        return PromptInput(row, value, self.capped(room), read, endings)

    def samples(self, row: PendingRow, encoded: Encoded) -> list[Sample]:
        value = row.prompt.value
        texts = [ending.removeprefix(self._delimiter(value)) for ending in row.prompt.endings]
        encoded = self._with_context(encoded, scores_prompt=not texts)
        self._require_room(encoded)
        continuations = dict(enumerate(encoded.endings))
        request = row.request(encoded, self._params(row.sampling), continuations=continuations)
        digest = self.digest(request, encoded.endings, texts, row.sampling.logprobs)
        request_hash = as_request_hash(digest)
        samples = []
        for number, text in enumerate(texts or [self._whole_text(value, encoded)]):
            record = self.record(request, encoded.truncated, number, request_hash)
            samples.append(Sample(request, record | {"completion": text}, Trace(request_hash)))
        return samples

    def finish(self, sample: Sample) -> Record | None:
        if len(sample.trace.token_ids) < len(_continuation(sample)):
            return None
        return sample.record | self._results(sample.trace)

    def prompt_length(self, sample: Sample) -> int:
        # The last token is only predicted.
        return len(sample.request.prompt) + len(_continuation(sample)) - 1

    def _results(self, trace: Trace) -> Record:
        best = [top[0][0] for top in trace.top_logprobs]
        tokens = self.tokens(trace, len(trace.token_ids), self.config.sampling.logprobs)
        return tokens | {"finish_reason": "stop", "is_greedy": best == trace.token_ids}

    def _params(self, sampling: Sampling) -> SamplingParams:
        # The best token at each position says whether the text is the greedy one.
        return SamplingParams(logprobs=sampling.logprobs or 1)

    def _whole_text(self, value: str | list[Any], encoded: Encoded) -> str:
        if isinstance(value, str) and not encoded.truncated:
            return value
        return self.detokenizer.text(encoded.endings[0])

    def _delimiter(self, prompt: str | list[Any]) -> str:
        """What stands between this prompt and a text to score."""
        if not prompt:
            return ""
        if self.config.prompt.target_delimiter is not None:
            return self.config.prompt.target_delimiter
        return "" if self.plan.chat else " "

    def _texts(self, row: dict[str, Any]) -> tuple[str | list[Any], list[str]]:
        """The prompt, and what is scored after it. If nothing, the prompt itself is."""
        if not self.plan.answers:
            return split_answer(self.encoder.value(row))
        text = as_text(row.get(self.plan.answers), "the continuation")
        return self.encoder.value(row, may_be_empty=not self.plan.chat), [text]

    def _require_room(self, encoded: Encoded) -> None:
        context = self.model.max_model_len
        length = len(encoded.ids) + max(map(len, encoded.endings)) - 1
        if length > context:
            problem = f"the text has {length} tokens, and max_model_len is {context}"
            raise RowError("prompt_too_long", problem, length)

    def _with_context(self, encoded: Encoded, scores_prompt: bool) -> Encoded:
        """A context of at least one token, and as endings the tokens to score after it."""
        bos = self.tokenizer.bos_token_id
        ids = encoded.ids
        scored = encoded.endings
        if scores_prompt:
            if encoded.images:
                raise RowError("bad_row", "with images, only a continuation can be scored")
            start = 1 if ids[0] == bos else 0
            scored = [ids[start:]]
            ids = ids[:start]
        if not ids:
            first = self.tokenizer.eos_token_id if bos is None else bos
            if first is None:
                raise RowError("bad_row", "there is no context, and no BOS or EOS to start from")
            ids = [first]
        if not all(scored):
            raise RowError("bad_row", "a text to score has no tokens")
        return encoded._replace(ids=ids, endings=scored)


class Choose(Score):
    def reuse(self, sample: Sample, result: Record) -> Record | None:
        return sample.record | result  # whose completion is the best choice, not this sample's

    def combine(self, records: list[Record]) -> list[Record]:
        """One record, that of the best choice."""
        records = sorted(records, key=lambda record: record["sample_index"])
        for record in records:
            if "error" in record or "choice" in record:  # it failed, or came from an earlier run
                return [record | {"sample_index": 0}]
        best = max(records, key=lambda record: record["logprob"])
        choice = {
            "sample_index": 0,
            "choice": best["completion"],
            "choice_index": best["sample_index"],
            "choice_logprobs": [record["logprob"] for record in records],
            "choice_token_counts": [record["completion_tokens"] for record in records],
        }
        return [best | choice]

    def _params(self, sampling: Sampling) -> SamplingParams:
        return SamplingParams(logprobs=sampling.logprobs or 0)

    def _texts(self, row: dict[str, Any]) -> tuple[str | list[Any], list[str]]:
        choices = row.get(self.plan.answers) if self.plan.answers else self.config.prompt.choices
        choices = json_text.as_list(choices, parse_int=str, parse_float=str)
        if not isinstance(choices, list | tuple) or not 0 < len(choices) <= MOST_CHOICES:
            raise RowError("bad_row", f"the choices are no JSON list of 1 to {MOST_CHOICES} texts")
        texts = [as_text(choice, f"choice {index}") for index, choice in enumerate(choices)]
        return self.encoder.value(row, may_be_empty=not self.plan.chat), texts


def _continuation(sample: Sample) -> Sequence[int]:
    return (sample.request.continuations or {})[sample.record["sample_index"]]


def as_text(value: Any, what: str) -> str:
    if type(value) not in (str, int, float) or value == "":
        raise RowError("bad_row", f"{what} is {'empty' if value in (None, '') else 'not text'}")
    return str(value)
