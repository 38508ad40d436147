"""A run's folder, for a launch that writes to it. docs/format.md describes it."""

import io
import logging
import secrets
from typing import Any

from pipeline.store.contents import SUCCESS, Contents
from pipeline.store.manifest import Manifest
from pipeline.store.parts import part_name, read_footer
from pipeline.store.storage import Storage

log = logging.getLogger(__name__)


class Store(Contents):
    def __init__(self, storage: Storage, manifest: Manifest, verify: bool = False) -> None:
        home = f"_run/{manifest.run_id}"
        storage.make_folder(f"{home}/spills")  # the name that checkpoints have on disk
        for folder in (home, "_run", ".", ".."):  # whoever made them may have died before syncing
            storage.sync(folder)
        super().__init__(storage, manifest, verify)
        if self.was_finished and not self.complete:
            for shard in self.missing:
                log.warning("%s is computed again, since it is missing.", part_name(shard))
            storage.remove(SUCCESS)
            storage.sync()

    def commit(self, shard: int, data: bytes) -> None:
        replace = shard in self.damaged and not self.check(shard)
        if shard in self.parts:  # a peer's
            self.storage.sync()  # which may have died between linking it and syncing it
        elif self.storage.publish(part_name(shard), data, replace=replace):
            self._count(read_footer(io.BytesIO(data), self.manifest, shard))
        elif not self.check(shard):
            self.commit(shard, data)  # what holds the name is damaged, and now known to be

    def finish(self) -> None:
        assert self.complete
        self.storage.sync()  # a peer may have died between linking a part and syncing it
        for shard in self.checkpoints.shards():
            self.checkpoints.discard(shard)
        self.storage.publish(SUCCESS, b"")

    def write_summary(self, summary: dict[str, Any]) -> None:
        if self.manifest.format_version == 1:
            self.launches.keep_latest()  # an earlier release wrote only summary.json
        self.launches.record(summary)

    def _note_damage(self, shard: int, reason: str) -> None:
        if shard not in self.damaged:
            # Copied and not moved: a peer may just have put a good one in its place.
            name = part_name(shard)
            aside = f"{self.home}/{name}.{secrets.token_hex(4)}.damaged"
            self.storage.publish(aside, self.storage.read(name) or b"")
            log.warning("%s is computed again, since %s. A copy is %s.", name, reason, aside)
        super()._note_damage(shard, reason)
