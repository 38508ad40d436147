"""Tries rows, all of them or a sample, as a worker would."""

import dataclasses
import heapq
import itertools
import os
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from engine import Request
from pipeline.config.schema import Config
from pipeline.prepare.job import too_many_errors, wanted_columns
from pipeline.prompts.plan import PromptPlan
from pipeline.sources.source import Source
from pipeline.tasks.task import Record, Sample, Task

SCAN_SECONDS = 12
STRETCHES = 64
STRETCH_ROWS = 32  # neighbours are taken together, since they often share prefixes
IMAGE_STRETCH_ROWS = 1
LARGEST_ROWS = 32
SHOWN_PROMPTS = 2
SHOWN_CHARACTERS = 2000
SHOWN_ERRORS = 5


class Survey:
    def __init__(self, config: Config, source: Source) -> None:
        self._config = config
        self._source = source
        self.rows = 0
        self._all_counted = True
        self._largest = [index for _, index in heapq.nlargest(LARGEST_ROWS, self._scan())]
        self.columns = source.scanned_columns()
        self.count = f"{'' if self._all_counted else 'at least '}{self.rows:,}"
        self.longest = 0  # prompt and completion
        self._tried = 0
        self._left_out = 0  # by `where`
        self._failures: Counter[str] = Counter()
        self._truncations: list[int] = []  # the tokens that each truncated row loses
        self._truncations_of_largest: list[int] = []

    def describe(self, task: Task, prompts: PromptPlan) -> Iterator[str]:
        requests = []
        errors = []
        for samples, records in self._try(task, prompts, self._stretches(task)):
            self._tried += 1
            if samples:  # without its images, which are large
                request = samples[0].request
                image_ids = [int.from_bytes(image.digest) for _, image in request.images]
                requests.append((dataclasses.replace(request, images=()), image_ids))
                self._truncations += _truncation_of(samples)
            elif not records:
                self._left_out += 1
            else:
                self._failures[records[0]["error_code"]] += 1
                errors.append("  row {row_index}: {error_code}: {error}".format_map(records[0]))
        if self._tried < self.rows:
            yield f"The figures are estimates, from a sample of {self._tried:,} of those rows."
            if self._config.prompt.truncate != "error" and not self._truncations:
                self._try_largest(task, prompts)
                if not self._truncations_of_largest:
                    yield "prompt.truncate cuts none of the sample, but may cut other rows."
        if self._left_out:
            yield f"where leaves out {self._left_out * self._scale:,.0f} of {self.count} rows."
            if self._left_out == self._tried:
                yield "Warning: where is true of none of the rows that were tried."
        for request, _ in requests[:SHOWN_PROMPTS]:
            tokens = self._shown(request)
            text = task.detokenizer.decode(tokens)
            yield f"\nRow {request.id}, in {len(tokens):,} tokens:\n{_abridged(text)}"
        scale = self._scale
        codes = "".join(f", {n * scale:,.0f} {code}" for code, n in self._failures.most_common())
        yield f"\nRows that would fail: {len(errors) * scale:,.0f}{codes}."
        yield from errors[:SHOWN_ERRORS]
        if requests:
            split = [(each, image_ids) for row, image_ids in requests for each in task.split(row)]
            yield from self._tokens(task, split)

    def warnings(self) -> Iterator[str]:
        if cut := self._truncation():
            rolls = self._config.task.name == "score"
            advice = " prompt.rolling scores whole texts of any length." if rolls else ""
            yield f"Warning: prompt.truncate would cut {cut}.{advice}"
        if failed := self._failures.total() - self._failures["skipped"]:
            yield f"Warning: {failed * self._scale:,.0f} of {self.count} rows would FAIL."

    def verdict(self) -> str | None:
        admitted = self._tried - self._left_out
        return too_many_errors(self._failures, admitted, self._config.max_error_rate)

    @property
    def _scale(self) -> float:
        return self.rows / max(1, self._tried)

    def _scan(self) -> Iterator[tuple[int, int]]:
        """Counts the rows, for a while. It gives each one's size and index."""
        deadline = time.monotonic() + SCAN_SECONDS
        for size, _ in self._source.scan(self._config.limit, ()):
            yield size, self.rows
            self.rows += 1
            if time.monotonic() > deadline:
                self._all_counted = False
                return

    def _truncation(self) -> str | None:
        if self._truncations:
            tokens = sum(self._truncations) * self._scale
            rows = len(self._truncations) * self._scale
            return f"{tokens:,.0f} tokens from {rows:,.0f} of {self.count} rows"
        if cuts := self._truncations_of_largest:
            return f"at least {sum(cuts):,} tokens from {len(cuts):,} of {self.count} rows"
        return None

    def _try_largest(self, task: Task, prompts: PromptPlan) -> None:
        """A sample seldom holds the few rows that are too long."""
        spans = [range(index, index + 1) for index in sorted(self._largest)]
        for samples, _ in self._try(task, prompts, spans):
            self._truncations_of_largest += _truncation_of(samples)

    def _stretches(self, task: Task) -> list[range]:
        size = IMAGE_STRETCH_ROWS if task.plan.has_images else STRETCH_ROWS
        edges = sorted({self.rows * stretch // STRETCHES for stretch in range(STRETCHES + 1)})
        stretches = []
        for edge, end in itertools.pairwise(edges):
            start = self._source.cheap_start(range(edge, end - size + 1))
            stretches.append(range(start, min(end, start + size)))
        return stretches

    def _try(
        self, task: Task, prompts: PromptPlan, spans: list[range]
    ) -> Iterator[tuple[list[Sample], list[Record]]]:
        wanted = wanted_columns(self._config, prompts, self.columns)
        columns = self.columns.only(wanted)
        for span in spans:
            rows = self._source.read(span.start, span.stop, columns, wanted)
            for index, row in enumerate(rows.values, span.start):
                folder = self._source.folder_of(index) if task.plan.has_images else Path()
                yield task.start(index, row, folder)

    def _shown(self, request: Request) -> list[int]:
        """The prompt, and under `score` all that is scored after it."""
        scored = request.continuations if self._config.task.name == "score" else None
        return [*request.prompt, *itertools.chain.from_iterable((scored or {}).values())]

    def _length(self, request: Request) -> int:
        """Under `score` the engine reads the text too, but for its last token."""
        scored = sum(request.most_tokens) - 1 if self._config.task.name == "score" else 0
        return len(request.prompt) + scored

    def _room(self, request: Request) -> int:
        """The tokens that it needs in the cache."""
        answer = 0 if self._config.task.pools else max(request.most_tokens)
        return len(request.prompt) + answer

    def _tokens(self, task: Task, requests: list[tuple[Request, list[int]]]) -> Iterator[str]:
        self.longest = max(self._room(request) for request, _ in requests)
        lengths = [self._length(request) for request, _ in requests]
        place = "window" if self._config.prompt.rolling else "row"
        yield (
            f"Prompt tokens: {sum(lengths) * self._scale:,.0f}; from {min(lengths):,} to "
            f"{max(lengths):,} in a {place}, with a median of {statistics.median(lengths):,.0f}."
        )
        if not self._config.task.pools:
            answers = sum(sum(request.most_tokens) for request, _ in requests)
            yield f"Completion tokens: at most {answers * self._scale:,.0f}."
        elif task.model.model_config.pooler.whole_prompts:
            return
        # Each prompt needs only what it does not share with the one sorted before it.
        ordered = sorted((image_ids, list(request.prompt)) for request, image_ids in requests)
        shared = sum(
            len(os.path.commonprefix([ours, theirs]))
            for (images, ours), (their_images, theirs) in itertools.pairwise(ordered)
            if images == their_images
        )
        yield f"Shared prefixes save {shared / sum(lengths):.0%} of the prompt tokens."


def _truncation_of(samples: list[Sample]) -> list[int]:
    """The tokens that a row loses, if it loses any."""
    if samples and samples[0].record["truncated_tokens"]:
        return [samples[0].record["truncated_tokens"]]
    return []


def _abridged(text: str) -> str:
    excess = len(text) - SHOWN_CHARACTERS
    if excess > 0:
        half = SHOWN_CHARACTERS // 2
        text = f"{text[:half]}\n[{excess:,} more characters]\n{text[-half:]}"
    # Escaped, or a row could send commands to the terminal.
    safe = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    return "\n".join(f"  | {line}" for line in safe.split("\n"))
