"""The requests that a launch waits for, one after another, while its engine has nothing to do."""

import threading
from collections import Counter

from pipeline.launch.pool import WorkerPool
from pipeline.launch.supervisor import Supervisor
from pipeline.store.buckets.bucket import Bucket
from pipeline.store.buckets.sender import Sender
from pipeline.store.picker import ShardPicker
from tests.support.doubles import Script


class RoundTrips:
    """Counts them for each thread. Calls that a `map` makes at once count as the longest."""

    def __init__(self, monkeypatch):
        self.by_thread = Counter()
        self._monkeypatch = monkeypatch
        send = Sender.send

        def counted_send(*arguments):
            self.by_thread[threading.current_thread().name] += 1
            return send(*arguments)

        monkeypatch.setattr(Sender, "send", counted_send)
        monkeypatch.setattr(Bucket, "map", self._map)

    def when(self, owner, method):
        """Returns a list, which gets the calling thread's count before and after each call."""
        counts = []
        real = getattr(owner, method)

        def noted(*arguments):
            thread = threading.current_thread().name
            before = self.by_thread[thread]
            result = real(*arguments)
            counts.append((before, self.by_thread[thread]))
            return result

        self._monkeypatch.setattr(owner, method, noted)
        return counts

    def _map(self, function, items):
        thread = threading.current_thread().name
        start = longest = self.by_thread[thread]
        results = []
        for item in items:
            self.by_thread[thread] = start
            results.append(function(item))
            longest = max(longest, self.by_thread[thread])
        self.by_thread[thread] = longest
        return results


def test_a_new_run_waits_for_few_round_trips(run, s3, jsonl, monkeypatch):
    trips = RoundTrips(monkeypatch)
    starts = trips.when(WorkerPool, "start")
    leases = trips.when(ShardPicker, "lease")
    computing = trips.when(Supervisor, "run")
    run(data=jsonl(["a", "b", "c"]), output=s3.url, engine=Script())
    ours = trips.by_thread[threading.current_thread().name]
    counts = {
        "before loading": starts[0][0],
        "for the first rows": leases[0][1] - leases[0][0],
        "after the last part": ours - computing[0][1] + trips.by_thread["farewell"],
    }
    assert counts == {"before loading": 5, "for the first rows": 3, "after the last part": 10}
