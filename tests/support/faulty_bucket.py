"""The real `Bucket` and its retries, over a store in memory that fails as a server can."""

from unittest import mock

from obstore.exceptions import GenericError
from obstore.store import MemoryStore

from pipeline.base.locations import BucketUrl
from pipeline.store.buckets.bucket import Bucket
from pipeline.store.buckets.client import BucketClient
from pipeline.store.buckets.clouds import Connection
from pipeline.store.storage import Storage

URL = BucketUrl("s3", "simulated", "run")
FAULTS = ["503", "lost", "slow"] + [None] * 27


class FaultyServer:
    """A place for a run, as a `Volume` is. `wait(seconds)` passes the time of a slow call."""

    def __init__(self, chance, wait):
        self.faults = []
        self._objects = MemoryStore()
        self._chance = chance
        self._wait = wait

    def storage(self, before=lambda writes: None):
        return SimulatedBucket(self, before)

    def files(self):
        keys = [meta["path"] for meta in self._objects.list().collect()]
        files = {key: bytes(self._objects.get(key).bytes()) for key in keys}
        return {key.removeprefix(f"{URL.key}/"): data for key, data in files.items()}

    def lose_power(self, chance, odds):
        """A bucket keeps all that it has taken."""

    def __getattr__(self, method):
        def serve(*arguments, **options):
            fault = self._chance.choice(FAULTS)
            self.faults.append(fault)
            if fault == "503":
                raise GenericError("status code: 503 Service Unavailable")
            if fault == "slow":
                self._wait(0.7)
            reply = getattr(self._objects, method)(*arguments, **options)
            if fault == "lost":
                raise GenericError("HTTP error: the connection was closed")
            return reply

        return serve


class SimulatedBucket(Bucket):
    """`before(writes)` runs ahead of every request, and may raise or wait."""

    map = Storage.map  # on the caller's thread, so that the seed decides the order

    def __init__(self, server, before):
        with mock.patch("pipeline.store.buckets.sender.connect", lambda *_: Connection(server)):
            client = BucketClient(URL)
        send = client._sender.send

        def send_after_hook(verb, *arguments):
            before(verb in ("write", "delete"))
            return send(verb, *arguments)

        client._sender.send = send_after_hook
        super().__init__(URL, client)
