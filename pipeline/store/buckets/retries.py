"""How long a failing request is tried again."""

import logging
import math
import random
from time import monotonic, sleep

from pipeline.base import signals
from pipeline.base.errors import Stopped
from pipeline.base.locations import BucketUrl
from pipeline.store.buckets.failures import Failure, Kind

log = logging.getLogger(__name__)

# In seconds. Until the bucket has once answered, the cause is more likely a wrong setting.
PATIENCE_AT_FIRST = {Kind.NO_ANSWER: 5, Kind.BUSY: 60}
# A token cannot be renewed during an outage, and no error tells that from a login that has ended.
PATIENCE = {Kind.NO_ANSWER: 3600, Kind.BUSY: 3600, Kind.EXPIRED: 3600}
PATIENCE_AFTER_SIGNAL = 6  # as long as a launch that stops has for saving
FIRST_PAUSE = 0.1
LONGEST_PAUSE = 8.0
FIRST_WARNING = 10
WARNING_INTERVAL = 60

_jitter = random.Random()  # so that a caller's seeded draws stay as they are


class Health:
    """What all the requests to one bucket have found."""

    def __init__(self, bucket: BucketUrl) -> None:
        self._bucket = bucket
        self._has_answered = False
        self._failing_since = math.inf
        self._warned_at = -math.inf

    def note_answer(self) -> None:
        warned = self._warned_at > self._failing_since
        self._has_answered = True
        self._failing_since = math.inf
        if warned:
            log.warning("%s answers again.", self._bucket)

    def waits_out(self, failure: Failure, seconds: float) -> bool:
        """Whether to go on with a request that has been failing for so long."""
        now = monotonic()
        self._failing_since = min(self._failing_since, now)
        patience = (PATIENCE if self._has_answered else PATIENCE_AT_FIRST).get(failure.kind, 0)
        if seconds >= patience:
            return False
        # Counted over all requests, since a launch that stops has many left to make.
        if _is_stopping() and max(seconds, now - self._failing_since) >= PATIENCE_AFTER_SIGNAL:
            return False
        if seconds >= FIRST_WARNING and now - self._warned_at >= WARNING_INTERVAL:
            self._warned_at = now
            log.warning(
                "Waiting for %s, since %s. Nothing is lost. Trying for %d more minutes.",
                self._bucket,
                failure.cause,
                math.ceil((patience - seconds) / 60),
            )
        return True


class Backoff:
    """The pauses of one request. They double, with jitter, so that launches fall out of step."""

    def __init__(self) -> None:
        self._began = monotonic()
        self._pause = FIRST_PAUSE

    @property
    def seconds(self) -> float:
        return monotonic() - self._began

    def pause(self) -> None:
        sleep(_jitter.uniform(self._pause / 2, self._pause))
        self._pause = min(2 * self._pause, LONGEST_PAUSE)


def _is_stopping() -> bool:
    try:
        signals.check()
    except Stopped:
        return True
    return False
