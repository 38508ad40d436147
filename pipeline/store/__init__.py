"""A run's folder. A unit is done exactly when its part exists; nothing else records progress."""

import errno
import io
import json
import logging
import secrets
from typing import Any

from pipeline.errors import JobError
from pipeline.store.disk import Disk
from pipeline.store.manifest import Manifest
from pipeline.store.parts import DamagedPart, Footer, part_name, read_footer

log = logging.getLogger(__name__)

MANIFEST = "_run/manifest.json"
SUCCESS = "_SUCCESS"


def find_manifest(disk: Disk) -> Manifest | None:
    # Parts first: read the other way round, a run that a peer has just begun would look foreign.
    parts = [name for name in disk.names() if name.endswith(".parquet")]
    data = disk.read(MANIFEST)
    if data is None and parts:
        raise JobError(
            f"{disk.root} has Parquet files, such as {min(parts)}, but no {MANIFEST}. Nothing was "
            "changed. Choose another output."
        )
    return None if data is None else Manifest.parse(data, str(disk.root / MANIFEST))


def publish_manifest(disk: Disk, manifest: Manifest) -> Manifest:
    """Returns the one that won, which is a peer's if two launches began together."""
    home = f"_run/{manifest.run_id}"
    disk.make_folder(home)
    try:
        disk.publish(MANIFEST, manifest.model_dump_json(indent=1).encode(), home)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        raise JobError(
            f"{disk.root} does not support hard links, which make commits safe. Set output to a "
            "folder on a disk, then copy it."
        ) from None
    winner = find_manifest(disk)
    assert winner
    return winner


class Store:
    def __init__(self, disk: Disk, manifest: Manifest, verify: bool = False) -> None:
        self.disk = disk
        self.manifest = manifest
        self.home = f"_run/{manifest.run_id}"
        self.parts: dict[int, Footer] = {}
        self._verify = verify
        self._damaged: set[int] = set()
        disk.make_folder(self.home)
        for folder in ("_run", ".", ".."):  # whoever made them may have died before syncing
            disk.sync(folder)
        # Whatever _SUCCESS says: a part may have been deleted or cut short since.
        for unit in manifest.units:
            self.check(unit)
        if not self.complete and disk.exists(SUCCESS):
            disk.remove(SUCCESS)
            disk.sync()

    @property
    def complete(self) -> bool:
        return len(self.parts) == len(self.manifest.units)

    @property
    def succeeded(self) -> bool:
        return self.complete and self.disk.exists(SUCCESS)

    def check(self, unit: int) -> bool:
        """Whether a sound part is there, whoever wrote it."""
        name = part_name(unit)
        try:
            with self.disk.open(name) as file:
                self.parts[unit] = read_footer(file, self.manifest, unit, self._verify)
        except FileNotFoundError:
            pass
        except DamagedPart as damage:
            if unit not in self._damaged:
                # Copied and not moved: a peer may just have put a good one in its place.
                aside = f"{self.home}/{name}.{secrets.token_hex(4)}.damaged"
                self.disk.publish(aside, self.disk.read(name) or b"", self.home)
                log.warning("%s is computed again, since %s. A copy is %s.", name, damage, aside)
                self._damaged.add(unit)
        return unit in self.parts

    def commit(self, unit: int, data: bytes) -> None:
        replace = unit in self._damaged and not self.check(unit)
        if self.disk.publish(part_name(unit), data, self.home, replace=replace):
            self.parts[unit] = read_footer(io.BytesIO(data), self.manifest, unit)
        elif not self.check(unit):
            self.commit(unit, data)  # what holds the name is damaged, and now known to be

    def finish(self) -> None:
        assert self.complete
        self.disk.sync()  # a peer may have died between linking a part and syncing it
        self.disk.publish(SUCCESS, b"", self.home)

    def write_summary(self, summary: dict[str, Any]) -> None:
        data = json.dumps(summary, indent=1).encode()
        self.disk.publish("_run/summary.json", data, self.home, replace=True, durable=False)
