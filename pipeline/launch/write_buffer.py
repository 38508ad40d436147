"""Parts and checkpoints on their way to the storage.

It is what lets the engines go on through an outage. Whatever has gathered while one batch was being
written is the next, so a bucket's delay is paid once for many files.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pipeline.launch.background import Background
from pipeline.store.store import Store

MOST_BYTES = 1 << 28
# All that waits must be written in the seconds after a signal, and a disk takes one at a time.
MOST_PARTS_FOR_A_DISK = 8
MOST_PARTS_FOR_A_BUCKET = 1024


@dataclass(frozen=True, eq=False)
class Write:
    shard: int
    data: bytes
    is_part: bool


class WriteBuffer:
    """For the supervisor's thread. It holds one file for a shard: its part, or last checkpoint."""

    def __init__(
        self, store: Store, writer: Background, on_commit: Callable[[list[int]], None]
    ) -> None:
        self.files_written = 0
        self._store = store
        self._writer = writer
        self._on_commit = on_commit
        self._unwritten: dict[int, Write] = {}

    @property
    def is_empty(self) -> bool:
        return not self._unwritten

    @property
    def is_full(self) -> bool:
        most = MOST_PARTS_FOR_A_BUCKET if self._store.storage.remote else MOST_PARTS_FOR_A_DISK
        size = sum(len(write.data) for write in self._unwritten.values())
        return size > MOST_BYTES or len(self._shards_with_parts()) > most

    @property
    def finished_rows(self) -> int:
        """In the parts that have yet to be committed."""
        return sum(map(self._store.manifest.size, self._shards_with_parts()))

    def checkpoints(self) -> dict[int, bytes]:
        return {shard: write.data for shard, write in self._unwritten.items() if not write.is_part}

    def add(self, parts: dict[int, bytes], checkpoints: dict[int, bytes]) -> None:
        for shard, data in checkpoints.items():
            self._unwritten[shard] = Write(shard, data, is_part=False)
        for shard, data in parts.items():
            self._unwritten[shard] = Write(shard, data, is_part=True)
        self._write_batch()

    def _shards_with_parts(self) -> list[int]:
        writes = (write for write in self._unwritten.values() if write.is_part)
        return [write.shard for write in writes if write.shard not in self._store.parts]

    def _write_batch(self) -> None:
        if self._unwritten and self._writer.idle:
            batch = sorted(self._unwritten.values(), key=lambda write: not write.is_part)
            write_all = partial(self._store.storage.map, self._write, batch)
            self._writer.submit(write_all, lambda _: self._forget(batch))

    def _forget(self, batch: list[Write]) -> None:
        for write in batch:
            if self._unwritten[write.shard] is write:
                del self._unwritten[write.shard]
        if committed := [write.shard for write in batch if write.is_part]:
            self._on_commit(committed)
        self._write_batch()

    def _write(self, write: Write) -> None:
        """On the writer's threads."""
        store = self._store
        if write.is_part:
            store.commit(write.shard, write.data)
            store.checkpoints.discard(write.shard)
        elif write.shard not in store.parts:
            store.checkpoints.write(write.shard, write.data)
        self.files_written += 1
