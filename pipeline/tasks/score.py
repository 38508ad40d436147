"""`task=score` and `task=choose`: the log-probabilities of texts that are given."""

from collections.abc import Callable
from typing import Any

from engine import Request, SamplingParams
from pipeline import json_text
from pipeline.config import Sampling
from pipeline.errors import RowError
from pipeline.prompts.chats import split_answer
from pipeline.prompts.encoder import Encoded
from pipeline.store.spills import Trace
from pipeline.tasks.task import Read, Record, Sample, Task

MOST_CHOICES = 4096


class Score(Task):
    def samples(
        self, row: dict[str, Any], sampling: Sampling, request: Callable[..., Request], read: Read
    ) -> list[Sample]:
        value, texts = self._texts(row)
        encoded = self._encode(row, value, texts, read)
        # The best token at each position says whether the text is the greedy one.
        best = max(sampling.logprobs or 0, self.config.task.name == "score")
        params = SamplingParams(logprobs=best)
        continuations = dict(enumerate(encoded.endings))
        made = request(encoded.ids, params, images=encoded.images, continuations=continuations)
        digest = self.digest(made, encoded.endings, texts, sampling.logprobs).hexdigest()[:32]
        as_given = isinstance(value, str) and not encoded.truncated
        texts = texts or [str(value) if as_given else self.detokenizer.text(encoded.endings[0])]
        return [
            Sample(
                made,
                self.record(made, encoded.truncated, number, digest) | {"completion": text},
                Trace(digest),
            )
            for number, text in enumerate(texts)
        ]

    def fixed_endings(self) -> list[str]:
        return [self._delimiter + choice for choice in self.config.prompt.choices]

    def finish(self, sample: Sample) -> Record | None:
        trace, continuations = sample.trace, sample.request.continuations or {}
        if (count := len(trace.token_ids)) < len(continuations[sample.record["sample_index"]]):
            return None
        best = [top[0][0] for top in trace.top_logprobs]
        tokens = self.tokens(trace, count, self.config.sampling.logprobs)
        ending = {"finish_reason": "stop", "is_greedy": best == trace.token_ids}
        return sample.record | tokens | ending

    @property
    def _delimiter(self) -> str:
        given = self.config.prompt.target_delimiter
        return ("" if self.plan.chat else " ") if given is None else given

    def _texts(self, row: dict[str, Any]) -> tuple[str | list[Any], list[str]]:
        """The prompt, and what is scored after it. If nothing, the prompt itself is."""
        if not self.plan.answers:
            return split_answer(self.encoder.value(row))
        text = _as_text(row.get(self.plan.answers), "the continuation")
        return self.encoder.value(row, may_be_empty=not self.plan.chat), [text]

    def _encode(self, row: dict[str, Any], value: Any, texts: list[str], read: Read) -> Encoded:
        settings, context = self.config.prompt, self.model.max_model_len
        bos = self.tokenizer.bos_token_id
        # The last token is only predicted, and so takes no room.
        room = context + bool(texts or self.encoder.adds_bos)
        endings = [self._delimiter * bool(value) + text for text in texts]
        encoded = self.encoder.encode(
            row, value, min(settings.max_tokens or room, room), read, endings
        )
        ids, scored = encoded.ids, encoded.endings
        if not texts:
            if encoded.images:
                raise RowError("bad_row", "with images, only a continuation can be scored")
            ids, scored = ids[: ids[0] == bos], [ids[ids[0] == bos :]]
        if not ids:
            if (first := self.tokenizer.eos_token_id if bos is None else bos) is None:
                raise RowError("bad_row", "there is no context, and no BOS or EOS to start from")
            ids = [first]
        if not all(scored):
            raise RowError("bad_row", "a text to score has no tokens")
        if (length := len(ids) + max(map(len, scored)) - 1) > context:
            problem = f"the text has {length} tokens, and max_model_len is {context}"
            raise RowError("prompt_too_long", problem, length)
        return encoded._replace(ids=ids, endings=scored)


class Choose(Score):
    def combine(self, records: list[Record]) -> list[Record]:
        """One record, that of the best choice."""
        records = sorted(records, key=lambda record: record["sample_index"])
        whole = (record for record in records if "error" in record or "choice" in record)
        if (record := next(whole, None)) is None:  # it neither failed nor came from an earlier run
            best = max(records, key=lambda record: record["logprob"])
            record = best | {
                "choice": best["completion"],
                "choice_index": best["sample_index"],
                "choice_logprobs": [record["logprob"] for record in records],
                "choice_token_counts": [record["completion_tokens"] for record in records],
            }
        return [record | {"sample_index": 0}]

    def _texts(self, row: dict[str, Any]) -> tuple[str | list[Any], list[str]]:
        choices = row.get(self.plan.answers) if self.plan.answers else self.config.prompt.choices
        choices = json_text.as_list(choices, parse_int=str, parse_float=str)
        if not isinstance(choices, list | tuple) or not 0 < len(choices) <= MOST_CHOICES:
            raise RowError("bad_row", f"the choices are no JSON list of 1 to {MOST_CHOICES} texts")
        texts = [_as_text(choice, f"choice {index}") for index, choice in enumerate(choices)]
        return self.encoder.value(row, may_be_empty=not self.plan.chat), texts


def _as_text(value: Any, what: str) -> str:
    if type(value) not in (str, int, float) or value == "":
        raise RowError("bad_row", f"{what} is {'empty' if value in (None, '') else 'not text'}")
    return str(value)
