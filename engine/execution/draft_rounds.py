"""The order of a step's steered draws, when some of them follow draft tokens.

A penalty or a guide depends on the tokens before, and neither can take one back. So such a row is
drawn only once the draft tokens before it have proved right.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from engine.execution.transfer import download
from engine.step import Step

NO_GUESS = -1


class DraftRounds:
    def __init__(self, step: Step, slots: np.ndarray) -> None:
        """`slots` has one for each of the sampler's rows. A decode's row is its chunk's index."""
        self.accepted: defaultdict[int, list[int]] = defaultdict(list)  # by slot, so far
        self._slots = slots
        self._depths = np.zeros(len(slots), np.int64)  # how many draft tokens a row follows
        self._guesses = np.full(len(slots), NO_GUESS)  # at the token that a row draws
        for chunk in step.draft_chunks:
            self._depths[chunk] = self._depths[chunk - 1] + 1
            self._guesses[chunk - 1] = step.tokens[chunk]

    def rounds(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Those of `rows` that can be drawn together. Each round must be given to `check`."""
        if not len(rows):
            return
        depths = self._depths[rows]
        for depth in np.unique(depths).tolist():
            ready = rows[depths == depth]
            if depth:
                ready = ready[[len(self.accepted[slot]) == depth for slot in self._slots[ready]]]
            if len(ready):
                yield ready

    def check(self, rows: np.ndarray, tokens: Tensor, normalisers: Tensor) -> None:
        """It waits for the device, but only if a draft token follows one of these rows."""
        guesses = self._guesses[rows]
        if (guesses == NO_GUESS).all():
            return
        drawn, sums = download([tokens, normalisers])()
        for row in rows[(drawn == guesses) & np.isfinite(sums)]:
            self.accepted[self._slots[row]].append(self._guesses.item(row))
