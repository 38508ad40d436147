"""The workers that had a hand in a run, over all of its launches."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pipeline.store.contents import Contents


@dataclass
class WorkerFigures:
    launch: str
    rank: int
    host: str
    device: str
    rows: int = 0
    tokens_per_second: float | None = None
    death: str | None = None


class Speculation(NamedTuple):
    mode: str  # of the first launch. It changes no result, so a later one may have had another
    drafted: int
    accepted: int


def speculation_of(run: Contents) -> Speculation | None:
    """Over the launches that have ended. None if the run generates nothing."""
    config = run.manifest.config
    if config["task"]["name"] != "generate":
        return None
    summaries = run.launches.all()
    return Speculation(
        mode=config["engine"].get("speculation", "off"),  # early releases had none
        drafted=sum(summary.get("drafted_tokens", 0) for summary in summaries),
        accepted=sum(summary.get("accepted_tokens", 0) for summary in summaries),
    )


def workers_of(run: Contents) -> list[WorkerFigures]:
    """A launch that was killed, or has not ended, is known only from the parts that it stored."""
    figures: list[WorkerFigures] = []
    summarised = set()
    for summary in run.launches.all():
        if not any(map(_did_anything, summary["workers"])):
            continue
        launch = f"{datetime.fromtimestamp(summary['started'], UTC):%Y-%m-%d %H:%M:%S} UTC"
        for worker in summary["workers"]:
            summarised.add(_process(worker))
            totals = {name: worker[name] for name in ("rows", "tokens_per_second", "death")}
            figures.append(WorkerFigures(launch, **_place(worker), **totals))

    others: dict[tuple[str, int], WorkerFigures] = {}
    for footer in run.parts.values():
        if footer.worker and _process(footer.worker) not in summarised:
            new = WorkerFigures("running, or killed", **_place(footer.worker))
            others.setdefault(_process(footer.worker), new).rows += run.manifest.size(footer.unit)
    return [*figures, *others.values()]


def _did_anything(worker: dict[str, Any]) -> bool:
    return bool(worker["rows"] or worker["completion_tokens"] or worker["death"])


def _process(worker: dict[str, Any]) -> tuple[str, int]:
    return worker["host"], worker["pid"]


def _place(worker: dict[str, Any]) -> dict[str, Any]:
    return {name: worker[name] for name in ("rank", "host", "device")}
