"""Which of a run's rows an export writes: `--where`, and `--best` with `--per`."""

import itertools
import json
import logging
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import pyarrow as pa

from pipeline.base.errors import JobError, RowError
from pipeline.base.tables import take_rows
from pipeline.prompts.expressions import Expression, as_number
from pipeline.store.view import View

log = logging.getLogger(__name__)

NO_ROW = "Warning: --where is true of no row. Export without it to see what the cells hold."
Record = dict[str, Any]


class Selection:
    def __init__(self, view: View, where: str | None, best: str | None, per: str | None) -> None:
        if (best is None) != (per is None):
            raise JobError("--best and --per go together, as in --best score --per question.")
        self._view = view
        sources = {"--where": where, "--best": best, "--per": per}
        self._expressions = {
            option: Expression(source, option, [*view.names.values()])
            for option, source in sources.items()
            if source is not None
        }
        self._needed = {view.names["row_index"], view.names["error_code"]}
        for expression in self._expressions.values():
            self._needed.update(expression.names.values())
        self._best = None if best is None else self._best_positions()

    def tables(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        if self._best is not None:
            return self._at_positions(columns, self._best)
        if "--where" in self._expressions:
            return self._filtered(columns)
        return self._view.tables(columns)

    def records(self, columns: Sequence[str]) -> Iterator[Record]:
        return itertools.chain.from_iterable(map(self._view.rows, self.tables(columns)))

    def _at_positions(
        self, columns: Sequence[str], positions: Container[int]
    ) -> Iterator[pa.Table]:
        start = 0
        for table in self._view.tables(columns):
            yield take_rows(table, (at for at in range(len(table)) if start + at in positions))
            start += len(table)

    def _filtered(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """In one pass, which remembers nothing."""
        count = 0
        for table in self._view.tables([*self._needed.union(columns)]):
            rows = self._view.rows(table.select([*self._needed]))
            wanted = [at for at, row in enumerate(rows) if self._is_wanted(row)]
            count += len(wanted)
            yield take_rows(table.select(columns), wanted)
        if not count:
            log.warning(NO_ROW)

    def _is_wanted(self, row: Record) -> bool:
        where = self._expressions.get("--where")
        return where is None or self._evaluated(where.holds, row)

    def _matching(self) -> Iterator[tuple[int, Record]]:
        """Each row that `--where` keeps, with its position among all of the run's samples."""
        tables = self._view.tables([*self._needed])
        for position, row in enumerate(itertools.chain.from_iterable(map(self._view.rows, tables))):
            if self._is_wanted(row):
                yield position, row

    def _best_positions(self) -> set[int]:
        """The first among equals wins. A row that failed, or has no value, cannot."""
        groups = set()
        best: dict[str, tuple[list[float], int]] = {}
        for position, row in self._matching():
            key = self._evaluated(self._expressions["--per"], row)
            group = json.dumps(key, sort_keys=True, default=repr)
            groups.add(group)
            rank = None if row[self._view.names["error_code"]] else self._rank(row)
            if rank is not None and (group not in best or rank > best[group][0]):
                best[group] = rank, position
        if not groups and "--where" in self._expressions:
            log.warning(NO_ROW)
        if groups and not best:
            raise JobError("--best gives a number for no row. Give a score, as in --best logprob.")
        if len(groups) > len(best):
            log.warning(
                "Warning: %s of %s groups are left out, since --best gives none of their rows a "
                "number.",
                f"{len(groups) - len(best):,}",
                f"{len(groups):,}",
            )
        return {position for _, position in best.values()}

    def _rank(self, row: Record) -> list[float] | None:
        """A list such as `[score, logprob]` is compared item by item."""
        value = self._evaluated(self._expressions["--best"], row)
        items = value if isinstance(value, list | tuple) else [value]
        numbers = [number for number in map(as_number, items) if number is not None]
        return numbers if numbers and len(numbers) == len(items) else None

    def _evaluated(self, expression: Callable[[Record], Any], row: Record) -> Any:
        try:
            return expression(row)
        except RowError as error:
            index = row[self._view.names["row_index"]]
            raise JobError(f"At row {index}, {error.message}.") from None
