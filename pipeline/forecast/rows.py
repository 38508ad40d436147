"""Tries rows, all of them or a sample, as a worker would."""

import dataclasses
import itertools
import os
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine import Request
from pipeline.config import Config
from pipeline.job import too_many_errors, wanted_columns
from pipeline.prompts import PromptPlan
from pipeline.sources import Source
from pipeline.tasks import Record, Sample, Task

SCAN_SECONDS = 12
STRETCHES, STRETCH_ROWS = 64, 32  # neighbours are taken together, since they often share prefixes
IMAGE_STRETCH_ROWS = 1
SHOWN_PROMPTS, SHOWN_CHARACTERS, SHOWN_ERRORS = 2, 2000, 5


class Survey:
    def __init__(self, config: Config, source: Source) -> None:
        self._config = config
        self._source = source
        self.rows, self._all_counted = 0, True
        deadline = time.monotonic() + SCAN_SECONDS
        for _ in source.scan(config.limit, ()):
            self.rows += 1
            if time.monotonic() > deadline:
                self._all_counted = False
                break
        self.columns = source.scanned_columns()
        self.count = f"{'' if self._all_counted else 'at least '}{self.rows:,}"
        self.longest = 0  # prompt and completion
        self._tried = 0
        self._failures: Counter[str] = Counter()

    def describe(self, task: Task, prompts: PromptPlan, tokenizer: Any) -> Iterator[str]:
        requests, errors = [], []
        for samples, records in self._try(task, prompts):
            self._tried += 1
            if samples:  # without its images, which are large
                request = samples[0].request
                marks = [int.from_bytes(image.digest) for _, image in request.images]
                requests.append((dataclasses.replace(request, images=()), marks))
            else:
                self._failures[records[0]["error_code"]] += 1
                errors.append("  row {row_index}: {error_code}: {error}".format_map(records[0]))
        if self._tried < self.rows:
            yield f"The figures are estimates, from a sample of {self._tried:,} of those rows."
        for request, _ in requests[:SHOWN_PROMPTS]:
            text = tokenizer.decode(list(request.prompt), clean_up_tokenization_spaces=False)
            yield f"\nRow {request.id}, in {len(request.prompt):,} tokens:\n{_abridged(text)}"
        scale = self.rows / max(1, self._tried)
        codes = "".join(f", {n * scale:,.0f} {code}" for code, n in self._failures.most_common())
        yield f"\nRows that would fail: {len(errors) * scale:,.0f}{codes}."
        yield from errors[:SHOWN_ERRORS]
        if requests:
            yield from self._tokens(requests, scale)

    def verdict(self) -> str | None:
        return too_many_errors(self._failures, self._tried, self._config.max_error_rate)

    def _try(self, task: Task, prompts: PromptPlan) -> Iterator[tuple[list[Sample], list[Record]]]:
        wanted = wanted_columns(self._config, prompts, self.columns)
        size = IMAGE_STRETCH_ROWS if task.model.sees_images else STRETCH_ROWS
        edges = sorted({self.rows * stretch // STRETCHES for stretch in range(STRETCHES + 1)})
        for start, end in itertools.pairwise(edges):
            rows = self._source.read(start, min(end, start + size), self.columns, wanted)
            for index, row in enumerate(rows.values, start):
                folder = self._source.folder_of(index) if task.model.sees_images else Path()
                yield task.start(index, row, folder)

    def _tokens(self, requests: list[tuple[Request, list[int]]], scale: float) -> Iterator[str]:
        lengths = [len(request.prompt) for request, _ in requests]
        answers = [request.most_tokens for request, _ in requests]
        self.longest = max(n + max(tokens) for n, tokens in zip(lengths, answers, strict=True))
        yield (
            f"Prompt tokens: {sum(lengths) * scale:,.0f}; from {min(lengths):,} to "
            f"{max(lengths):,} in a row, with a median of {statistics.median(lengths):,.0f}."
        )
        yield f"Completion tokens: at most {sum(map(sum, answers)) * scale:,.0f}."
        # Each prompt needs only what it does not share with the one sorted before it.
        ordered = sorted((marks, list(request.prompt)) for request, marks in requests)
        shared = sum(
            len(os.path.commonprefix([ours, theirs]))
            for (images, ours), (their_images, theirs) in itertools.pairwise(ordered)
            if images == their_images
        )
        yield f"Shared prefixes save {shared / sum(lengths):.0%} of the prompt tokens."


def _abridged(text: str) -> str:
    half, cut = SHOWN_CHARACTERS // 2, len(text) - SHOWN_CHARACTERS
    text = f"{text[:half]}\n[{cut:,} more characters]\n{text[-half:]}" if cut > 0 else text
    # Escaped, or a row could send commands to the terminal.
    safe = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    return "\n".join(f"  | {line}" for line in safe.split("\n"))
