"""Follows each row from its request to its place in a part."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass, field

from engine import Numerics, Output, Request
from pipeline.store.parts import encode_part
from pipeline.tasks.generate import Generate, Record, Sample
from pipeline.worker.messages import Part, Start, Tally, Unit


@dataclass
class OpenUnit:
    unit: Unit
    samples: list[list[Sample]]  # for each row that makes a request
    errors: list[list[Record]]  # for each that does not
    records: list[Record] = field(default_factory=list)
    rows_done: int = 0

    @classmethod
    def start(cls, unit: Unit, task: Generate) -> "OpenUnit":
        rows = [task.start(i, row) for i, row in enumerate(unit.rows.values, unit.first_row)]
        return cls(unit, [s for s, _ in rows if s], [errors for _, errors in rows if errors])

    @property
    def requests(self) -> list[Request]:
        return [samples[0].request for samples in self.samples]


@dataclass
class OpenRow:
    unit: OpenUnit
    unfinished: dict[int, Sample]
    records: list[Record] = field(default_factory=list)


class Ledger:
    """Used by one thread only."""

    def __init__(self, start: Start, task: Generate, numerics: Numerics) -> None:
        self.tally = Tally()
        self.parts: list[Part] = []  # finished, for the caller to take
        self._start = start
        self._task = task
        self._numerics = dataclasses.asdict(numerics)
        self._rows: dict[Hashable, OpenRow] = {}

    def open(self, unit: OpenUnit) -> None:
        for samples in unit.samples:
            self._rows[samples[0].request.id] = OpenRow(unit, dict(enumerate(samples)))
        for records in unit.errors:
            self._close_row(unit, records)

    def take(self, output: Output) -> bool:
        """Returns whether the engine must be told to drop the sample."""
        row = self._rows.get(output.request_id)
        if row is None or output.sample not in row.unfinished:
            return False  # the engine ran on past a stop string
        sample = row.unfinished[output.sample]
        counted = len(sample.tokens)
        record = self._task.advance(sample, output)
        kept = len(sample.tokens) if record is None else record["completion_tokens"]
        self.tally.completion_tokens += kept - counted
        if record is None:
            return False
        self.tally.prompt_tokens += record["prompt_tokens"]
        del row.unfinished[output.sample]
        row.records.append(record)
        if not row.unfinished:
            self._close_row(self._rows.pop(output.request_id).unit, row.records)
        return output.finish is None

    def _close_row(self, unit: OpenUnit, records: list[Record]) -> None:
        tally = self.tally
        tally.rows += 1
        tally.finish_reasons.update(record["finish_reason"] for record in records)
        if failure := next((record for record in records if "error" in record), None):
            tally.failed_rows[failure["error_code"]] += 1
            tally.first_error = tally.first_error or "row {row_index}: {error}".format_map(failure)
        unit.records += records
        unit.rows_done += 1
        if unit.rows_done == len(unit.unit.rows.values):
            self.parts.append(self._part(unit.unit, unit.records))

    def _part(self, unit: Unit, records: list[Record]) -> Part:
        job, worker = self._start.job, self._start.worker
        records.sort(key=lambda record: (record["row_index"], record["sample_index"]))
        table = job.outputs.table(records, unit.rows.table, unit.first_row)
        return Part(unit.index, encode_part(table, job.run_id, unit.index, self._numerics, worker))
