"""`task=generate`: a row becomes a request, and each of its samples a record."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from engine import Checkpoint, Output, Request, SamplingParams
from pipeline.config import Config, Sampling, describe
from pipeline.errors import RowError
from pipeline.model import Model
from pipeline.prompts import PromptEncoder, PromptPlan
from pipeline.prompts.images import read_image_file
from pipeline.sources import Row, match_column
from pipeline.store.spills import Trace
from pipeline.tasks.text import Detokenizer, StopStrings

Record = dict[str, Any]

SAMPLING = TypeAdapter(Sampling)
PLAIN = SamplingParams()
NOT_FINITE = RowError(
    "non_finite_logits", "the logits are NaN or infinite; after float16, try bfloat16 or float32"
)


def row_sampling(job: Sampling, row: Row) -> tuple[Sampling, set[str]]:
    """The job's settings with this row's own, and the names of those. Empty cells set nothing."""
    if not job.from_columns or isinstance(row, RowError):
        return job, set()
    cells = {name: row.get(match_column(name, list(row)) or "") for name in job.from_columns}
    own = {name: value for name, value in cells.items() if value not in (None, "")}
    for name, value in own.items():
        if isinstance(value, bool) and name != "ignore_eos":
            raise RowError("bad_params", f"sampling.{name} cannot be {value}")
    if isinstance(own.get("stop"), str):
        own["stop"] = [own["stop"]]
    try:
        return SAMPLING.validate_python(vars(job) | own | {"from_columns": ()}), set(own)
    except ValidationError as error:
        raise RowError("bad_params", describe(error, "sampling.")) from None


def worst_case(job: Sampling, row: Row, size: int, max_model_len: int) -> int:
    """About the most bytes that a row of this size can take in the output."""
    try:
        sampling = row_sampling(job, row)[0]
    except RowError:
        sampling = job
    per_token = 16 if sampling.logprobs is None else 24 + 24 * sampling.logprobs
    tokens = min(sampling.max_tokens or max_model_len, max_model_len)
    return sampling.n * (size + tokens * per_token)


@dataclass
class Sample:
    """One completion, as far as it has come."""

    request: Request
    record: Record
    stops: StopStrings | None
    trace: Trace


class Generate:
    def __init__(
        self,
        config: Config,
        model: Model,
        plan: PromptPlan,
        tokenizer: Any,
        read: Callable[[Path], bytes | str] = read_image_file,
    ) -> None:
        self.sees_images = model.sees_images
        self._read = read
        self._config = config
        self._model = model
        vision = Checkpoint(model.folder).image_processor() if model.sees_images else None
        self._encoder = PromptEncoder(config.prompt, plan, tokenizer, model.vocab_size, vision)
        self._detokenizer = Detokenizer(tokenizer)
        self._skipped = frozenset(config.skip_rows)

    def start(self, index: int, row: Row, folder: Path) -> tuple[list[Sample], list[Record]]:
        """The samples to generate, which share one request, or else the row's error records."""
        sampling = self._config.sampling
        try:
            if index in self._skipped:
                raise RowError("skipped", "the row is in skip_rows")
            if isinstance(row, RowError):
                raise row
            sampling, own = row_sampling(sampling, row)
            prompt, truncated, images = self._encoder.encode(
                row, self._prompt_limit(sampling), lambda name: self._read(folder / name)
            )
            seed = (sampling.seed,) if "seed" in own else (sampling.seed, index)
            request = Request(
                index, prompt, self._params(sampling, len(prompt)), seed, images=images
            )
        except RowError as error:
            record = {"row_index": index, "prompt_tokens": error.prompt_tokens} | _failed(error)
            record["truncated_tokens"] = 0
            return [], [record | {"sample_index": sample} for sample in range(sampling.n)]

        strings = sampling.stop
        stops = StopStrings(strings, sampling.min_tokens, self._detokenizer) if strings else None
        record = {"row_index": index, "prompt_tokens": len(prompt), "truncated_tokens": truncated}
        return [
            Sample(
                request, record | {"sample_index": n, "request_hash": digest}, stops, Trace(digest)
            )
            for n, digest in enumerate(self._hashes(request, strings))
        ], []

    def advance(self, sample: Sample, output: Output) -> Record | None:
        """Takes the next token, and returns the record if that ends the sample."""
        if output.finish == "error":
            return sample.record | _failed(NOT_FINITE)
        trace, stops = sample.trace, sample.stops
        trace.token_ids.append(output.token)
        trace.token_logprobs.append(output.logprob)
        if output.top_logprobs:
            trace.top_logprobs.append(output.top_logprobs)
        if output.finish or (stops and stops.may_end(trace.token_ids)):
            return self._finish(sample)
        return None

    def resume(self, sample: Sample, trace: Trace) -> Record | None:
        """Takes the tokens of a spill, and returns the record if they end the sample."""
        sample.trace = trace
        return self._finish(sample)

    def _finish(self, sample: Sample) -> Record | None:
        tokens, params, decoder = sample.trace.token_ids, sample.request.params, self._detokenizer
        if stop := sample.stops and sample.stops.find(tokens):
            return self._record(sample, stop.tokens, stop.text, stop.string)
        if tokens[-1] in params.stop_token_ids:
            text = decoder.text(tokens[:-1])
            return self._record(sample, len(tokens), text, decoder.token(tokens[-1]))
        if len(tokens) == params.max_tokens:
            return self._record(sample, len(tokens), decoder.text(tokens), None)
        return None

    def _record(self, sample: Sample, count: int, text: str, stop: str | None) -> Record:
        trace, wanted = sample.trace, sample.request.params.logprobs
        logprobs, name = trace.token_logprobs[:count], self._detokenizer.token
        record = sample.record | {
            "completion": text,
            "token_ids": trace.token_ids[:count],
            "finish_reason": "length" if stop is None else "stop",
            "stop_reason": stop,
            "completion_tokens": count,
            "logprob": math.fsum(logprobs),
        }
        if wanted is not None:
            record["token_logprobs"] = logprobs
        if wanted:
            record["top_logprobs"] = [
                [(token, name(token), logprob) for token, logprob in top]
                for top in trace.top_logprobs[:count]
            ]
        return record

    def _prompt_limit(self, sampling: Sampling) -> int:
        settings, context = self._config.prompt, self._model.max_model_len
        if settings.max_tokens or settings.truncate == "error":
            return min(settings.max_tokens or context, context - 1)
        # A prompt cut to fill the context would leave no room for its answer.
        return context - min(sampling.max_tokens or context, context // 2)

    def _params(self, sampling: Sampling, prompt_length: int) -> SamplingParams:
        """The settings that take effect, in one spelling."""
        model = self._model
        if max(sampling.stop_token_ids, default=0) >= model.vocab_size:
            raise RowError("bad_params", f"stop_token_ids must be below {model.vocab_size}")
        room = model.max_model_len - prompt_length
        max_tokens = min(sampling.max_tokens or room, room)
        stop_ids = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else model.eos_token_ids)}
        filters = ("top_p", "top_k", "min_p") if sampling.temperature == 0 else ()
        try:
            return sampling.params(
                max_tokens=max_tokens,
                min_tokens=min(sampling.min_tokens, max_tokens),
                stop_token_ids=tuple(sorted(stop_ids)),
                **{name: getattr(PLAIN, name) for name in filters},
            )
        except ValueError as error:
            raise RowError("bad_params", f"sampling.{error}") from None

    def _hashes(self, request: Request, stops: tuple[str, ...]) -> list[str]:
        """Defaults are left out, so that adding a setting in a later release changes no hash."""
        params = request.params
        settings = {k: v for k, v in vars(params).items() if k != "n" and v != getattr(PLAIN, k)}
        what = [self._model.fingerprint, self._model.dtype, self._config.task.name, request.prompt]
        what += [image.digest.hex() for _, image in request.images]
        text = json.dumps([*what, settings, sorted(set(stops))], sort_keys=True)
        common, hashes = hashlib.sha256(text.encode()), []
        for sample in range(params.n):
            digest = common.copy()
            if params.temperature:
                digest.update(json.dumps([*request.seed, sample]).encode())
            hashes.append(digest.hexdigest()[:32])
        return hashes


def _failed(error: RowError) -> Record:
    return {
        "finish_reason": "error",
        "token_ids": [],
        "completion_tokens": 0,
        "error_code": error.code,
        "error": error.message.encode(errors="backslashreplace").decode(),
    }
