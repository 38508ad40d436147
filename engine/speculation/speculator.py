"""Decides which draft tokens each step verifies: those that give the most tokens a second."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from engine.scheduling.builder import StepBuilder
from engine.scheduling.decodes import Recipients
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence
from engine.sizes import cdiv
from engine.speculation.acceptance import Acceptance
from engine.speculation.costs import Costs
from engine.speculation.drafter import Drafter
from engine.speculation.verification import Verification
from engine.step import Sampled, Step

# Times are noisy, so neither a long shot nor a slight gain is believed.
LEAST_CHANCE = 0.1
LEAST_SPEEDUP = 1.05

# Takes a step's results, and returns those that count.
Accept = Callable[[Recipients, Sampled], tuple[Recipients, Sampled]]


class Speculation(NamedTuple):
    """How an engine is to speculate."""

    drafter: Drafter
    costs: Costs


class Candidate(NamedTuple):
    """A draft, as far as it can be verified."""

    tokens: list[int]
    chances: list[float]  # that each is accepted. They never rise

    def first(self, count: int) -> "Candidate":
        return Candidate(self.tokens[:count], self.chances[:count])


class Speculator:
    def __init__(self, scheduler: Scheduler, speculation: Speculation) -> None:
        self._scheduler = scheduler
        self._drafter = speculation.drafter
        self._costs = speculation.costs
        self._acceptance = Acceptance()
        self._drafts_in_flight = False  # in the last step, unless there are stages
        scheduler.on_free = self._forget

    @property
    def needs_idle_device(self) -> bool:
        return self._costs.needs_idle_device(len(self._scheduler.running))

    def add_drafts(self, builder: StepBuilder) -> Accept:
        """For a step that has its running sequences, and has yet to admit any."""
        step = builder.step
        decodes = len(step.slots)
        room = cdiv(builder.budget, 2)  # the rest is for waiting sequences
        verification = None
        # A step with an unfinished prompt has no compute to spare.
        if decodes and room and not builder.chunked:
            depth = self._costs.depth(decodes)
            drafts = self._choose(self._candidates(step, depth), room) if depth else []
            if drafts:
                verification = Verification(self._scheduler, builder, drafts)
                self._drafts_in_flight = self._scheduler.limits.stages == 1
        return functools.partial(self._accept, builder, verification)

    def _accept(
        self,
        builder: StepBuilder,
        verification: Verification | None,
        recipients: Recipients,
        sampled: Sampled,
    ) -> tuple[Recipients, Sampled]:
        if self._drafts_in_flight and not verification:
            self._costs.step_ended_ahead_of_drafts()
            return recipients, sampled
        self._drafts_in_flight = False
        step = builder.step
        only_decodes = not builder.chunked and not step.new_requests
        drafts = len(step.draft_chunks)
        decodes = len(step.tokens) - drafts if only_decodes else 0
        self._costs.step_ended(decodes, drafts)
        if verification:
            return verification.accept(recipients, sampled)
        return recipients, sampled

    def _candidates(self, step: Step, depth: int) -> list[Candidate]:
        """One for each decode. A drafter knows only the tokens on the host, so it has to guess
        those in flight too."""
        sequences = self._scheduler.decodes.sequences(step.slots)
        firsts = []  # in each draft, the first token that is not in flight
        most = []
        for sequence, position in zip(sequences, step.starts, strict=True):
            self._acceptance.judge(sequence)
            in_flight = position + 1 - len(sequence.tokens)
            # The decode draws one token, and each draft token one more.
            room = sequence.max_length - (position + 2)
            firsts.append(in_flight)
            most.append(in_flight + min(depth, room))

        candidates = []
        drafts = self._drafter.draft(sequences, most)
        for sequence, draft, first, end in zip(sequences, drafts, firsts, most, strict=True):
            self._acceptance.remember(sequence, draft)
            chances = self._acceptance.chances(draft, LEAST_CHANCE)[first:end]
            tokens = self._computable(sequence, draft.tokens[first : first + len(chances)])
            candidates.append(Candidate(tokens, chances[: len(tokens)]))
        return candidates

    def _computable(self, sequence: Sequence, tokens: list[int]) -> list[int]:
        """Nothing follows a stop token, and a draft model may have a few more ids than ours."""
        for count, token in enumerate(tokens):
            if token in sequence.stop_tokens or token >= self._scheduler.limits.vocab_size:
                return tokens[:count]
        return tokens

    def _choose(self, candidates: list[Candidate], room: int) -> list[list[int]]:
        """A draft for each decode, or none at all. The likeliest tokens go first."""
        decodes = len(candidates)
        chances = np.fromiter(itertools.chain(*(each.chances for each in candidates)), float)
        if not len(chances):
            self._costs.drafted(0, None)
            return []
        order = np.argsort(-chances, kind="stable")[:room]
        gains = 1 + chances[order].cumsum() / decodes
        slowdowns = self._costs.slowdowns(decodes, np.arange(1, len(order) + 1))
        best = np.argmax(gains / slowdowns)
        if gains[best] < LEAST_SPEEDUP * slowdowns[best]:
            self._costs.drafted(0, None)
            return []

        owners = np.arange(decodes).repeat([len(each.tokens) for each in candidates])
        counts = np.bincount(owners[order[: best + 1]], minlength=decodes).tolist()
        chosen = list(map(Candidate.first, candidates, counts))
        self._costs.drafted(gains[best] - slowdowns[best], _expected_acceptance(chosen))
        return [each.tokens for each in chosen]

    def _forget(self, sequence: Sequence) -> None:
        self._acceptance.judge(sequence)
        self._drafter.forget(sequence)


def _expected_acceptance(drafts: list[Candidate]) -> float:
    """A draft that is not accepted whole has exactly one token that is found wrong."""
    accepted = sum(sum(each.chances) for each in drafts)
    rejected = sum(1 - each.chances[-1] for each in drafts if each.chances)
    return accepted / (accepted + rejected)
