"""Measures how often drafts are right.

A draft is judged by the tokens that its sequence gets afterwards, whether or not a step verified
it. So learning that a kind of draft is bad takes no time on the device.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from engine.scheduling.sequence import Sequence
from engine.speculation.drafter import Draft

MEMORY = 200  # tokens, over which a rate is averaged


@dataclass
class Rate:
    value: float = 0.5
    weight: int = 2  # the first guess counts as this many tokens

    def add(self, right: bool) -> None:
        self.weight = min(self.weight + 1, MEMORY)
        self.value += (float(right) - self.value) / self.weight


class Acceptance:
    def __init__(self) -> None:
        # By evidence: how often a token is right, if those before it in its draft are.
        self._rates: defaultdict[Hashable, Rate] = defaultdict(Rate)
        self._unjudged: dict[Sequence, tuple[int, Draft]] = {}  # each with its first position

    def chances(self, draft: Draft, least: float) -> list[float]:
        """That each token is accepted along with all before it, until that falls below `least`."""
        chances = []
        chance = 1.0
        for evidence in draft.evidence:
            chance *= self._rates[evidence].value
            if chance < least:
                break
            chances.append(chance)
        return chances

    def remember(self, sequence: Sequence, draft: Draft) -> None:
        self._unjudged[sequence] = len(sequence.tokens), draft

    def judge(self, sequence: Sequence) -> None:
        """Compares its last draft with the tokens that have arrived since."""
        if sequence not in self._unjudged:
            return
        start, draft = self._unjudged.pop(sequence)
        arrived = sequence.tokens[start : start + len(draft.tokens)]
        for token, guess, evidence in zip(arrived, draft.tokens, draft.evidence, strict=False):
            self._rates[evidence].add(token == guess)
            if token != guess:
                break
