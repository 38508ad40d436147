"""Spends each step's token budget: first on running sequences, then on waiting ones, in order.

Order is kept because the kernels read a shared prefix once for neighbours in the batch.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from engine.config import Limits
from engine.errors import CacheTooSmall
from engine.scheduling.blocks import BlockPool
from engine.scheduling.sequence import Sequence, Target
from engine.step import Seated, Step

Scored = list[tuple[Sequence, Target]]


@dataclass
class Stats:
    computed_prompt_tokens: int = 0
    preemptions: int = 0
    steps: int = 0
    peak_blocks: int = 0  # in use at one time, by sequences or as cached prefixes


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.num_blocks, limits.max_idle_blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # an ordered set, oldest first
        self.stats = Stats()
        self._seats = list(range(limits.max_num_seqs))

    def schedule(self, refills: Iterator[None]) -> tuple[Step, list[Sequence], Scored]:
        """The next step, and what is behind each of its draws and scores.

        Each of the `refills` adds to `waiting`, and is taken only when that is empty.
        """
        step, drawn, scored = Step(), list[Sequence](), Scored()
        budget, size = self.limits.max_num_batched_tokens, self.limits.block_size
        # This loop is most of the host's work in a step, so its common path makes no call.
        for sequence in self._candidates(step, refills):
            start, end, seat = sequence.computed, sequence.length, sequence.seat
            in_flight = end > len(sequence.tokens)
            if seat is None or end == sequence.max_length or (in_flight and sequence.needs_history):
                continue
            if end > (held := len(sequence.blocks)) * size:
                if not self._grow(sequence):
                    continue
                step.new_blocks.append((seat, held, sequence.blocks[held:]))
            if end - start > budget:
                end = start + budget
            else:
                sequence.length += 1
                if sequence.targets is None:
                    step.draws.append(len(step.seats))
                    drawn.append(sequence)
            if in_flight:
                step.tokens.append(~seat)
            else:
                step.tokens += sequence.tokens[start:end]
            if start < sequence.prompt_length:
                self._publish(sequence, start, min(end, sequence.prompt_length))
                self._mark(sequence, start, end, step, scored)
            step.seats.append(seat)
            step.starts.append(start)
            step.counts.append(end - start)
            sequence.computed = end
            if not (budget := budget - (end - start)):
                break
        self.stats.steps += bool(step.counts)
        self.stats.peak_blocks = self.pool.touched
        return step, drawn, scored

    def finish(self, sequence: Sequence) -> None:
        """A waiting sequence is only marked, and dropped when it reaches the front."""
        sequence.finished = True
        self._unseat(sequence)

    def _candidates(self, step: Step, refills: Iterator[None]) -> Iterator[Sequence]:
        """The running sequences, then waiting ones, each admitted only when it is asked for."""
        preemptions, running, stages = self.stats.preemptions, self.running, self.limits.stages
        if stages == 1:
            yield from list(running)
        else:
            # The first stage cannot see a token in flight. Each step takes only its share of the
            # sequences, which leaves work for the other stages.
            yield from [s for s in running if not s.in_flight][: -(-len(running) // stages)]
        while self.stats.preemptions == preemptions and (sequence := self._admit(refills)):
            assert sequence.seat is not None
            seated = Seated(sequence.seat, sequence.request, sequence.stream, sequence.tokens)
            step.seated.append(seated)
            step.new_blocks.append((sequence.seat, 0, sequence.blocks[:]))
            yield sequence

    @staticmethod
    def _mark(sequence: Sequence, start: int, end: int, step: Step, scored: Scored) -> None:
        """Notes the images and the scored tokens of the chunk that has just joined the step."""
        shift, targets = len(step.tokens) - end, sequence.targets
        for at, image in sequence.request.images:
            if (first := max(at, start)) < (last := min(at + image.tokens, end)):
                step.images.append((shift + first, image, first - at, last - at))
        while targets and targets[0].position < end:
            scored.append((sequence, target := targets.popleft()))
            top = sequence.request.params.logprobs or 0
            step.scores.append((shift + target.position, target.token, top))

    def _publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offers prompt blocks to this very step. A scheduled chunk is never taken back, and every
        layer writes all of its KV before reading any."""
        self.stats.computed_prompt_tokens += end - start
        size = self.limits.block_size
        for index in range(start // size, end // size):
            self.pool.publish(sequence.blocks[index], sequence.digests[index])

    def _grow(self, sequence: Sequence) -> bool:
        """Gives the sequence one more block, preempting the youngest until there is one."""
        while (blocks := self.pool.acquire([], 1)) is None:
            youngest = next(reversed(self.running))
            self._unseat(youngest)
            self.waiting.appendleft(youngest)
            self.stats.preemptions += 1
            if youngest is sequence:
                return False
        sequence.blocks.extend(blocks)
        return True

    def _admit(self, refills: Iterator[None]) -> Sequence | None:
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
        if self._seats and not self.waiting:
            next(refills, None)
        if not self.waiting or not self._seats or self.waiting[0].in_flight:
            return None
        sequence, size = self.waiting[0], self.limits.block_size
        needed = -(-sequence.length // size)
        if needed > self.pool.size:
            if self.running:  # let them finish first
                return None
            raise CacheTooSmall(sequence.request.id, sequence.length, self.pool.size * size)
        # A hit ends before the first position whose logits are needed.
        first = sequence.targets[0].position if sequence.targets else sequence.length - 1
        hits = self.pool.lookup(sequence.digests[: first // size])
        # A spare block for each running sequence, or admitting would soon mean preempting.
        blocks = self.pool.acquire(hits, needed - len(hits), spare=len(self.running))
        if blocks is None:
            return None
        sequence.blocks.extend(blocks)
        sequence.computed = len(hits) * size
        sequence.seat = self._seats.pop()
        self.running[self.waiting.popleft()] = None
        return sequence

    def _unseat(self, sequence: Sequence) -> None:
        # A step in flight may still write these blocks, but it ends before any later step starts.
        if sequence.seat is not None:
            del self.running[sequence]
            self._seats.append(sequence.seat)
            self.pool.release(sequence.blocks)
            sequence.blocks.clear()
            sequence.seat = None
