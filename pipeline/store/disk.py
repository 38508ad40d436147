"""Every file operation of a run. It needs no locks and no clocks, so it holds on NFS."""

import contextlib
import os
import secrets
from pathlib import Path
from typing import BinaryIO


class Disk:
    """Names are relative to the output folder. `scratch` is a folder for files being written."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def names(self, folder: str = ".") -> list[str]:
        try:
            return os.listdir(self.root / folder)
        except FileNotFoundError:
            return []

    def exists(self, name: str) -> bool:
        return (self.root / name).exists()

    def open(self, name: str) -> BinaryIO:
        return (self.root / name).open("rb")

    def read(self, name: str) -> bytes | None:
        try:
            return (self.root / name).read_bytes()
        except FileNotFoundError:
            return None

    def make_folder(self, name: str) -> None:
        (self.root / name).mkdir(parents=True, exist_ok=True)

    def create(self, name: str, data: bytes) -> None:
        with (self.root / name).open("xb") as file:
            file.write(data)

    def link(self, name: str, new: str) -> None:
        os.link(self.root / name, self.root / new)

    def rename(self, name: str, new: str) -> None:
        os.replace(self.root / name, self.root / new)

    def remove(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def sync(self, name: str = ".") -> None:
        """A file's bytes, or a folder's entries."""
        descriptor = os.open(self.root / name, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def publish(
        self, name: str, data: bytes, scratch: str, *, replace: bool = False, durable: bool = True
    ) -> bool:
        """Makes a whole file appear at once. Returns False if the name was already taken."""
        draft, won = f"{scratch}/{secrets.token_hex(8)}.tmp", False
        try:
            self.create(draft, data)
            if durable:
                self.sync(draft)
            # link() refuses to overwrite, so the first finisher wins.
            with contextlib.suppress(FileExistsError):
                (self.rename if replace else self.link)(draft, name)
                won = True
        finally:
            self.remove(draft)
        if durable:
            self.sync(os.path.dirname(name))
        return won
