"""`task=embed` for a Batch file, whose lines may list several inputs. Each is a sample."""

import dataclasses
import hashlib
from typing import Any

import numpy as np

from engine import Request, SampleTokens
from pipeline.base.errors import RowError
from pipeline.prompts import embedding_lines
from pipeline.prompts.encoder import Encoded
from pipeline.store.checkpoints import Trace
from pipeline.tasks.pooled import Embed
from pipeline.tasks.task import PendingRow, Record, Sample, as_request_hash, failed


@dataclasses.dataclass(slots=True)
class Input(Sample):
    dimensions: int | None = None  # that its line asks for


class EmbedLines(Embed):
    def value(self, row: dict[str, Any]) -> str | list[Any]:
        return embedding_lines.inputs_of(row)[0]

    def samples(self, row: PendingRow, encoded: Encoded) -> list[Sample]:
        line = row.prompt.row
        alone = super().samples(row, encoded)
        for given in embedding_lines.inputs_of(line)[1:]:
            prompt = self.prompt_input({"body": {"input": given}}, row.sampling, row.prompt.read)
            own_row = dataclasses.replace(row, prompt=prompt)
            alone += super().samples(own_row, self.encoder.encode(*prompt))
        # A row's samples share a request, which `split` takes apart again.
        prompts = {number: sample.request.prompt for number, sample in enumerate(alone)}
        request = dataclasses.replace(alone[0].request, continuations=prompts)
        dimensions = embedding_lines.dimensions_of(line)
        samples: list[Sample] = []
        for number, sample in enumerate(alone):
            digest = sample.trace.request_hash
            if dimensions:
                digest = as_request_hash(hashlib.sha256(f"{digest} {dimensions}".encode()))
            record = sample.record | {"sample_index": number, "request_hash": digest}
            samples.append(Input(request, record, Trace(digest), dimensions=dimensions))
        return samples

    def split(self, request: Request) -> list[Request]:
        prompts = request.continuations or {}
        return [
            dataclasses.replace(request, prompt=prompts[n], continuations=None, sampled={n: ()})
            for n in request.samples
        ]

    def prompt_length(self, sample: Sample) -> int:
        return sample.record["prompt_tokens"]

    def advance(self, sample: Sample, new: SampleTokens) -> Record:
        assert isinstance(sample, Input)
        record = super().advance(sample, new)
        vector = record.get("embedding")
        if vector is None or sample.dimensions in (None, len(vector)):
            return record
        if len(vector[: sample.dimensions]) != sample.dimensions:
            problem = f"body.dimensions is more than the embedding's {len(vector)}"
            return sample.record | failed(RowError("bad_params", problem))
        kept = vector[: sample.dimensions].astype(np.float64)
        if self.pooler.normalize:
            kept /= np.sqrt(np.square(kept).sum()) or 1
        return record | {"embedding": kept.astype(np.float32)}
