"""Drafts what followed when a sequence's last tokens occurred before.

It looks in the sequence's own text, the prompt too, and in the answers of its siblings. There is
no index to keep up, so a sequence costs nothing while it is not drafted for.
"""

import bisect
import itertools
from array import array
from typing import NamedTuple

from engine.scheduling.sequence import Sequence
from engine.speculation.drafter import NO_DRAFT, Draft

LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 32)  # of the n-grams that are looked for
SIBLINGS = 8  # a request's first samples, which start soonest and so are furthest ahead


class Match(NamedTuple):
    length: int
    text: "array[int]"
    end: int  # the index in `text` of the token that followed


class NgramDrafter:
    def draft(self, sequences: list[Sequence], most: list[int]) -> list[Draft]:
        return list(map(_draft, sequences, most))

    def forget(self, sequence: Sequence) -> None:
        pass


def _draft(sequence: Sequence, most: int) -> Draft:
    own = sequence.tokens
    match = _best_match(sequence)
    if match is None:
        return NO_DRAFT
    tokens = match.text[match.end : match.end + most].tolist()
    is_own = match.text is own
    if is_own:  # if the match runs into the end of the text, the text is in a loop
        tokens = list(itertools.islice(itertools.cycle(tokens), most))
    # Each token that is accepted makes the match one longer.
    lengths = range(match.length, match.length + len(tokens))
    return Draft(tokens, [(is_own, bisect.bisect(LENGTHS, length)) for length in lengths])


def _best_match(sequence: Sequence) -> Match | None:
    own = sequence.tokens
    best = _longest_match(own, own, longer_than=0)
    for sibling in sequence.siblings.tokens[:SIBLINGS]:
        if sibling is not own:
            answer = own[max(sequence.prompt_length, len(own) - LENGTHS[-1]) :]
            other_answer = sibling[sequence.prompt_length :]
            best = _longest_match(answer, other_answer, best.length if best else 0) or best
    return best


def _longest_match(tokens: "array[int]", text: "array[int]", longer_than: int) -> Match | None:
    """The latest place in `text` where the most of the last `tokens` occur, and another follows."""
    haystack = text.tobytes()
    best = None
    end = len(text) - 1
    for length in LENGTHS[bisect.bisect(LENGTHS, longer_than) :]:
        if length > min(len(tokens), end):
            break
        start = _rfind(haystack, tokens[-length:], end)
        if start < 0:
            break
        end = start + length  # a longer match ends with this one, so it ends no later
        best = Match(length, text, end)
    return best


def _rfind(haystack: bytes, tokens: "array[int]", end: int) -> int:
    """As `bytes.rfind`, but counted in tokens."""
    size = tokens.itemsize
    needle = tokens.tobytes()
    start = haystack.rfind(needle, 0, end * size)
    while start > 0 and start % size:  # the bytes match, but across the edges of tokens
        start = haystack.rfind(needle, 0, start + len(needle) - 1)
    return start // size
