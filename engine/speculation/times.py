"""Recent times of some work by its size, such as a step by its tokens.

What disturbs a time nearly always adds to it, so the quickest of a few counts.
"""

import math
from collections import defaultdict, deque
from typing import NamedTuple

SIZES_PER_DOUBLING = 4  # sizes that are closer than that share their times
KEPT = 4  # times for each size


class Time(NamedTuple):
    size: int
    seconds: float
    step: int  # when it was taken

    def scaled_to(self, size: int) -> float:
        """For a nearby size. The truth lies between a fixed time and one in proportion."""
        return self.seconds * math.sqrt(size / self.size)


class Times:
    def __init__(self, lifetime: int, lone_lifetime: int) -> None:
        """A time counts for so many steps. One with no other to confirm it counts for fewer."""
        self._lifetime = lifetime
        self._lone_lifetime = lone_lifetime
        self._recent: defaultdict[int, deque[Time]] = defaultdict(lambda: deque(maxlen=KEPT))

    def add(self, time: Time) -> None:
        self._recent[_bucket(time.size)].append(time)

    def seconds(self, size: int, step: int) -> float | None:
        quickest = self._quickest(_bucket(size), step)
        return quickest.scaled_to(size) if quickest else None

    def above(self, size: int, step: int) -> list[Time]:
        """The known times of larger sizes, the smallest first."""
        buckets = sorted(bucket for bucket in self._recent if bucket >= _bucket(size))
        times = (self._quickest(bucket, step) for bucket in buckets)
        return [time for time in times if time and time.size > size]

    def _quickest(self, bucket: int, step: int) -> Time | None:
        times = self._recent[bucket]
        while times and step - times[0].step >= self._lifetime:
            times.popleft()
        if len(times) == 1 and step - times[0].step >= self._lone_lifetime:
            return None
        return min(times, key=lambda time: time.scaled_to(1), default=None)


def _bucket(size: int) -> int:
    return round(SIZES_PER_DOUBLING * math.log2(size))
