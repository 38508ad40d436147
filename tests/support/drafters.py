"""Drafters that know the answers, and engines that verify every draft."""

import random

import numpy as np

from engine import Engine
from engine.speculation.costs import Costs
from engine.speculation.drafter import Draft
from engine.speculation.speculator import Speculation
from tests.support.engines import generate

# How often a token is right.
DRAFTERS = {"good": 1.0, "bad": 0.0, "random": 0.7}


class Oracle:
    """`answer(sequence)` gives the whole completion, of which some tokens are then spoilt."""

    def __init__(self, answer, accuracy, vocab_size, seed=0):
        self.answer = answer
        self.accuracy = accuracy
        self.vocab_size = vocab_size
        self.chance = random.Random(seed)
        self.slots = {}

    def draft(self, sequences, most):
        return list(map(self._draft, sequences, most))

    def forget(self, sequence):
        assert self.slots.pop(sequence.slot, sequence) is sequence

    def _draft(self, sequence, most):
        assert self.slots.setdefault(sequence.slot, sequence) is sequence
        done = len(sequence.tokens) - len(sequence.request.prompt)
        count = self.chance.choice([most, self.chance.randint(0, most)])
        tokens = [
            token if self.chance.random() < self.accuracy else (token + 1) % self.vocab_size
            for token in self.answer(sequence)[done : done + count]
        ]
        return Draft(tokens, ["oracle"] * len(tokens))


class Free(Costs):
    def slowdowns(self, decodes, drafts):
        return np.ones(len(drafts))


class Credulous:
    """Stands for `Acceptance`, so that bad drafts are verified too."""

    def chances(self, draft, least):
        return [0.99**index for index in range(len(draft.tokens))]

    def remember(self, sequence, draft):
        pass

    def judge(self, sequence):
        pass


def verifying_all(executor, drafter):
    engine = Engine(executor, Speculation(drafter, Free()))
    engine._speculator._acceptance = Credulous()
    return engine


def assert_drafts_change_nothing(plain, jobs, executor=None, drafter=None, accepts=True):
    """Runs the jobs without drafts, and then with drafts that are mostly right."""
    expected = generate(plain, jobs)

    def answer(sequence):
        resumed = sequence.request.samples[sequence.sample]
        return [*resumed, *(out.token for out in expected[sequence.request.id, sequence.sample])]

    drafter = drafter or Oracle(answer, 0.8, plain.limits.vocab_size)
    engine = verifying_all(executor or plain.executor, drafter)
    assert generate(engine, jobs) == expected
    assert engine.stats.drafted_tokens > engine.stats.accepted_tokens
    assert (engine.stats.accepted_tokens > 0) == accepts
    return engine
