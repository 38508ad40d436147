"""Writes the scheduler's decisions into a step, and remembers whose tokens it will give."""

from array import array

import numpy as np

from engine.scheduling.decodes import Decodes, Recipients
from engine.scheduling.sequence import Sequence, Target
from engine.step import Fork, NewRequest, Score, Step, integers


class StepBuilder:
    def __init__(self, budget: int, decodes: Decodes) -> None:
        self.step = Step()
        self.budget = budget  # tokens that are left
        self.admits = True  # whether waiting sequences may still join
        self.chunked: list[Sequence] = []  # those with a prefill chunk in the step
        self.scored: list[tuple[Sequence, Target]] = []  # in the order of the step's scores
        self._decodes = decodes

    def add_new(self, sequence: Sequence) -> None:
        slot = sequence.slot
        self.step.new_requests.append(
            NewRequest(slot, sequence.request, sequence.stream, sequence.tokens)
        )
        self.step.new_image_spans.append((slot, sequence.request.image_spans))

    def add_decodes(self, slots: np.ndarray) -> None:
        """One token of each. They come first."""
        tokens, positions = self._decodes.advance(slots)
        self._set_decodes(tokens, slots, positions)
        self.budget -= len(slots)

    def add_drafts(self, drafts: list[list[int]]) -> None:
        """Puts a draft behind each decode, as more decodes. The step has nothing else yet."""
        step = self.step
        counts = np.array([1 + len(draft) for draft in drafts])
        depths = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        draft_chunks = np.flatnonzero(depths)
        tokens = np.repeat(step.tokens, counts)
        tokens[draft_chunks] = [token for draft in drafts for token in draft]
        positions = np.repeat(step.starts, counts) + depths
        self._set_decodes(tokens, np.repeat(step.slots, counts), positions)
        step.draft_chunks = _from_numpy(draft_chunks)
        self.budget -= len(draft_chunks)

    def add_chunk(self, sequence: Sequence, end: int) -> int:
        """Its uncomputed tokens up to `end`.

        Returns what to add to one of its positions to get that token's index in the step.
        """
        step = self.step
        start = sequence.computed
        offset = len(step.tokens) - start
        if end == sequence.length:
            self._reserve_next_token(sequence)
        tokens = sequence.tokens[start:end]
        step.add_chunk(sequence.slot, start, tokens, then_sample=sequence.decoding)
        self._add_images(sequence, start, end, offset)
        sequence.computed = end
        self._add_scores(sequence, offset)
        self.budget -= end - start
        self.chunked.append(sequence)
        return offset

    def add_fork(self, sequence: Sequence, token_index: int) -> None:
        """Its prompt ends at `token_index`. Its own tokens wait for the next step."""
        sequence.computed = len(sequence.request.prompt)
        self._add_scores(sequence, offset=token_index - (sequence.computed - 1))
        if sequence.computed == sequence.length:
            self._reserve_next_token(sequence)
        if sequence.decoding:
            self.step.forks.append(Fork(sequence.slot, token_index))

    def recipients(self) -> Recipients:
        """Of the finished step: its sampled chunks, and then its forks."""
        step = self.step
        slots = np.take(step.slots, step.sampled_chunks)
        if step.forks:
            slots = np.append(slots, [fork.slot for fork in step.forks])
        return self._decodes.recipients(slots)

    def _set_decodes(self, tokens: np.ndarray, slots: np.ndarray, positions: np.ndarray) -> None:
        step = self.step
        step.tokens = _from_numpy(tokens)
        step.slots = _from_numpy(slots)
        step.starts = _from_numpy(positions)
        step.counts = integers([1]) * len(slots)
        step.sampled_chunks = _from_numpy(np.arange(len(slots)))

    def _reserve_next_token(self, sequence: Sequence) -> None:
        """For when its last token is scheduled. Unless it is scored, it decodes from now on.

        A scored sequence then has its `max_length`, and only waits for its results.
        """
        sequence.length += 1
        if sequence.targets is None:
            sequence.decoding = True
            self._decodes.add(sequence)

    def _add_images(self, sequence: Sequence, start: int, end: int, offset: int) -> None:
        """The parts of its images that lie between these positions."""
        for position, image in sequence.request.images:
            first = max(position, start)
            last = min(position + image.tokens, end)
            if first < last:
                self.step.images.append((offset + first, image, first - position, last - position))

    def _add_scores(self, sequence: Sequence, offset: int) -> None:
        """Those of its targets whose positions are now computed."""
        targets = sequence.targets
        top = sequence.request.params.logprobs or 0
        while targets and targets[0].position < sequence.computed:
            target = targets.popleft()
            self.scored.append((sequence, target))
            self.step.scores.append(Score(offset + target.position, target.token, top))


def _from_numpy(values: np.ndarray) -> "array[int]":
    return array("i", values.astype(np.int32).tobytes())
