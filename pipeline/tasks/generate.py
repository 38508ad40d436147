"""`task=generate`: one record for each sample of a completion."""

import dataclasses
import functools
import json
import logging
from typing import Any, NamedTuple

from engine import Request, SamplingParams, Thought
from pipeline.base.errors import RowError
from pipeline.config.schema import Sampling
from pipeline.parsing.answers import NO_CALLS, Offer, openai_calls
from pipeline.parsing.reasoning import HARMONY, left_open
from pipeline.prompts import openai_batch
from pipeline.prompts.chats import Message
from pipeline.prompts.encoder import Encoded, PromptInput
from pipeline.store.checkpoints import Trace
from pipeline.tasks.grammars import Grammars
from pipeline.tasks.parser import Context, Parser
from pipeline.tasks.reasoning import Reasoning
from pipeline.tasks.task import PendingRow, Read, Record, Sample, Task, as_request_hash
from pipeline.tasks.text import StopStrings

log = logging.getLogger(__name__)

PLAIN = SamplingParams()
KEPT_SETTINGS = 4096


class Settings(NamedTuple):
    """The settings that take effect, in one spelling."""

    params: SamplingParams
    hashed: dict[str, Any]  # what `request_hash` covers of them


@dataclasses.dataclass(slots=True)
class Completion(Sample):
    context: Context = Context()


class Generate(Task):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._grammars = Grammars(self.tokenizer, self.model)
        self._settings = functools.lru_cache(KEPT_SETTINGS)(self._make_settings)
        self._reasoning = Reasoning(self.tokenizer, self.detokenizer)
        self._parser = Parser(self.config, self.tokenizer)
        self._warn_once = functools.cache(log.warning)

    def prompt_input(self, row: dict[str, Any], sampling: Sampling, read: Read) -> PromptInput:
        return PromptInput(row, self.encoder.value(row), self._prompt_limit(sampling), read)

    def samples(self, row: PendingRow, encoded: Encoded) -> list[Sample]:
        sampling = row.sampling
        if "json" in self.config.parse and sampling.json_schema != self.config.sampling.json_schema:
            self._warn_once(
                "Warning: a row has a schema of its own, but the column json keeps the type of "
                "sampling.json_schema. What does not fit that type is only in completion."
            )
        context = self._context(row, encoded.ids)
        thought = None
        if context.reasons_first:
            thought = self._reasoning.thought(encoded.ids, sampling.thinking_budget)
        guide = None
        if thought or sampling.has_grammar:
            guide = self._grammars.compile(sampling.json_schema, sampling.regex, thought)
        stops = None
        if sampling.stop:
            stops = StopStrings(sampling.stop, sampling.min_tokens, self.detokenizer)
        room = self.model.max_model_len - len(encoded.ids)
        settings = self._settings(sampling, min(sampling.max_tokens or room, room), thought)
        request = row.request(encoded, settings.params, guide=guide)
        samples: list[Sample] = []
        for number, digest in enumerate(self._hashes(request, settings, sampling.stop)):
            record = self.record(request, encoded.truncated, number, digest)
            samples.append(Completion(request, record, Trace(digest), stops, context=context))
        return samples

    def finish(self, sample: Sample) -> Record | None:
        tokens = sample.trace.token_ids
        params = sample.request.params
        stop = sample.stops.find(tokens) if sample.stops else None
        if stop:
            self._warn_if_reasoning(stop.text, stop.string)
            return self._record(sample, stop.tokens, stop.text, stop.string)
        if tokens[-1] in params.stop_token_ids:
            text = self.detokenizer.text(tokens[:-1])
            return self._record(sample, len(tokens), text, self.detokenizer.token(tokens[-1]))
        if len(tokens) == params.max_tokens:
            return self._record(sample, len(tokens), self.detokenizer.text(tokens), None)
        return None

    def reuse(self, sample: Sample, result: Record) -> Record | None:
        """Its text is made anew from its tokens, since another release may have lost characters."""
        tokens = result["token_ids"]
        tops = [
            [(token, logprob) for token, _, logprob in top]
            for top in result.get("top_logprobs") or ()
        ]
        trace = Trace(sample.trace.request_hash, tokens, result.get("token_logprobs") or [], tops)
        record = self.finish(dataclasses.replace(sample, trace=trace))
        if record is None or record["completion_tokens"] != len(tokens):  # it missed a stop
            return None
        return record | {"logprob": result["logprob"]}

    def explain(self, sample: Sample) -> RowError:
        guide: Any = sample.request.guide
        reason = guide().error(sample.trace.token_ids) if guide else None
        if reason:
            return RowError("grammar_failed", f"the schema or regex cannot go on: {reason}")
        return super().explain(sample)

    def assistant_message(self, sample: Sample, record: Record) -> Message:
        """A finished sample, as the next turn's chat has it."""
        if not self.config.splits_answers:
            return {"role": "assistant", "content": record["completion"]}
        message = {"role": "assistant", "content": record["content"] or ""}
        if record["reasoning"] is not None:
            message["reasoning_content"] = record["reasoning"]
        if record["tool_calls"]:
            message["tool_calls"] = openai_calls(record["tool_calls"], sample.trace.request_hash)
            if self._reasoning.markers == HARMONY and message["content"]:
                message.pop("reasoning_content", None)  # its template refuses both beside a call
        return message

    def _context(self, row: PendingRow, prompt: list[int]) -> Context:
        offer = NO_CALLS
        if self.plan.batch:
            offer = openai_batch.offer_of(row.prompt.row)
        elif "tool_calls" in self.config.parse:
            offer = Offer(self.encoder.tools(row.prompt.row) or ())
        opened = self._reasoning.opened_by(prompt) if self.config.parse or offer.forced else None
        must_reason = bool(opened or self._reasoning.markers.bridge)
        reasons_first = row.sampling.reasons_first or (bool(offer.forced) and must_reason)
        if "tool_calls" not in self.config.parse:
            offer = NO_CALLS
        return Context(opened, offer, reasons_first)

    def _record(self, sample: Sample, count: int, text: str, stop: str | None) -> Record:
        reasons = {"finish_reason": "length" if stop is None else "stop", "stop_reason": stop}
        tokens = self.tokens(sample.trace, count, sample.request.params.logprobs)
        record = sample.record | tokens | reasons | {"completion": text}
        if self.config.parse:
            assert isinstance(sample, Completion)
            record |= self._parser.columns(text, stop is not None, sample.context)
        return record

    def _warn_if_reasoning(self, text: str, stop: str) -> None:
        opening = self._reasoning.markers.start if self.plan.opens_thought else ""
        markers = left_open(opening + text)
        if markers and markers.end not in stop:
            self._warn_once(
                "sampling.stop ended a completion inside its reasoning, before any answer."
            )

    def _prompt_limit(self, sampling: Sampling) -> int:
        settings = self.config.prompt
        context = self.model.max_model_len
        if settings.max_tokens or settings.truncate == "error":
            return self.capped(context - 1)
        # A prompt cut to fill the context would leave no room for its answer.
        return context - min(sampling.max_tokens or context, context // 2)

    def _make_settings(
        self, sampling: Sampling, max_tokens: int, thought: Thought | None
    ) -> Settings:
        params = self._params(sampling, max_tokens)
        # Defaults are left out, so that adding a setting in a later release changes no hash.
        hashed = {
            name: value
            for name, value in vars(params).items()
            if name != "n" and value != getattr(PLAIN, name)
        }
        if sampling.json_schema:
            hashed["json_schema"] = sampling.json_schema
        if sampling.regex:
            hashed["regex"] = sampling.regex
        if thought:
            hashed["thinking_budget"] = thought.budget
        return Settings(params, hashed)

    def _params(self, sampling: Sampling, max_tokens: int) -> SamplingParams:
        if max(sampling.stop_token_ids, default=0) >= self.model.vocab_size:
            raise RowError("bad_params", f"stop_token_ids must be below {self.model.vocab_size}")
        stop_ids = set(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            stop_ids.update(self.model.eos_token_ids)
        without_effect = ("top_p", "top_k", "min_p") if sampling.temperature == 0 else ()
        try:
            params = sampling.params(
                max_tokens=max_tokens,
                min_tokens=min(sampling.min_tokens, max_tokens),
                stop_token_ids=tuple(sorted(stop_ids)),
                **{name: getattr(PLAIN, name) for name in without_effect},
            )
        except ValueError as error:
            raise RowError("bad_params", f"sampling.{error}") from None
        if any(token >= self.model.vocab_size for token, _ in params.logit_bias):
            raise RowError("bad_params", f"logit_bias must have ids below {self.model.vocab_size}")
        return params

    def _hashes(self, request: Request, settings: Settings, stop: tuple[str, ...]) -> list[str]:
        common = self.digest(request, settings.hashed, sorted(set(stop)))
        hashes = []
        for sample in range(request.params.n):
            digest = common.copy()
            if request.params.temperature:
                digest.update(json.dumps([*request.seed, sample]).encode())
            hashes.append(as_request_hash(digest))
        return hashes
