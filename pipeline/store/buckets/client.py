"""The requests that we make of a bucket. Each is retried, and fails with an `OSError`."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from pipeline.base.locations import BucketUrl
from pipeline.store.buckets.clouds import connect

Result = TypeVar("Result")

TAIL_BYTES = 1 << 16


class ObjectChanged(OSError):
    """An object is no longer the one that was pinned."""


class ObjectInfo(NamedTuple):
    key: str
    size: int
    etag: str | None
    version: str | None = None  # a listing gives none


def client_for(url: BucketUrl) -> "BucketClient":
    """One for each bucket, so that its connections are used again."""
    return _client(BucketUrl(url.scheme, url.bucket), frozenset(os.environ.items()))


@functools.lru_cache(maxsize=16)
def _client(bucket: BucketUrl, environment: frozenset[tuple[str, str]]) -> "BucketClient":
    return BucketClient(bucket)


class BucketClient:
    """Keys are whole, as in `BucketUrl.key`. A missing one raises `FileNotFoundError`."""

    def __init__(self, bucket: BucketUrl) -> None:
        self._bucket = bucket
        self._store = connect(bucket)

    def head(self, key: str) -> ObjectInfo:
        return _info(self._request(key, lambda store: store.head(key)))

    def get(self, key: str) -> bytes:
        return self._request(key, lambda store: bytes(store.get(key).bytes()))

    def get_range(
        self, info: ObjectInfo, start: int, stop: int, *, by_version: bool = False
    ) -> bytes:
        """Raises `ObjectChanged` unless the object still has that ETag."""
        options = {"range": (start, stop), "if_match": info.etag}
        if by_version:
            options["version"] = info.version
        return self._request(
            info.key, lambda store: bytes(store.get(info.key, options=options).bytes())
        )

    def get_tail(self, key: str) -> tuple[ObjectInfo, bytes]:
        return self.head(key), b""

    def put(self, key: str, data: bytes) -> None:
        self._request(key, lambda store: store.put(key, data, use_multipart=False))

    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Whether the object now has these bytes."""
        try:
            self._request(key, lambda store: store.put(key, data, mode="create"))
        except FileExistsError:
            return self.get(key) == data
        return True

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request(key, lambda store: store.delete(key))

    def children(self, folder: str) -> list[str]:
        """The names of the objects and folders directly in it."""
        found = self._request(folder, lambda store: store.list_with_delimiter(folder))
        keys = [meta["path"] for meta in found["objects"]] + list(found["common_prefixes"])
        return [key.rpartition("/")[2] for key in keys if key != folder]

    def walk(self, folder: str, *, prefix: str = "", after: str = "") -> Iterator[ObjectInfo]:
        """Every object below it, in order. `prefix` and `after` are relative to the folder."""
        base = f"{folder}/" if folder else ""
        for meta in self._request(folder, lambda store: store.list(folder).collect()):
            if meta["path"].startswith(base + prefix) and meta["path"] > base + after:
                yield _info(meta)

    def _request(self, key: str, send: Callable[[Any], Result]) -> Result:
        from obstore import exceptions

        try:
            return send(self._store)
        except exceptions.AlreadyExistsError:
            raise FileExistsError(str(self._bucket / key)) from None
        except exceptions.PreconditionError:
            raise ObjectChanged(f"{self._bucket / key} has changed.") from None
        except exceptions.BaseError as error:
            raise OSError(str(error)) from None


def _info(meta: dict[str, Any]) -> ObjectInfo:
    return ObjectInfo(meta["path"], meta["size"], meta["e_tag"], meta["version"])
