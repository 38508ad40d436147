"""Sends a request until it is answered, or explains why it will not be."""

import errno
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from pipeline.base.locations import BucketUrl
from pipeline.store.buckets import aws
from pipeline.store.buckets.clouds import CLOUDS, Connection, connect, fixed_secret
from pipeline.store.buckets.failures import BucketError, Failure, Kind, ObjectChanged, understand
from pipeline.store.buckets.retries import Backoff, Health
from pipeline.store.buckets.threads import in_threads
from pipeline.store.storage import Result

SILENT_SECONDS = 20
SLOWEST_UPLOAD = 1 << 18  # bytes a second. obstore counts an upload's time as silence.
CURED_BY_RECONNECTING = (Kind.EXPIRED, Kind.DENIED, Kind.WRONG_REGION)


class Sender:
    def __init__(self, bucket: BucketUrl) -> None:
        self._bucket = bucket
        self._health = Health(bucket)
        self._region: str | None = None  # as the server has named it
        self._connections = {SILENT_SECONDS: connect(bucket, SILENT_SECONDS)}

    def describe(self) -> str:
        connection = self._connection()
        region = f", region {connection.region}" if connection.region else ""
        source = fixed_secret(self._bucket) or "the cloud's files or this machine's identity"
        endpoint = connection.endpoint or "the cloud's own endpoint"
        return f"{endpoint}{region}, credentials from {source}"

    def send(self, verb: str, key: str, request: Callable[[Any], Result], size: int = 0) -> Result:
        """`request` takes obstore's client, uploads `size` bytes, and is safe to repeat."""
        backoff = Backoff()
        reconnected = False
        while True:
            outcome = _attempt(request, self._connection(size).store)
            if not isinstance(outcome, Failure):
                self._health.note_answer()
                return outcome
            if outcome.kind in (Kind.NO_OBJECT, Kind.CHANGED):
                self._health.note_answer()
                raise self._error(verb, key, outcome)
            curable = outcome.kind in CURED_BY_RECONNECTING
            if reconnected or not curable:
                hopeless = curable and fixed_secret(self._bucket)
                if hopeless or not self._health.waits_out(outcome, backoff.seconds):
                    raise self._error(verb, key, outcome)
                backoff.pause()
            if curable:
                self._reconnect()
                reconnected = True

    def send_once(self, verb: str, key: str, request: Callable[[Any], object], size: int) -> None:
        """For an upload in pieces, which cannot be repeated. obstore retries each piece."""
        connection = connect(self._bucket, _seconds_for(size), self._region, own_retries=True)
        outcome = _attempt(request, connection.store)
        if isinstance(outcome, Failure):
            raise self._error(verb, key, outcome)

    def _connection(self, size: int = 0) -> Connection:
        seconds = _seconds_for(size)
        connections = self._connections
        if seconds not in connections:
            connections[seconds] = connect(self._bucket, seconds, self._region)
        return connections[seconds]

    def _reconnect(self) -> None:
        """The next request reads the credentials anew, and goes to the bucket's own region."""
        if self._bucket.scheme == "s3":
            found = aws.find_region(self._bucket, self._connection().endpoint)
            self._region = found or self._region
        self._connections = {}

    def _error(self, verb: str, key: str, failure: Failure) -> OSError:
        url = self._bucket / key
        if failure.kind is Kind.NO_OBJECT:
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(url))
        if failure.kind is Kind.CHANGED:
            return ObjectChanged(f"{url} has been replaced since it was opened.")
        return BucketError(f"Cannot {verb} {url}: {failure.cause}. {self._advice(failure)}")

    def _advice(self, failure: Failure) -> str:
        cloud = CLOUDS[self._bucket.scheme]
        if failure.kind is Kind.EXPIRED:
            return f"The credentials are missing, wrong or expired. {cloud.login}"
        return {
            Kind.NO_ANSWER: f"Check the network and {cloud.endpoint_variable}, and try again.",
            Kind.BUSY: "Try again later.",
            Kind.DENIED: "Check the credentials. A run has to list, read, write and delete.",
            Kind.WRONG_REGION: "Set AWS_REGION to the bucket's region.",
            Kind.NO_BUCKET: f"Check the name and {cloud.endpoint_variable}, or create the bucket.",
            Kind.REJECTED: "Check the URL and the cloud's settings against docs/buckets.md.",
        }[failure.kind]


def _attempt(request: Callable[[Any], Result], store: Any) -> Result | Failure:
    """obstore's error ends here, so that no traceback can show a secret in it."""
    if _first_pid() != os.getpid():
        raise BucketError(
            "This process was forked from one that has used a bucket, and obstore would hang in "
            "it. Start it with multiprocessing's method `spawn`."
        )

    def call(store: Any) -> Result | Failure:
        try:
            return request(store)
        except BaseException as error:  # a panic in Rust is no Exception
            return understand(error)

    if threading.current_thread() is threading.main_thread():
        return in_threads(call, [store])[0]  # no signal is handled during a call into Rust
    return call(store)


@functools.cache
def _first_pid() -> int:
    return os.getpid()


def _seconds_for(size: int) -> int:
    """A power of two times the least, since each needs a client of its own."""
    seconds = SILENT_SECONDS
    while seconds * SLOWEST_UPLOAD < size:
        seconds *= 2
    return seconds
