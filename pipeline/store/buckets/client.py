"""The requests that we make of a bucket."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from pipeline.base.locations import BucketUrl
from pipeline.store.buckets.clouds import CLOUD_VARIABLES
from pipeline.store.buckets.sender import Sender

TAIL_BYTES = 1 << 16
PAGE_KEYS = 1000  # what S3 and GCS list at a time
PIECE_BYTES = 1 << 25  # S3 and GCS take 10,000 pieces


class ObjectInfo(NamedTuple):
    key: str
    size: int
    etag: str | None
    version: str | None = None  # a listing gives none


def client_for(url: BucketUrl) -> "BucketClient":
    """One for each bucket, so that its connections are used again."""
    settings = [item for item in os.environ.items() if item[0].startswith(CLOUD_VARIABLES)]
    return _client(BucketUrl(url.scheme, url.bucket), frozenset(settings))


@functools.lru_cache(maxsize=16)
def _client(bucket: BucketUrl, settings: frozenset[tuple[str, str]]) -> "BucketClient":
    return BucketClient(bucket)


class BucketClient:
    """Keys are whole, as in `BucketUrl.key`.

    A missing object raises `FileNotFoundError`, and whatever retries cannot mend `BucketError`.
    """

    def __init__(self, bucket: BucketUrl) -> None:
        self._sender = Sender(bucket)

    def describe(self) -> str:
        return self._sender.describe()

    def head(self, key: str) -> ObjectInfo:
        return _info(self._sender.send("read", key, lambda store: store.head(key)))

    def get(self, key: str) -> bytes:
        return self._sender.send("read", key, lambda store: bytes(store.get(key).bytes()))

    def get_range(
        self, info: ObjectInfo, start: int, stop: int, *, by_version: bool = False
    ) -> bytes:
        """Raises `ObjectChanged` unless the object still has that ETag."""
        if start >= stop:
            return b""
        options = {"range": (start, stop), "if_match": info.etag}
        if by_version:
            options["version"] = info.version
        return self._sender.send(
            "read", info.key, lambda store: bytes(store.get(info.key, options=options).bytes())
        )

    def get_tail(self, key: str) -> tuple[ObjectInfo, bytes]:
        """Its last bytes, where Parquet has its footer."""
        found = self._sender.send("read", key, functools.partial(_get_suffix, key))
        if found:
            return found
        info = self.head(key)
        return info, self.get_range(info, max(0, info.size - TAIL_BYTES), info.size)

    def put(self, key: str, data: bytes) -> None:
        self._sender.send(
            "write", key, lambda store: store.put(key, data, use_multipart=False), len(data)
        )

    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Whether the object now has these bytes."""
        return self._sender.send("write", key, functools.partial(_create, key, data), len(data))

    def put_pieces(self, key: str, pieces: Iterator[bytes]) -> None:
        """The upload is aborted if `pieces` raises."""
        first = next(pieces, b"")
        second = next(pieces, None)
        if second is None:
            self.put(key, first)
            return
        pieces = itertools.chain([first, second], pieces)
        self._sender.send_once(
            "write",
            key,
            lambda store: store.put(key, pieces, chunk_size=PIECE_BYTES, max_concurrency=2),
            2 * PIECE_BYTES,
        )

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._sender.send("delete", key, lambda store: store.delete(key))

    def children(self, folder: str) -> list[str]:
        """The names of the objects and folders directly in it."""
        found = self._sender.send("list", folder, lambda store: store.list_with_delimiter(folder))
        keys = [meta["path"] for meta in found["objects"]] + list(found["common_prefixes"])
        # A console makes a folder by putting an empty object that has its name.
        return [key.rpartition("/")[2] for key in keys if key != folder]

    def walk(self, folder: str, *, prefix: str = "", after: str = "") -> Iterator[ObjectInfo]:
        """Every object below it, in order. `prefix` and `after` are relative to the folder."""
        base = f"{folder}/" if folder else ""
        # obstore takes only whole folders as a prefix, so the listing starts just before ours.
        start = max(after, prefix[:-1]).rstrip("./")
        listing = _Listing(folder, base + start if start else None)
        while True:
            page = self._sender.send("list", folder, listing.next_page)
            for info in page:
                if info.key.startswith(base + prefix):
                    if info.key > base + after:
                        yield info
                elif info.key > base + prefix:
                    return
            if len(page) < PAGE_KEYS:
                return


class _Listing:
    """After a failure it goes on from the last key that it gave."""

    def __init__(self, folder: str, after: str | None) -> None:
        self._folder = folder
        self._after = after
        self._pages: Iterator[list[dict[str, Any]]] | None = None

    def next_page(self, store: Any) -> list[ObjectInfo]:
        pages = self._pages
        if pages is None:
            pages = iter(store.list(self._folder, offset=self._after, chunk_size=PAGE_KEYS))
        self._pages = None  # one that has raised is spent
        page = [_info(meta) for meta in next(pages, [])]
        self._pages = pages
        if page:
            self._after = page[-1].key
        return page


def _create(key: str, data: bytes, store: Any) -> bool:
    from obstore.exceptions import AlreadyExistsError

    try:
        store.put(key, data, mode="create")
    except AlreadyExistsError as refusal:
        # What is there may be our own, from a put whose reply was lost.
        try:
            found = store.get(key)
        except FileNotFoundError:
            # S3's 409: it met another write, which has not ended or has failed. So try again.
            raise refusal from None
        return found.meta["size"] == len(data) and bytes(found.bytes()) == data
    return True


def _get_suffix(key: str, store: Any) -> tuple[ObjectInfo, bytes] | None:
    """None where the server has no such range: on Azure, or for an empty object."""
    from obstore.exceptions import GenericError, NotSupportedError

    try:
        found = store.get(key, options={"range": {"suffix": TAIL_BYTES}})
    except (GenericError, NotSupportedError) as error:
        if "range" in str(error).lower():
            return None
        raise
    return _info(found.meta), bytes(found.bytes())


def _info(meta: dict[str, Any]) -> ObjectInfo:
    return ObjectInfo(meta["path"], meta["size"], meta["e_tag"], meta["version"])
