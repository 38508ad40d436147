"""Recent times of some work by its size, such as a step by its tokens."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

SIZES_PER_DOUBLING = 4
KEPT = 5  # times for each size, of which the median counts
LIFETIME = 256  # steps. Contexts grow, and a size that once was slow by chance deserves a new try


class Time(NamedTuple):
    size: int
    seconds: float
    step: int  # when it was taken

    def scaled_to(self, size: int) -> float:
        """For a nearby size. The truth lies between a fixed time and one in proportion."""
        return self.seconds * math.sqrt(size / self.size)


class Times:
    def __init__(self, least_times: int = 1) -> None:
        """A size is known once it has been timed `least_times`."""
        self._least_times = least_times
        self._recent: defaultdict[int, deque[Time]] = defaultdict(lambda: deque(maxlen=KEPT))

    def add(self, time: Time) -> None:
        self._recent[_bucket(time.size)].append(time)

    def seconds(self, size: int, step: int) -> float | None:
        median = self._median(_bucket(size), step)
        return median.scaled_to(size) if median else None

    def above(self, size: int, step: int) -> list[Time]:
        """The known times of larger sizes, the smallest first."""
        buckets = sorted(bucket for bucket in self._recent if bucket >= _bucket(size))
        medians = (self._median(bucket, step) for bucket in buckets)
        return [median for median in medians if median and median.size > size]

    def _median(self, bucket: int, step: int) -> Time | None:
        times = self._recent[bucket]
        while times and times[0].step < step - LIFETIME:
            times.popleft()
        if len(times) < self._least_times:
            return None
        # The lower of two, since what disturbs a time nearly always adds to it.
        return sorted(times, key=lambda time: time.scaled_to(1))[(len(times) - 1) // 2]


def _bucket(size: int) -> int:
    return round(SIZES_PER_DOUBLING * math.log2(size))
