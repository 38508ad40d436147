"""What all tasks share: a row becomes one request, and its samples become records."""

import functools
import hashlib
import json
import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pydantic_core

from engine import Checkpoint, Request, SampleTokens, SamplingParams
from pipeline.base.errors import RowError
from pipeline.config.schema import Config, Sampling
from pipeline.model.files import Model
from pipeline.prompts.encoder import Encoded, PromptEncoder, PromptInput
from pipeline.prompts.expressions import Expression
from pipeline.prompts.images import read_image_file
from pipeline.prompts.plan import PromptPlan
from pipeline.sources.source import Row
from pipeline.sources.tables import UpstreamError
from pipeline.store.checkpoints import Trace
from pipeline.tasks.settings import has_batch_settings, row_sampling
from pipeline.tasks.text import Detokenizer, LegacyDetokenizer, StopStrings

Record = dict[str, Any]
Read = Callable[[str], bytes | str]

NOT_FINITE = RowError(
    "non_finite_logits", "the logits are NaN or infinite; after float16, try bfloat16 or float32"
)


@dataclass(slots=True)
class Sample:
    """One completion or continuation, as far as it has come."""

    request: Request
    record: Record
    trace: Trace
    stops: StopStrings | None = None


class InputRow(NamedTuple):
    row_index: int
    row: Row
    folder: Path  # where the paths that it names start from


class Started(NamedTuple):
    """A row's samples to compute, which share one request, or else its error records. A row that
    `where` leaves out has neither."""

    samples: list[Sample]
    records: list[Record]


@dataclass(slots=True)
class PendingRow:
    """A row whose settings are known, and whose prompt is yet to be tokenised."""

    index: int
    sampling: Sampling
    seed: tuple[int, ...]
    prompt: PromptInput

    def request(self, encoded: Encoded, params: SamplingParams, **fields: Any) -> Request:
        # Thousands wait in a worker, and a list takes ten times the memory.
        prompt = array("i", encoded.ids)
        return Request(self.index, prompt, params, self.seed, images=encoded.images, **fields)


class Task(ABC):
    def __init__(
        self,
        config: Config,
        model: Model,
        plan: PromptPlan,
        tokenizer: Any,
        read: Callable[[Path], bytes | str] = read_image_file,
    ) -> None:
        self.config = config
        self.model = model
        self.plan = plan
        self.tokenizer = tokenizer
        vision = None
        if model.sees_images or plan.has_images:
            vision = Checkpoint(model.folder, model_config=model.model_config).image_processor()
        self.encoder = PromptEncoder(config.prompt, plan, tokenizer, model.vocab_size, vision)
        self.detokenizer = (LegacyDetokenizer if config.legacy else Detokenizer)(tokenizer)
        self._read = read
        self._skipped = frozenset(config.skip_rows)
        self._where = None
        if config.where is not None and plan.names:  # a plan for no rows knows no columns
            self._where = Expression(config.where, "where", plan.where)

    def start(self, index: int, row: Row, folder: Path) -> Started:
        return self.start_batch([InputRow(index, row, folder)])[0]

    def start_batch(self, rows: Sequence[InputRow]) -> list[Started]:
        """The rows are tokenised together, which uses every core."""
        prepared = [self._prepare(*row) for row in rows]
        prompts = [row.prompt for row in prepared if isinstance(row, PendingRow)]
        encoded = iter(self.encoder.encode_batch(prompts))
        return [
            self._begin(row, next(encoded)) if isinstance(row, PendingRow) else row
            for row in prepared
        ]

    @abstractmethod
    def prompt_input(self, row: dict[str, Any], sampling: Sampling, read: Read) -> PromptInput:
        """What to tokenise. A RowError, here or in `samples`, becomes the row's error records."""

    @abstractmethod
    def samples(self, row: PendingRow, encoded: Encoded) -> list[Sample]:
        """What to compute."""

    def split(self, request: Request) -> list[Request]:
        """What the engine runs for a row's request."""
        return [request]

    def prompt_length(self, sample: Sample) -> int:
        """The tokens that the engine reads as this sample's prompt."""
        return len(sample.request.prompt)

    def reuse(self, sample: Sample, result: Record) -> Record | None:
        """The record, from an earlier run's result for the same request. None computes it again."""
        return result | sample.record

    def advance(self, sample: Sample, new: SampleTokens) -> Record | None:
        """Takes the next tokens, and returns the record if they end the sample."""
        count = len(new.tokens) - 1 if new.finish == "error" else len(new.tokens)
        if sample.stops is None:
            _extend(sample.trace, new, slice(count))
        else:
            # One by one: a later token can change the text of those before it, and the result must
            # not depend on how many arrive together.
            for index in range(count):
                _extend(sample.trace, new, slice(index, index + 1))
                if sample.stops.may_end(sample.trace.token_ids):
                    record = self.finish(sample)
                    if record:
                        return record
        if new.finish == "error":
            return sample.record | failed(self.explain(sample))
        return self.finish(sample) if new.finish else None

    @abstractmethod
    def finish(self, sample: Sample) -> Record | None:
        """The record, if the sample's tokens so far end it."""

    def combine(self, records: list[Record]) -> list[Record]:
        """What is stored of a row whose samples have all ended."""
        return records

    def explain(self, sample: Sample) -> RowError:
        return NOT_FINITE

    def capped(self, room: int) -> int:
        """How many tokens a prompt may have, where the model has this room for it."""
        return min(self.config.prompt.max_tokens or room, room)

    def record(self, request: Request, truncated: int, number: int, digest: str) -> Record:
        return {
            "row_index": request.id,
            "sample_index": number,
            "request_hash": digest,
            "prompt_tokens": len(request.prompt),
            "truncated_tokens": truncated,
        }

    def store_prompt(self, samples: list[Sample]) -> None:
        """Under `prompt.store`. They share a request."""
        if self.config.prompt.store:
            text = self.detokenizer.decode(list(samples[0].request.prompt))
            for sample in samples:
                sample.record["rendered_prompt"] = text

    def digest(self, request: Request, *settings: Any) -> "hashlib._Hash":
        """Of one JSON list, as `json.dumps` spells it: model, task, prompt, images and settings."""
        images = [image.digest.hex() for _, image in request.images]
        before = json.dumps([self.model.fingerprint, self.model.dtype, self.config.task.name])
        # For the long list of ids, this encoder is several times quicker.
        prompt = pydantic_core.to_json(list(request.prompt)).decode().replace(",", ", ")
        after = json.dumps([*images, *settings], sort_keys=True)
        return hashlib.sha256(f"{before[:-1]}, {prompt}, {after[1:]}".encode())

    def tokens(self, trace: Trace, count: int, logprobs: int | None) -> Record:
        """The columns for a trace's first `count` tokens."""
        ids = trace.token_ids[:count]
        values = trace.token_logprobs[:count]
        # A Batch export has no token ids, so there a token's name must keep all of its bytes.
        name = self.detokenizer.lossless_token if self.plan.batch else self.detokenizer.token
        record = {"token_ids": ids, "completion_tokens": count, "logprob": math.fsum(values)}
        if logprobs is not None:
            record["token_logprobs"] = values
            if self.plan.batch:
                record["tokens"] = [*map(name, ids)]
        if logprobs:
            record["top_logprobs"] = [
                [(token, name(token), logprob) for token, logprob in top]
                for top in trace.top_logprobs[:count]
            ]
        return record

    def _prepare(self, index: int, row: Row, folder: Path) -> PendingRow | Started:
        sampling = self.config.sampling
        try:
            if index in self._skipped:
                raise RowError("skipped", "the row is in skip_rows")
            if self._is_left_out(row):
                return Started([], [])
            if isinstance(row, RowError):
                raise row
            batch = self.plan.batch and has_batch_settings(self.config, row)
            sampling, own_settings = row_sampling(self.config, row, batch)
            prompt = self.prompt_input(row, sampling, functools.partial(self._read_in, folder))
        except RowError as error:
            return _failed_row(index, sampling, error)
        seed = (sampling.seed,) if "seed" in own_settings else (sampling.seed, index)
        return PendingRow(index, sampling, seed, prompt)

    def _begin(self, row: PendingRow, encoded: Encoded | RowError) -> Started:
        if isinstance(encoded, RowError):
            return _failed_row(row.index, row.sampling, encoded)
        try:
            samples = self.samples(row, encoded)
        except RowError as error:
            return _failed_row(row.index, row.sampling, error)
        self.store_prompt(samples)
        return Started(samples, [])

    def _is_left_out(self, row: Row) -> bool:
        """A row that cannot be read stays, as an error row."""
        cells = row.cells if isinstance(row, UpstreamError) else row
        return self._where is not None and isinstance(cells, dict) and not self._where.holds(cells)

    def _read_in(self, folder: Path, name: str) -> bytes | str:
        return self._read(folder / name)


def as_request_hash(digest: "hashlib._Hash") -> str:
    return digest.hexdigest()[:32]


def _extend(trace: Trace, new: SampleTokens, part: slice) -> None:
    trace.token_ids += new.tokens[part]
    trace.token_logprobs += new.logprobs[part]
    trace.top_logprobs += new.top_logprobs[part]


def _failed_row(index: int, sampling: Sampling, error: RowError) -> Started:
    counts = {"prompt_tokens": error.prompt_tokens, "truncated_tokens": 0}
    record = failed(error) | counts | {"row_index": index}
    return Started([], [record | {"sample_index": number} for number in range(sampling.n)])


def failed(error: RowError) -> Record:
    return {
        "completion": None,
        "finish_reason": "error",
        "token_ids": [],
        "completion_tokens": 0,
        "error_code": error.code,
        "error": error.message.encode(errors="backslashreplace").decode(),
    }
