"""Spends each step's token budget: on decodes, on unfinished prompts, and on waiting sequences.

Their order is kept, because the kernels read a shared prefix once for neighbours in the batch.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from engine.config import Limits
from engine.errors import CacheTooSmall
from engine.request import Request
from engine.scheduling.builder import StepBuilder
from engine.scheduling.cache_manager import CacheManager, Prefix
from engine.scheduling.decodes import Decodes
from engine.scheduling.forks import Forks, HeldPrompt
from engine.scheduling.partial_hits import PartialHits
from engine.scheduling.prefixes import PinnedPrefixes
from engine.scheduling.sequence import NO_SLOT, Sequence
from engine.sizes import cdiv
from engine.step import BlockCopy, Step


@dataclass
class Stats:
    computed_prompt_tokens: int = 0
    preemptions: int = 0
    steps: int = 0
    peak_slabs: int = 0  # in use at one time, by sequences or as cached prefixes
    drafted_tokens: int = 0  # that steps have verified
    accepted_tokens: int = 0  # of those

    @property
    def peak_blocks(self) -> int:
        """Its first released name."""
        return self.peak_slabs


class Scheduler:
    """A step is `schedule_running`, then `schedule_waiting` as often as needed, then `end_step`."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.caches = CacheManager(limits)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # an ordered set, oldest first
        self.decodes = Decodes(limits)
        self.stats = Stats()
        # Hears of each sequence that ends or is preempted, while it still has its slot.
        self.on_free: Callable[[Sequence], None] = lambda _: None
        # Forks arise only with n > 1 or with choices.
        self._forks = Forks(self.caches)
        # Pins arise only with a window or a recurrent state. Full attention has just the cache.
        self._pins = PinnedPrefixes(self.caches, limits.block_size, limits.prefix_cache)
        self._partial_hits = PartialHits(self.caches, limits)
        self._prefills: list[Sequence] = []  # running, and not caught up when the step began
        self._admissions = itertools.count()
        self._free_slots = list(range(limits.max_num_seqs))

    def expect(self, requests: Iterable[Request]) -> None:
        self._pins.expect(requests)

    def schedule_running(self) -> StepBuilder:
        builder = StepBuilder(self.limits.max_num_batched_tokens, self.decodes)
        # With pp > 1, a step takes only its share, which leaves work for the other stages.
        share = cdiv(len(self.running), self.limits.stages)
        decodes = self.decodes.ready()[: min(share, builder.budget)]
        decodes = self._make_room_for_decodes(decodes, builder)
        builder.add_decodes(decodes)
        for sequence in self._prefills[: share - len(decodes)]:
            if builder.budget and sequence.slot != NO_SLOT:  # an older one may have preempted it
                self._schedule_chunk(sequence, builder)
        return builder

    def schedule_waiting(self, builder: StepBuilder) -> bool:
        """Admits waiting sequences in order. Returns whether the step has room for more still."""
        while builder.admits and builder.budget and self._free_slots:
            while self.waiting and self.waiting[0].finished:
                self.waiting.popleft()
            if not self.waiting:
                return True
            if not self._admit(self.waiting[0], builder):
                builder.admits = False
        return False

    def end_step(self, builder: StepBuilder) -> None:
        self._forks.end_step(builder.step)
        self._partial_hits.end_step()
        self.caches.end_step()
        for sequence in builder.chunked:
            self.caches.slide(sequence)
        self._prefills = [s for s in self._prefills if s.prefilling]
        if builder.step.tokens:
            self.stats.steps += 1
        self.stats.peak_slabs = self.caches.slabs.touched

    def finish(self, sequence: Sequence) -> None:
        """A waiting sequence is only marked, and dropped when it reaches the front."""
        sequence.finished = True
        self._forks.remove(sequence)
        self._pins.dropped(sequence)
        if sequence.request.followed and sequence.decoding and self.limits.prefix_cache:
            self.caches.keep_for_next_turn(sequence)
        if sequence.slot != NO_SLOT:
            self._free(sequence)

    def reset(self) -> None:
        """For when every sequence has finished."""
        self.waiting.clear()
        self._pins.expect_nothing()
        self.caches.slabs.max_idle = self.limits.max_idle_slabs
        self.stats = Stats()

    def _make_room_for_decodes(self, slots: np.ndarray, builder: StepBuilder) -> np.ndarray:
        """Gives a block to each that needs one, and returns the slots that are not preempted."""
        while not self.caches.grow(self.decodes.starting_a_block(slots), builder.step):
            self._preempt(builder)
            slots = np.setdiff1d(slots, self._free_slots, assume_unique=True)
        return slots

    def _preempt(self, builder: StepBuilder) -> None:
        """Frees the youngest sequence's blocks. The last one goes only after the held prefixes."""
        if len(self.running) == 1 and self._release_prefixes():
            return
        youngest = next(reversed(self.running))
        self._free(youngest)
        self.waiting.appendleft(youngest)
        self.stats.preemptions += 1
        builder.admits = not self.running  # there is no room for more, unless nothing is left

    def _schedule_chunk(self, sequence: Sequence, builder: StepBuilder) -> None:
        start = sequence.computed
        end = self._make_room_for_chunk(sequence, builder)
        if end == start:
            return
        token_offset = builder.add_chunk(sequence, end)
        prompt_end = min(end, sequence.prompt_length)
        self.stats.computed_prompt_tokens += max(0, prompt_end - start)
        self.caches.publish(sequence, start, prompt_end)
        if sequence.retain_at:
            self._retain_prefixes(sequence, token_offset, builder.step)

    def _make_room_for_chunk(self, sequence: Sequence, builder: StepBuilder) -> int:
        """Returns where the chunk ends. One that has to wait lets no new sequence pass it."""
        start = sequence.computed
        least = sequence.shortest_chunk_end
        end = self.caches.chunk_end(sequence, min(sequence.length, start + builder.budget))
        end = sequence.request.chunk_end(start, end)
        while end >= least and sequence.slot != NO_SLOT:
            if self.caches.extend(sequence, end, builder.step):
                return end
            if end > least:  # a window takes its blocks chunk by chunk, so a shorter one may fit
                end = max(least, sequence.request.chunk_end(start, (start + end) // 2))
            elif builder.step.empty:  # or preempting could have to take a chunk back
                self._preempt(builder)
            else:
                break
        builder.admits = not self.running
        return start

    def _admit(self, sequence: Sequence, builder: StepBuilder) -> bool:
        """Starts the first in line, if it can. Returns whether to go on admitting."""
        if sequence.in_flight:  # it was preempted, and its last token has yet to arrive
            return False
        if sequence.siblings.computing_prompt:  # it will be a fork of that
            return False
        if prompt := self._forks.held_for(sequence):
            return self._admit_fork(sequence, prompt, builder)
        return self._admit_prefill(sequence, builder)

    def _admit_prefill(self, sequence: Sequence, builder: StepBuilder) -> bool:
        """The usual way in: look up the prefix cache, allocate blocks, schedule a chunk."""
        hit = self._lookup(sequence)
        if hit is None:
            return False
        sequence.retain_at = self._lengths_to_retain(sequence, hit.length)
        copies = self._allocate(sequence, hit)
        if copies is None:
            return self._make_do_with_less(sequence)
        self._start(sequence, builder)
        sequence.siblings.leader = sequence
        self._pins.pin(sequence, hit)
        copied = self.caches.copy_before(copies, builder.step)
        self._partial_hits.started(sequence, hit, deferred=not copied)
        if copied:  # or else its tokens wait a step
            self._schedule_chunk(sequence, builder)
        return True

    def _admit_fork(self, sequence: Sequence, prompt: HeldPrompt, builder: StepBuilder) -> bool:
        """A sibling has computed its whole prompt."""
        sequence.retain_at.clear()
        copies = self._allocate(sequence, prompt.prefix)
        if copies is None:
            return self._make_do_with_less(sequence)
        self._start(sequence, builder)
        self.caches.copy_after(copies, builder.step)
        builder.add_fork(sequence, prompt.token_index)
        return True

    def _lookup(self, sequence: Sequence) -> Prefix | None:
        """Its longest cache hit, or None if it should wait for a longer one to be pinned."""
        if not sequence.shares_prefixes:
            return self.caches.no_prefix
        block_hashes = sequence.block_hashes[: sequence.max_hit_length // self.limits.block_size]
        hit = self._partial_hits.extend(sequence, self.caches.lookup(block_hashes))
        return self._pins.longest(block_hashes, hit)

    def _allocate(self, sequence: Sequence, prefix: Prefix) -> list[BlockCopy] | None:
        # A spare block for each running sequence, or admitting would soon mean preempting.
        return self.caches.allocate(sequence, prefix, spare=len(self.running))

    def _start(self, sequence: Sequence, builder: StepBuilder) -> None:
        """Moves the first in line, which has its blocks, from waiting to running."""
        self.waiting.popleft()
        self.running[sequence] = None
        self._prefills.append(sequence)
        if sequence.request.followed:  # what it leaves in the cache is known to be wanted again
            self.caches.slabs.max_idle = self.limits.num_slabs
        sequence.slot = self._free_slots.pop()
        sequence.admission = next(self._admissions)
        builder.add_new(sequence)
        self.caches.add_tables(sequence, builder.step)
        self._forks.remove(sequence)
        self._pins.started(sequence)

    def _lengths_to_retain(self, sequence: Sequence, computed: int) -> deque[int]:
        """Of the prefixes that it will compute for others: those to pin, and then one to fork."""
        if not sequence.shares_prefixes:
            return deque()
        to_pin = self._pins.lengths_to_retain(sequence, computed)
        return deque(to_pin + self._forks.lengths_to_retain(sequence, computed))

    def _retain_prefixes(self, sequence: Sequence, token_offset: int, step: Step) -> None:
        """Hands those that its chunk has reached to the forks or the pins."""
        while sequence.retain_at and sequence.retain_at[0] <= sequence.computed:
            prefix = self.caches.retain(sequence, sequence.retain_at.popleft(), step)
            if prefix.length == len(sequence.request.prompt):
                self._forks.hold(sequence, prefix, token_index=token_offset + prefix.length - 1)
            else:
                self._pins.pin(sequence, prefix)
            self.caches.release(prefix.tables)

    def _make_do_with_less(self, sequence: Sequence) -> bool:
        """It does not fit. Returns whether to try again, without something that only saves work."""
        if self.running:  # let them finish first
            return False
        if self._release_prefixes():
            return True
        if not sequence.shares_prefixes:
            raise CacheTooSmall(sequence.request.id, sequence.length, self.limits.cache_tokens)
        sequence.shares_prefixes = False
        return True

    def _release_prefixes(self) -> bool:
        """Gives up the forks' prompt, or else the pins. Returns whether there was either."""
        return self._forks.release() or self._pins.release()

    def _free(self, sequence: Sequence) -> None:
        self.on_free(sequence)
        # A step in flight may still write these blocks, but it ends before any later step starts.
        del self.running[sequence]
        if sequence.decoding:
            self.decodes.remove(sequence)
        elif sequence in self._prefills:
            self._prefills.remove(sequence)
        self._free_slots.append(sequence.slot)
        self.caches.release(sequence.tables)
        self._pins.freed(sequence)
        sequence.tables = []
        sequence.slot = NO_SLOT
        sequence.decoding = False
        if sequence.siblings.leader is sequence:
            sequence.siblings.leader = None
