"""Puts drafts into a step, and keeps those of its results that the drafts led to rightly.

Each draft token is a decode of its own, at the next position of its sequence. The kernels give a
decode the same bits in any batch, and its draw depends only on its position. So if a draft token
equals the token drawn before it, its result is exactly what the next step would have given.
"""

import numpy as np

from engine.scheduling.builder import StepBuilder
from engine.scheduling.decodes import Recipients
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence
from engine.speculation.drafter import count_right
from engine.step import Sampled


class Verification:
    def __init__(self, scheduler: Scheduler, builder: StepBuilder, drafts: list[list[int]]) -> None:
        """The step has only decodes so far. There is a draft, perhaps empty, for each of them."""
        self._scheduler = scheduler
        self._step = builder.step
        self._sequences = scheduler.decodes.sequences(self._step.slots)
        self._drafts = list(map(self._reserve, self._sequences, self._step.starts, drafts))
        builder.add_drafts(self._drafts)

    def accept(self, recipients: Recipients, sampled: Sampled) -> tuple[Recipients, Sampled]:
        """Drops the results that follow a wrong token, and moves each sequence past the others."""
        tokens = np.asarray(sampled.tokens, np.int32)
        logprobs = np.asarray(sampled.logprobs)
        # A broken result ends its sample. So does a stop token, but no draft has one.
        drawn = np.where(np.isfinite(logprobs), tokens, -1).tolist()
        is_kept = np.ones(len(tokens), np.bool_)
        is_last = recipients.is_last.copy()
        first = 0  # the decodes' results come first, each followed by those of its draft
        for sequence, draft in zip(self._sequences, self._drafts, strict=True):
            if draft:
                accepted = count_right(draft, drawn[first : first + len(draft)])
                last = first + accepted
                is_kept[last + 1 : first + len(draft) + 1] = False
                length = self._step.starts[last] + 2  # with the token drawn after that position
                is_last[last] = length == sequence.max_length
                self._move_on(sequence, length, tokens.item(last))
                self._scheduler.stats.drafted_tokens += len(draft)
                self._scheduler.stats.accepted_tokens += accepted
            first += 1 + len(draft)

        kept = np.flatnonzero(is_kept)
        drawn_for = kept[kept < len(is_last)]  # the rest are scores
        recipients = recipients._replace(is_last=is_last)
        return (
            Recipients(*(column[drawn_for] for column in recipients)),
            Sampled(tokens[kept], logprobs[kept], [sampled.top_logprobs[entry] for entry in kept]),
        )

    def _reserve(self, sequence: Sequence, position: int, draft: list[int]) -> list[int]:
        """Returns the part of a draft that has blocks. Nothing is preempted for a guess."""
        if not draft:
            return draft
        sequence.computed = position  # its windows slide only this far, so it can roll back
        if self._scheduler.caches.extend(sequence, position + 1 + len(draft), self._step):
            return draft
        block_size = self._scheduler.limits.block_size
        left_in_block = block_size - 1 - position % block_size
        return draft[:left_in_block]

    def _move_on(self, sequence: Sequence, length: int, last_token: int) -> None:
        """Rejected tokens leave entries in its last block, which the true ones will overwrite."""
        if sequence.decoding:
            self._scheduler.decodes.skip_to(sequence, length, last_token)
            self._scheduler.caches.shrink(sequence, length - 1)
        else:  # it ended or was preempted while the step was in flight
            sequence.length = length
