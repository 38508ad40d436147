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

    def remove(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def sync(self, folder: str = ".") -> None:
        descriptor = os.open(self.root / folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def publish(
        self, name: str, data: bytes, scratch: str, *, replace: bool = False, durable: bool = True
    ) -> bool:
        """Makes a whole file appear at once. Returns False if the name was already taken."""
        draft, target = self.root / scratch / f"{secrets.token_hex(8)}.tmp", self.root / name
        won = False
        try:
            with draft.open("xb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            # link() refuses to overwrite, so the first finisher wins.
            with contextlib.suppress(FileExistsError):
                (os.replace if replace else os.link)(draft, target)
                won = True
        finally:
            draft.unlink(missing_ok=True)
        if durable:
            self.sync(os.path.dirname(name))
        return won
