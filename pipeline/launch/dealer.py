"""Decides which units each worker gets."""

from collections import Counter
from collections.abc import Callable

from pipeline.sources import Rows
from pipeline.store import Store
from pipeline.store.claims import Claims
from pipeline.worker.messages import Unit

DEAL_BYTES = 1 << 27


class Dealer:
    def __init__(self, store: Store, claims: Claims, read: Callable[[int], Rows]) -> None:
        self._store = store
        self._claims = claims
        self._read = read
        self._size = store.manifest.size
        # Ascending, since the input is read forwards. Units that a peer holds stay here.
        self._undealt = dict.fromkeys(store.manifest.units)
        self._unfinished_rows = store.manifest.rows
        self.dealt_rows = 0
        self.rows_elsewhere = 0  # done by earlier launches and by peers
        self.failed_elsewhere: Counter[str] = Counter()
        for unit in store.parts:
            self._found(unit)

    def deal(self, held: set[int], wanted: int) -> list[Unit]:
        """About `wanted` more rows, within the worker's share of what is unfinished."""
        share = -(-self._unfinished_rows // self._claims.workers())
        room = share - sum(map(self._size, held))
        units: list[Unit] = []
        size = 0
        for index in list(self._undealt):
            if wanted <= 0 or size > DEAL_BYTES or ((held or units) and self._size(index) > room):
                break
            claimed = self._claims.take(index)
            if self._store.check(index):  # after claiming: a peer commits, and then releases
                self._found(index)
            elif claimed:
                units.append(Unit(index, self._store.manifest.cuts[index], self._read(index)))
                del self._undealt[index]
                self.dealt_rows += self._size(index)
                room, wanted = room - self._size(index), wanted - self._size(index)
                size += units[-1].rows.table.nbytes
        return units

    def commit(self, unit: int, data: bytes) -> None:
        self._store.commit(unit, data)
        self._finished(unit)

    def _found(self, unit: int) -> None:
        del self._undealt[unit]
        self.rows_elsewhere += self._size(unit)
        self.failed_elsewhere.update(self._store.parts[unit].failed_rows)
        self._finished(unit)

    def _finished(self, unit: int) -> None:
        self._claims.release(unit)
        self._unfinished_rows -= self._size(unit)
