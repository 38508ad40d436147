"""Storage under a URL. A conditional put is its `publish`."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import BinaryIO

from pipeline.base.locations import BucketUrl
from pipeline.store.buckets.client import BucketClient, client_for
from pipeline.store.buckets.reader import open_object
from pipeline.store.buckets.threads import in_threads
from pipeline.store.buckets.writer import write_object
from pipeline.store.storage import Item, Result, Storage, Version, is_listed


class Bucket(Storage):
    root: BucketUrl
    remote = True

    def __init__(self, root: BucketUrl, client: BucketClient | None = None) -> None:
        self.root = root
        self._client = client or client_for(root)

    def publish(self, name: str, data: bytes, *, durable: bool = True) -> bool:
        return self._client.put_if_absent(self._key(name), data)

    def put(self, name: str, data: bytes, *, durable: bool = True) -> None:
        self._client.put(self._key(name), data)

    def writing(self, name: str) -> AbstractContextManager[BinaryIO]:
        return write_object(self._client, self._key(name))

    def read(self, name: str) -> bytes | None:
        try:
            return self._client.get(self._key(name))
        except FileNotFoundError:
            return None

    def open(self, name: str) -> BinaryIO:
        return open_object(self._client, *self._client.get_tail(self._key(name)))

    def exists(self, name: str) -> bool:
        try:
            self._client.head(self._key(name))
        except FileNotFoundError:
            return False
        return True

    def names(self, folder: str = ".", *, prefix: str = "", after: str = "") -> list[str]:
        key = self._key(folder)
        if prefix or after:
            found = self._client.walk(key, prefix=prefix, after=after)
            names = {info.key.removeprefix(key).lstrip("/").partition("/")[0] for info in found}
        else:
            names = set(self._client.children(key))
        return sorted(name for name in names if is_listed(name, prefix, after))

    def versions(
        self, folder: str = ".", *, prefix: str = "", after: str = ""
    ) -> dict[str, Version]:
        key = self._key(folder)
        versions = {}
        for info in self._client.walk(key, prefix=prefix, after=after):
            name = info.key.removeprefix(key).lstrip("/")
            if "/" not in name and is_listed(name, prefix, after):
                versions[name] = Version(info.size, info.etag or "")
        return versions

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return in_threads(function, items)

    def remove(self, name: str) -> None:
        self._client.delete(self._key(name))

    def sync(self, name: str = ".") -> None:
        """Whatever a bucket shows is durable."""

    def _key(self, name: str) -> str:
        return (self.root / name).key
