"""The launcher's loop: deal rows to the workers, and commit the parts that come back."""

import logging
import sys
import time
from collections import Counter
from multiprocessing.connection import wait

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from pipeline.errors import JobError
from pipeline.launch.dealer import Dealer
from pipeline.launch.process import Worker
from pipeline.launch.summary import Timeline
from pipeline.store import Store
from pipeline.store.claims import Claims
from pipeline.worker.messages import Failed, Hungry, Notice, Part, Ready, Report, Tally

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
RATE_FROM_ROWS = 100
BAR = "{percentage:3.0f}%|{bar}| {n:,}/{total:,} rows [{elapsed}, ETA {remaining}{postfix}]"


def check_error_rate(
    failed: Counter[str], admitted: int, total: int, limit: float, example: str | None
) -> None:
    errors = failed.total()
    if errors and (admitted >= RATE_FROM_ROWS or errors == total) and errors / admitted > limit:
        codes = ", ".join(f"{count:,} {code}" for code, count in failed.most_common())
        raise JobError(
            f"{errors:,} of {admitted:,} rows failed ({codes}), above max_error_rate={limit}. "
            + (f"The first was {example}. " if example else "")
            + "Mend the rows, or raise max_error_rate and the same command goes on."
        )


class Supervisor:
    def __init__(
        self,
        workers: list[Worker],
        store: Store,
        claims: Claims,
        dealer: Dealer,
        timeline: Timeline,
        max_error_rate: float,
    ) -> None:
        self._workers = workers
        self._store = store
        self._claims = claims
        self._dealer = dealer
        self._timeline = timeline
        self._max_error_rate = max_error_rate
        self._said: set[str] = set()

    def run(self) -> None:
        """Returns when every part exists, whoever wrote it."""
        workers = {worker.connection: worker for worker in self._workers}
        bar = tqdm(
            total=self._store.manifest.rows,
            initial=self._dealer.rows_elsewhere,
            bar_format=BAR,
            mininterval=0.5 if sys.stderr.isatty() else 30,
            miniters=0,
            smoothing=0,
        )
        polled = 0.0
        with bar, logging_redirect_tqdm():
            while not self._store.complete:
                ready = wait(list(workers), POLL_SECONDS)
                for connection, worker in workers.items():
                    if connection in ready:
                        self._handle(worker, worker.receive())
                if time.monotonic() - polled > POLL_SECONDS:
                    polled = time.monotonic()
                    self._claims.beat(sum(worker.tally.steps for worker in self._workers))
                    for worker in self._workers:
                        self._feed(worker)
                self._show(bar)

    def _handle(self, worker: Worker, report: Report) -> None:
        match report:
            case Ready():
                worker.ready = report
                self._timeline.mark("loaded")
                self._announce(worker, report)
            case Hungry(rows):
                worker.wants = rows
                self._feed(worker)
            case Tally():
                worker.tally = report
                if report.completion_tokens:
                    self._timeline.mark("first token")
                self._check_errors()
            case Part(unit, data):
                self._dealer.commit(unit, data)
                self._timeline.mark("last part", again=True)
                worker.units.remove(unit)
                self._feed(worker)
            case Notice(text):
                self._warn(text)
            case Failed(reason):
                raise JobError(f"{worker} failed. {reason}")

    def _feed(self, worker: Worker) -> None:
        if not worker.wants:
            return
        self._timeline.mark("first row")
        if units := self._dealer.deal(worker.units, worker.wants):
            worker.wants = 0
            worker.units.update(unit.index for unit in units)
            worker.send(units)

    def _check_errors(self) -> None:
        dealer, tallies = self._dealer, [worker.tally for worker in self._workers]
        admitted = dealer.rows_elsewhere + dealer.dealt_rows
        if admitted >= RATE_FROM_ROWS:  # a smaller job is judged once its rows are stored
            failed = sum((tally.failed_rows for tally in tallies), dealer.failed_elsewhere)
            example = next(filter(None, (tally.first_error for tally in tallies)), None)
            check_error_rate(failed, admitted, admitted, self._max_error_rate, example)

    def _announce(self, worker: Worker, ready: Ready) -> None:
        numerics = ready.numerics
        log.info(
            "%s: %s kernels (%s), %s, a cache of up to %s tokens.",
            *(worker, numerics.kernels, numerics.device, numerics.dtype, f"{ready.cache_tokens:,}"),
        )
        if not numerics.reproducible:
            self._warn(
                f"The {numerics.kernels} kernels are not reproducible: results can vary with the "
                "batch, dp and interruptions."
            )
        for part in self._store.parts.values():
            if part.numerics and part.numerics != vars(numerics):
                self._warn(
                    f"Earlier parts have other numerics ({part.numerics}), so this run's bits can "
                    "differ from those of a run on one kind of device."
                )

    def _warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning("Warning: %s", text)

    def _show(self, bar: tqdm) -> None:
        tallies = [worker.tally for worker in self._workers]
        if seconds := self._timeline.since("first row"):
            tokens = sum(tally.completion_tokens for tally in tallies)
            bar.set_postfix_str(f"{tokens / seconds:,.0f} tokens/s", refresh=False)
            bar.update(self._dealer.rows_elsewhere + sum(tally.rows for tally in tallies) - bar.n)
        else:
            bar.unpause()  # loading is no guide to the ETA
