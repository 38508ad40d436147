"""`prompt.rolling`: a text of any length, scored in the windows of lm-evaluation-harness.

Each window is a sample, so a long text runs in parallel and resumes within a window.
"""

import dataclasses
import sys
from array import array
from typing import Any

from engine import Request
from pipeline.base.errors import RowError
from pipeline.config.schema import Sampling
from pipeline.prompts.encoder import Encoded, PromptInput
from pipeline.store.checkpoints import Trace
from pipeline.tasks.score import Score
from pipeline.tasks.task import PendingRow, Read, Record, Sample, as_request_hash


class RollingScore(Score):
    @property
    def _window(self) -> int:
        return self.capped(self.model.max_model_len)

    def prompt_input(self, row: dict[str, Any], sampling: Sampling, read: Read) -> PromptInput:
        value, answers = self._texts(row)
        if answers:
            raise RowError("bad_row", "prompt.rolling scores whole texts, and this is a chat")
        return PromptInput(row, value, sys.maxsize, read)

    def samples(self, row: PendingRow, encoded: Encoded) -> list[Sample]:
        encoded = self._with_context(encoded, scores_prompt=True)
        (tokens,) = encoded.endings
        starts = range(0, len(tokens), self._window)
        windows = [array("i", tokens[start : start + self._window]) for start in starts]
        params = self._params(row.sampling)
        request = row.request(encoded, params, continuations=dict(enumerate(windows)))

        # A text that fits in one window has the hash that it has without prompt.rolling.
        settings: list[Any] = [encoded.endings, [], row.sampling.logprobs]
        if len(windows) > 1:
            settings.append(self._window)
        request_hash = as_request_hash(self.digest(request, *settings))
        text = self._whole_text(row.prompt.value, encoded)
        samples = []
        for number in range(len(windows)):
            record = self.record(request, 0, number, request_hash) | {"completion": text}
            samples.append(Sample(request, record, Trace(request_hash)))
        return samples

    def split(self, request: Request) -> list[Request]:
        """A window follows as many tokens as fit: one, unless it is the short last window."""
        windows = request.continuations or {}
        requests = []
        for number, scored in request.samples.items():
            before = windows[number - 1] if number else request.prompt
            room = self._window + 1 - len(windows[number])
            requests.append(
                dataclasses.replace(
                    request,
                    prompt=before[-room:],
                    continuations={number: windows[number]},
                    sampled={number: scored},
                )
            )
        return requests

    def prompt_length(self, sample: Sample) -> int:
        is_first = sample.record["sample_index"] == 0
        return super().prompt_length(sample) if is_first else self._window

    def combine(self, records: list[Record]) -> list[Record]:
        """One record for the whole text."""
        records = sorted(records, key=lambda record: record["sample_index"])
        for record in records:
            if "trace" not in record:  # it failed, or the whole text came from an earlier run
                return [record | {"sample_index": 0}]
        whole = Trace(records[0]["request_hash"])
        for record in records:
            whole.token_ids += record["trace"].token_ids
            whole.token_logprobs += record["trace"].token_logprobs
            whole.top_logprobs += record["trace"].top_logprobs
        return [records[0] | super()._results(whole)]

    def _results(self, trace: Trace) -> Record:
        return {"trace": trace}  # until `combine` has every window's
