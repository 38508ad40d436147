"""A run's folder, for a launch that writes to it. docs/format.md describes it."""

import io
import logging
import secrets
from typing import Any

from pipeline.store.contents import SUCCESS, Contents
from pipeline.store.footers import encode_footers
from pipeline.store.parts import PART_PREFIX, SORTED_SHARDS, part_name, read_footer, shard_of

log = logging.getLogger(__name__)

FOOTERS_AT_A_TIME = 256  # while the run goes on, since leases wait behind them


class Store(Contents):
    """Different shards may be committed and checked at once."""

    def reopen_if_incomplete(self) -> None:
        if self.was_finished and not self.complete:
            for shard in self.missing:
                log.warning("%s is computed again, since it is missing.", part_name(shard))
            self.storage.remove(SUCCESS)
            self.storage.sync()
            self.was_finished = False

    def list_new_parts(self) -> None:
        """Counts peers' parts by their names alone."""
        first = min(self.unfinished.copy(), default=0)
        can_skip = first > 0 and len(self.manifest.shards) <= SORTED_SHARDS
        after = part_name(first - 1) if can_skip else ""
        names = self.storage.names(prefix=PART_PREFIX, after=after)
        new = self.unfinished.intersection(map(shard_of, names))
        damaged = new.intersection(self.damaged)
        self._count_rows(new - damaged)
        self.storage.map(self.check, sorted(damaged))  # a peer may have replaced them

    def read_some_footers(self) -> None:
        self.storage.map(self.check, self.unread[:FOOTERS_AT_A_TIME])

    def commit(self, shard: int, data: bytes) -> None:
        name = part_name(shard)
        if shard in self.damaged and not self.check(shard):
            self.storage.put(name, data)
        elif shard in self.parts:  # a peer's
            self.storage.sync()  # which may have died between linking it and syncing it
            return
        elif not self.storage.publish(name, data):
            if not self.check(shard):
                self.commit(shard, data)  # what holds the name is damaged, and now known to be
            return
        self._count(read_footer(io.BytesIO(data), self.manifest, shard))

    def keep_footers(self) -> None:
        data = encode_footers(self.parts, self._versions)
        self.storage.put(self._footers_name, data, durable=False)

    def finish(self) -> None:
        assert self.complete
        self.storage.sync()  # a peer may have died between linking a file and syncing it
        self.storage.together(self.checkpoints.discard_all, self._mark_finished)

    def write_summary(self, summary: dict[str, Any], as_latest: bool) -> None:
        if as_latest and self.manifest.format_version == 1:
            self.launches.keep_latest()  # an earlier release wrote only summary.json
        self.launches.record(summary, as_latest)

    def _mark_finished(self) -> None:
        if not self.was_finished:
            self.storage.publish(SUCCESS, b"")
            self.was_finished = True

    def _note_damage(self, shard: int, reason: str) -> None:
        if shard not in self.damaged:
            # Copied and not moved: a peer may just have put a good one in its place.
            name = part_name(shard)
            aside = f"{self.home}/{name}.{secrets.token_hex(4)}.damaged"
            self.storage.publish(aside, self.storage.read(name) or b"")
            log.warning("%s is computed again, since %s. A copy is %s.", name, reason, aside)
        super()._note_damage(shard, reason)
