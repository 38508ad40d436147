"""Storage in a folder. It needs no locks and no clocks, so it holds on NFS."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from pipeline.base.drafts import replacing
from pipeline.store.storage import Storage, Version, is_listed

Result = TypeVar("Result")
Move = Callable[[str, str], None]

STALE_ATTEMPTS = 3
# SMB and some FUSE mounts cannot sync a folder, and a shared parent may not be ours to read.
CANNOT_SYNC_FOLDER = (errno.EINVAL, errno.EOPNOTSUPP, errno.EACCES)


class Disk(Storage):
    root: Path

    def __init__(self, root: Path) -> None:
        self.root = root
        self._made: set[str] = set()  # folders
        self._anchored: set[str] = set()  # those that power loss cannot take away

    def publish(self, name: str, data: bytes, *, durable: bool = True) -> bool:
        return self._write(name, data, self.link, durable)

    def put(self, name: str, data: bytes, *, durable: bool = True) -> None:
        self._write(name, data, self.rename, durable)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        with replacing(self.root / name) as draft, draft.open("wb") as file:
            yield file

    def read(self, name: str) -> bytes | None:
        try:
            return _past_stale_handles((self.root / name).read_bytes)
        except FileNotFoundError:
            return None

    def open(self, name: str) -> BinaryIO:
        return _past_stale_handles(lambda: (self.root / name).open("rb"))

    def exists(self, name: str) -> bool:
        try:
            return _past_stale_handles((self.root / name).exists)
        except FileNotFoundError:
            return False

    def names(self, folder: str = ".", *, prefix: str = "", after: str = "") -> list[str]:
        return sorted(name for name in self.list_folder(folder) if is_listed(name, prefix, after))

    def versions(
        self, folder: str = ".", *, prefix: str = "", after: str = ""
    ) -> dict[str, Version]:
        names = self.names(folder, prefix=prefix, after=after)
        found = {name: self.version(os.path.normpath(f"{folder}/{name}")) for name in names}
        return {name: version for name, version in found.items() if version}

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            _past_stale_handles((self.root / name).unlink)

    def sync(self, name: str = ".") -> None:
        """A file's bytes, or a folder's entries."""
        path = self.root / name
        try:
            _past_stale_handles(lambda: _fsync(path))
        except OSError as error:
            if error.errno not in CANNOT_SYNC_FOLDER or not path.is_dir():
                raise

    def probe(self) -> None:
        """A disk with no hard links says so at the first `publish`."""

    def _write(self, name: str, data: bytes, move: Move, durable: bool) -> bool:
        folder = os.path.dirname(name)
        self._prepare(folder, durable)
        # Beside its target, since BeeGFS and AFS link only within a folder. Readers of Parquet
        # folders pass over a hidden file.
        draft = os.path.join(folder, f".{secrets.token_hex(8)}.tmp")
        try:
            self.create(draft, data)
            if durable:
                self.sync(draft)
            won = self._put_in_place(draft, name, data, move)
        finally:
            self.remove(draft)
        if durable:
            self.sync(folder)
        return won

    def _prepare(self, folder: str, durable: bool) -> None:
        """Only once, so that a folder that is removed during a run is missed and not remade."""
        if folder not in self._made:
            self.make_folder(folder)
            self._made.add(folder)
        if durable and folder not in self._anchored:
            for parent in [*Path(folder).parents, ".."]:  # whoever made them may have died since
                self.sync(str(parent))
            self._anchored.add(folder)

    def _put_in_place(self, draft: str, name: str, data: bytes, move: Move) -> bool:
        try:
            _past_stale_handles(lambda: move(draft, name))
        except OSError as error:
            # When an answer is lost, NFS asks again, and reports the failure of the second try.
            if self.read(name) == data:
                return True
            if isinstance(error, FileExistsError):
                return False
            raise
        return True

    # The system calls that only a disk has. A simulated disk replaces them.

    def list_folder(self, folder: str) -> list[str]:
        try:
            return _past_stale_handles(lambda: os.listdir(self.root / folder))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def version(self, name: str) -> Version | None:
        try:
            status = _past_stale_handles((self.root / name).stat)
        except FileNotFoundError:
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        return Version(status.st_size, f"{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}")

    def make_folder(self, name: str) -> None:
        if self._made:
            self.root.stat()  # a root that has been removed stays so
        (self.root / name).mkdir(parents=True, exist_ok=True)

    def create(self, name: str, data: bytes) -> None:
        _past_stale_handles(lambda: (self.root / name).write_bytes(data))

    def link(self, name: str, new: str) -> None:
        """It refuses to overwrite, so the first finisher wins."""
        os.link(self.root / name, self.root / new)

    def rename(self, name: str, new: str) -> None:
        os.replace(self.root / name, self.root / new)


class ScratchDisk(Disk):
    """For a run that is read at once and then deleted."""

    lasts = False

    def sync(self, name: str = ".") -> None:
        pass


class PrivateDisk(Disk):
    """For files that no other user may read."""

    def create(self, name: str, data: bytes) -> None:
        _past_stale_handles(lambda: (self.root / name).touch(0o600))
        super().create(name, data)


def _past_stale_handles(operation: Callable[[], Result]) -> Result:
    """NFS answers ESTALE for a file that another node has replaced or removed.

    Another try looks the name up again. A file that stays stale is gone.
    """
    for _ in range(STALE_ATTEMPTS):
        try:
            return operation()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            stale = error
    raise FileNotFoundError(errno.ENOENT, stale.strerror, stale.filename)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
