"""What drafting and verifying cost, which decides how much of them is done."""

import time
from collections.abc import Callable

import numpy as np

from engine.speculation.times import Time, Times

DEEPEST = 16  # tokens in one sequence's draft
FIRST_DEPTH = 4  # until the drafter has been timed
# Drafting may take this share of the engine's time beyond what it saves, to see if it would pay.
SEARCH_SHARE = 0.005
MOST_CREDIT = 1.0  # seconds, so that old savings do not pay for a long run of losses
# A little beyond the sizes that were timed, a step's time is taken to grow with as low a power of
# its tokens as this. That is hopeful, or a larger step would never be tried.
LEAST_GROWTH = 0.25
TRIAL_SHARE = 0.5  # how far beyond: by this share of the tokens, and then by one draft


class Costs:
    """Assumes its costs, so that the same job always has the same drafts."""

    def depth(self, decodes: int) -> int:
        """How many tokens to draft for each of a step's decodes. Unless 0, `drafted` follows."""
        return DEEPEST

    def needs_idle_device(self, decodes: int) -> bool:
        """Whether the steps in flight should end before it drafts for so many decodes."""
        return False

    def slowdowns(self, decodes: int, drafts: np.ndarray) -> np.ndarray:
        """How many times as long a step takes with each of these numbers of draft tokens."""
        return 1 + drafts / (4 * decodes)

    def drafted(self, saved_steps: float, acceptance: float | None) -> None:
        """Hears what the step's drafts should save, and how likely their tokens are, if any."""

    def step_ended(self, decodes: int, drafts: int) -> None:
        """`decodes` is 0 for a step that also did other work."""

    def step_ended_ahead_of_drafts(self) -> None:
        """In place of `step_ended`, if a step with drafts has been submitted behind it."""


class MeasuredCosts(Costs):
    """Times the steps and the drafter as the job runs, on whatever device it has."""

    def __init__(self, credit: float = 0.0, clock: Callable[[], float] = time.perf_counter) -> None:
        """`credit` is the seconds that drafting may take before it has saved any."""
        self._credit = credit
        self._clock = clock
        self._steps = 0
        # A step with drafts is timed apart, since no other step can be in flight behind it.
        # If the plain time were too long, drafts would seem free and nothing would show otherwise.
        # So it is taken twice, and often.
        self._plain_steps = Times(lifetime=32, lone_lifetime=0)
        self._drafted_steps = Times(lifetime=256, lone_lifetime=8)
        # By decodes: the drafter's time for one token of each.
        self._draft_tokens = Times(lifetime=256, lone_lifetime=256)
        self._acceptance = 0.8  # of the tokens that were worth verifying
        self._step_start = clock()  # the end of the step before, plus the drafting since

        # Of the step that is being drafted for:
        self._decodes = 0
        self._depth = 0
        self._plain_seconds = 0.0
        self._draft_start = 0.0

    def depth(self, decodes: int) -> int:
        if self._credit <= 0:
            return 0
        plain_seconds = self._plain_steps.seconds(decodes, self._steps)
        if not plain_seconds:  # this step will tell
            return 0
        self._decodes = decodes
        self._plain_seconds = plain_seconds
        self._depth = self._best_depth()
        self._draft_start = self._clock()
        return self._depth

    def slowdowns(self, decodes: int, drafts: np.ndarray) -> np.ndarray:
        """Interpolates between the steps that were timed, on logarithmic scales."""
        known = self._drafted_steps.above(decodes, self._steps)
        sizes = np.log([1, *(time.size / decodes for time in known)])
        slowdowns = np.log([1, *(max(1, time.seconds / self._plain_seconds) for time in known)])
        slowdowns = np.minimum.accumulate(slowdowns[::-1])[::-1]  # fewer tokens are never slower
        wanted = np.log1p(drafts / decodes)
        within = np.interp(wanted, sizes, slowdowns)

        # Beyond the largest of them, time grows hopefully for a stretch, and then in proportion.
        largest = known[-1].size if known else decodes
        growth = np.clip(slowdowns[-1] / sizes[-1], LEAST_GROWTH, 1) if known else LEAST_GROWTH
        beyond = np.maximum(wanted - sizes[-1], 0)
        trial = np.minimum(beyond, np.log1p(TRIAL_SHARE + DEEPEST / largest))
        return np.exp(within + growth * trial + (beyond - trial))

    def drafted(self, saved_steps: float, acceptance: float | None) -> None:
        seconds = self._clock() - self._draft_start
        self._step_start += seconds
        self._credit += saved_steps * self._plain_seconds - seconds
        self._draft_tokens.add(Time(self._decodes, seconds / self._depth, self._steps))
        if acceptance is not None:
            self._acceptance += (acceptance - self._acceptance) / 8

    def step_ended(self, decodes: int, drafts: int) -> None:
        now = self._clock()
        seconds = now - self._step_start
        self._step_start = now
        self._steps += 1
        self._credit = min(self._credit + SEARCH_SHARE * seconds, MOST_CREDIT)
        if decodes:
            times = self._drafted_steps if drafts else self._plain_steps
            times.add(Time(decodes + drafts, seconds, self._steps))

    def step_ended_ahead_of_drafts(self) -> None:
        """Submitting the drafts may have blocked, so what this step took too long is theirs."""
        excess = max(0, self._clock() - self._step_start - self._plain_seconds)
        self.step_ended(0, 0)
        self._step_start -= excess

    def _best_depth(self) -> int:
        """That with the most tokens a second. A draft's k-th counts if all k are accepted."""
        seconds = self._draft_tokens.seconds(self._decodes, self._steps)
        if seconds is None:
            return FIRST_DEPTH
        depths = np.arange(1, DEEPEST + 1)
        tokens = 1 + (self._acceptance**depths).cumsum()
        return depths.item(np.argmax(tokens / (self._plain_seconds + depths * seconds)))
