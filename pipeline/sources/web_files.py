"""Files on a web server that serves ranges and has strong ETags."""

import io
import logging
import re
from collections.abc import Callable, Mapping
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import TypeVar

import requests

from pipeline.base.redaction import redacted_url
from pipeline.sources.remote_files import Pin, RemoteFile
from pipeline.store.buckets.failures import ObjectChanged
from pipeline.store.buckets.retries import FIRST_WARNING, Backoff

log = logging.getLogger(__name__)

Result = TypeVar("Result")

TIMEOUTS = (30, 120)  # in seconds, to connect and between two bytes
CHUNK_BYTES = 1 << 16
PASSING = {408, 429, 500, 502, 503, 504}
BROKEN = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)
PROBE_PATIENCE = 3  # in seconds: a node with no network should soon be told so
READ_PATIENCE = 3600


class Unavailable(OSError):
    """Another try may succeed."""


class WebFile(RemoteFile):
    def __init__(self, url: str, path: PurePosixPath, pin: Pin, session: requests.Session) -> None:
        super().__init__(redacted_url(url), path, pin)
        self._signed_url = url
        self._session = session

    def _fetch(self, start: int, stop: int) -> bytes:
        received = io.BytesIO()
        while start + received.tell() < stop:
            _retried(lambda: self._receive(start, stop, received), READ_PATIENCE)
        return received.getvalue()

    def _receive(self, start: int, stop: int, received: io.BytesIO) -> None:
        """Adds at least a byte, and keeps what came before a connection broke."""
        had = received.tell()
        headers = {"If-Match": self.pin.etag}
        with _get(self._session, self._signed_url, start + had, stop, headers) as response:
            # Not every server looks at If-Match.
            if response.headers.get("ETag") != self.pin.etag:
                raise ObjectChanged
            if _range_of(response) != (start + had, self.pin.size):
                raise OSError("the server has stopped serving ranges")
            try:
                for chunk in response.iter_content(CHUNK_BYTES):
                    received.write(chunk[: stop - start - received.tell()])
            except BROKEN:
                pass
        if received.tell() == had:
            raise Unavailable("the connection broke")


def pin_web_files(urls: Mapping[PurePosixPath, str]) -> list[WebFile] | None:
    """None unless every one can be streamed."""
    session = requests.Session()
    files = []
    for path, url in urls.items():
        pin = _pin(session, url)
        if pin is None:
            return None
        files.append(WebFile(url, path, pin, session))
    return files


def _pin(session: requests.Session, url: str) -> Pin | None:
    """By a GET, since a signed URL allows no HEAD."""
    with _retried(lambda: _get(session, url, 0, 1, {}), PROBE_PATIENCE) as response:
        etag = response.headers.get("ETag", "")
        span = _range_of(response)
    is_strong = etag and not etag.startswith("W/")
    return Pin(span[1], etag) if span and is_strong else None


def _get(
    session: requests.Session, url: str, start: int, stop: int, headers: dict[str, str]
) -> requests.Response:
    """No error quotes the library's, which would have the signature in it."""
    headers = headers | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    try:
        response = session.get(url, headers=headers, stream=True, timeout=TIMEOUTS)
    except requests.RequestException as error:
        kind = Unavailable if isinstance(error, BROKEN) else OSError
        raise kind(f"the server cannot be reached ({type(error).__name__})") from None
    if not response.ok:
        response.close()
        raise _error_for(response.status_code)
    return response


def _error_for(status: int) -> OSError:
    answer = f"the server answers {status}"
    if status in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
        return ObjectChanged(answer)
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return FileNotFoundError(answer)
    if status in PASSING:
        return Unavailable(answer)
    return OSError(f"{answer}. If the URL's signature has expired, give a fresh one")


def _range_of(response: requests.Response) -> tuple[int, int] | None:
    """Where the body starts in the file, and the file's size. None if it is no plain range."""
    match = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    encoded = response.headers.get("Content-Encoding", "identity") != "identity"
    if response.status_code != HTTPStatus.PARTIAL_CONTENT or encoded or match is None:
        return None
    return int(match[1]), int(match[2])


def _retried(request: Callable[[], Result], patience: float) -> Result:
    backoff = Backoff()
    warned = False
    while True:
        try:
            return request()
        except Unavailable as error:
            if backoff.seconds >= patience:
                raise
            if backoff.seconds >= FIRST_WARNING and not warned:
                warned = True
                log.warning("Waiting for the data, since %s. Nothing is lost.", error)
        backoff.pause()
