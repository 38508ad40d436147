"""Where drafts come from. A wrong draft costs time, and can never change a result."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple, Protocol

from engine.scheduling.sequence import Sequence


class Draft(NamedTuple):
    """Guesses at the tokens that follow `Sequence.tokens`."""

    tokens: list[int]
    # Why each token is expected, such as the length of a matching n-gram. Acceptance is measured
    # for each kind of evidence, so a drafter should have only a few kinds.
    evidence: list[Hashable]


NO_DRAFT = Draft([], [])


class Drafter(Protocol):
    def draft(self, sequences: list[Sequence], most: list[int]) -> list[Draft]:
        """Up to `most[i]` tokens for each sequence, which is decoding.

        Between two calls, `Sequence.tokens` may have grown by any number of tokens.
        """

    def forget(self, sequence: Sequence) -> None:
        """It has ended or been preempted, and is about to lose its slot.

        This is called for every sequence, even one that was never drafted for.
        """


def count_right(guesses: Iterable[int], tokens: Iterable[int]) -> int:
    """How many guesses match, up to the first that does not, or that has no token yet."""
    count = 0
    for guess, token in zip(guesses, tokens, strict=False):
        if guess != token:
            break
        count += 1
    return count
