"""The few operations that a disk and a bucket both have. docs/format.md is built on them."""

import operator
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, NamedTuple, TypeVar

from pipeline.base.errors import JobError
from pipeline.base.locations import Location

Item = TypeVar("Item")
Result = TypeVar("Result")


class Version(NamedTuple):
    size: int
    tag: str  # changes when the file does


class Storage(ABC):
    """Names are relative to `root`. Any thread may call, and a failure is an `OSError`.

    A file appears whole or not at all, and its folders come with it. One that is written with
    `durable=False` may be lost or cut short if a disk loses power.
    """

    root: Location
    lasts = True  # False for a run that is read at once and then deleted
    remote = False  # True where each operation is a request, which takes time and costs money

    @abstractmethod
    def publish(self, name: str, data: bytes, *, durable: bool = True) -> bool:
        """Puts the file if it is absent. Returns False if other bytes have taken the name."""

    @abstractmethod
    def put(self, name: str, data: bytes, *, durable: bool = True) -> None:
        """Puts the file, over any that has the name."""

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A `put` of any size, which need not be durable. Nothing changes if the block raises."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """A seekable file, or `FileNotFoundError`."""

    @abstractmethod
    def exists(self, name: str) -> bool:
        """Of a file. A bucket has no folders."""

    @abstractmethod
    def names(self, folder: str = ".", *, prefix: str = "", after: str = "") -> list[str]:
        """Of the files and folders directly in it, sorted, and without the hidden ones."""

    @abstractmethod
    def versions(
        self, folder: str = ".", *, prefix: str = "", after: str = ""
    ) -> dict[str, Version]:
        """Of the files among its `names`."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Does nothing if there is no such file."""

    @abstractmethod
    def sync(self, name: str = ".") -> None:
        """Makes a folder durable as it is now: removals too, and what a peer has put there."""

    def probe(self) -> None:
        """Raises `JobError` if `publish` cannot be relied on here."""
        name = f".{secrets.token_hex(8)}.probe"
        self.publish(name, b"first")
        overwritten = self.publish(name, b"second")
        self.remove(name)
        if overwritten:
            raise JobError(
                f"The server of {self.root} overwrites an object although it is told not to, so "
                "commits are not safe there. Use a server that honours conditional puts "
                "(If-None-Match), or set output to a folder on a disk, then copy it."
            )

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """For a function that waits for this storage. A bucket makes several calls at once."""
        return [function(item) for item in items]

    def together(self, *calls: Callable[[], Any]) -> list[Any]:
        """Calls that wait for this storage, and may be made in any order."""
        return self.map(operator.call, calls)


def is_listed(name: str, prefix: str, after: str) -> bool:
    """Hidden names are drafts, probes, and the .nfs files that NFS leaves behind."""
    return name.startswith(prefix) and name > after and not name.startswith(".")
