"""What a draft model costs. Before it can draft for a row, it has to catch up with that row."""

import contextlib
import time
from collections.abc import Callable, Iterator

from engine.speculation.costs import MOST_CREDIT, SEARCH_SHARE, MeasuredCosts


class ModelCosts(MeasuredCosts):
    """Catching up has an allowance of its own, into which drafts pay what they save.

    So a long prompt that is already computed does not stop its row's drafts. It only delays the
    next rows' until it is repaid.
    """

    def __init__(self, most_decodes: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self._most_decodes = most_decodes
        self._whole_clock = clock
        self._catch_up_seconds = 0.0
        self._allowance = MOST_CREDIT
        super().__init__(MOST_CREDIT, clock=lambda: clock() - self._catch_up_seconds)

    @property
    def may_catch_up(self) -> bool:
        return self._allowance > 0

    @contextlib.contextmanager
    def catching_up(self) -> Iterator[None]:
        start = self._whole_clock()
        yield
        seconds = self._whole_clock() - start
        self._catch_up_seconds += seconds
        self._allowance -= seconds

    def depth(self, decodes: int) -> int:
        """A trial in a full step would use up the credit that the job's last rows need."""
        return super().depth(decodes) if decodes <= self._most_decodes else 0

    def needs_idle_device(self, decodes: int) -> bool:
        """Its steps would queue behind the target's, and their time would be taken for its own."""
        return self._credit > 0 and decodes <= self._most_decodes

    def drafted(self, saved_steps: float, acceptance: float | None) -> None:
        credit = self._credit
        super().drafted(saved_steps, acceptance)
        self._allowance += self._credit - credit

    def step_ended(self, decodes: int, drafts: int) -> None:
        seconds = self._clock() - self._step_start
        self._allowance = min(self._allowance + SEARCH_SHARE * seconds, MOST_CREDIT)
        super().step_ended(decodes, drafts)
