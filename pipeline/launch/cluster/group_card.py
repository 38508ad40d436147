"""The file in which the leader of a node group tells the others how to reach it."""

import json
import time
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pipeline.base.errors import JobError
from pipeline.base.locations import BucketUrl, Location
from pipeline.store.disk import PrivateDisk

LOOK_SECONDS = 0.2


class Contact(NamedTuple):
    node: str
    host: str
    port: int
    key: str  # whoever has it can run code as this user


@dataclass(frozen=True)
class GroupCard:
    root: Path
    name: PurePosixPath

    @classmethod
    def of(cls, output: Location, group: str) -> "GroupCard":
        """Never in a bucket, which has no file modes to keep the key from its other readers."""
        # On disk, a node group is called a team.
        if isinstance(output, BucketUrl):
            return cls(Path.cwd(), PurePosixPath(f"arriero-team-{group}"))
        return cls(output, PurePosixPath(f"_run/team-{group}"))

    @property
    def folder(self) -> Path:
        return self.root / self.name.parent

    def write(self, leader: Contact) -> None:
        self._storage.put(str(self.name), json.dumps(leader).encode(), durable=False)

    def wait(self, seconds: float) -> Contact:
        deadline = time.monotonic() + seconds
        while (data := self._read()) is None:
            if time.monotonic() > deadline:
                raise JobError(
                    f"{self.root / self.name} did not appear. All nodes must share its folder."
                )
            time.sleep(LOOK_SECONDS)
        return Contact(*json.loads(data))

    def remove(self) -> None:
        self._storage.remove(str(self.name))

    @property
    def _storage(self) -> PrivateDisk:
        return PrivateDisk(self.root)

    def _read(self) -> bytes | None:
        # By listing: NFS remembers for a while that a name was missing.
        if self.name.name not in self._storage.names(str(self.name.parent)):
            return None
        return self._storage.read(str(self.name))
