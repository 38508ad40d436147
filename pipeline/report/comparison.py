"""Two runs side by side: their jobs and their rows."""

import heapq
import itertools
import operator
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipeline.base.fingerprints import data_difference
from pipeline.report.samples import ADDED, Record, Sample, Samples
from pipeline.status import describe_numerics
from pipeline.store.contents import Contents, differences

ANSWER = ("completion", "choice_index", "finish_reason", "error_code")
LOGPROBS = ("logprob", "choice_logprobs", "is_greedy")
VECTORS = ("scores", "embedding")
POSITION = operator.itemgetter("row_index", "sample_index")
SHOWN_PAIRS = 300
CHANGES = ("turned wrong", "turned right", "other text", "other vector", "other log-probability")


class Pair(NamedTuple):
    change: str
    ours: Sample
    theirs: Sample


@dataclass
class Comparison:
    data_difference: str | None
    both: int = 0
    only_one: int = 0
    changes: Counter[str] = field(default_factory=Counter)
    rows: list[Pair] = field(default_factory=list)


def job_differences(run: Contents, other: Contents) -> dict[str, list[Any]]:
    """Whatever can set two runs' results apart, with its value in each."""
    found = differences([run, other])
    ours = _beyond_settings(run)
    theirs = _beyond_settings(other)
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            found[name] = [ours.get(name), theirs.get(name)]
    return found


def _beyond_settings(run: Contents) -> dict[str, Any]:
    """A key such as `model` gives only a place, and `auto` can come to mean several things."""
    manifest = run.manifest
    facts: dict[str, Any] = {
        f"content of {name}": fingerprint
        for name, fingerprint in manifest.fingerprints.items()
        if fingerprint != manifest.settings.get(name)  # a template given as text is a setting
    }
    facts["dtype in effect"] = manifest.dtype
    facts["model_impl in effect"] = manifest.model_impl
    facts["chat template applied"] = manifest.chat
    facts["format"] = manifest.format_version
    facts["numerics"] = "\n".join(sorted(map(describe_numerics, run.numerics)))
    facts |= {f"version of {name}": version for name, version in manifest.versions.items()}
    return facts


def compare(ours: Samples, theirs: Samples, asked: Container[int]) -> Comparison:
    """Pairs rows by their place in the input. `asked` are rows to show whatever the limit."""
    fingerprints = [each.run.manifest.fingerprints["data"] for each in (ours, theirs)]
    found = Comparison(data_difference(*fingerprints))
    kept: dict[str, list[list[Record]]] = {change: [] for change in CHANGES}
    merged = heapq.merge(ours.records(), theirs.records(), key=POSITION)  # ties keep this order
    for (index, _), group in itertools.groupby(merged, POSITION):
        records = list(group)
        if len(records) == 1:
            found.only_one += 1
            continue
        found.both += 1
        first, second = records
        change = _change(first, second, ours.is_right(first), theirs.is_right(second))
        if change:
            found.changes[change] += 1
            if len(kept[change]) < SHOWN_PAIRS or index in asked:
                kept[change].append(records)

    for change, pairs in kept.items():
        # Half of the room is for each way to flip, so that neither hides the other.
        room = SHOWN_PAIRS // 2 if change in CHANGES[:2] else SHOWN_PAIRS - len(found.rows)
        for number, (first, second) in enumerate(pairs):
            if number < room or first["row_index"] in asked:
                shown = ours.shown(first, against=second), theirs.shown(second, against=first)
                found.rows.append(Pair(change, *shown))
    return found


def _change(ours: Record, theirs: Record, was: bool | None, is_now: bool | None) -> str | None:
    """`was` and `is_now` say whether each is right."""
    if {was, is_now} == {True, False}:
        return "turned right" if is_now else "turned wrong"
    if _differ(ours, theirs, ANSWER) or _earlier_answers(ours) != _earlier_answers(theirs):
        return "other text"
    if _differ(ours[ADDED], theirs[ADDED], VECTORS):
        return "other vector"
    return "other log-probability" if _differ(ours, theirs, LOGPROBS) else None


def _earlier_answers(record: Record) -> list[str]:
    """Of a conversation, all but the last."""
    return (record[ADDED].get("completions") or [])[:-1]


def _differ(ours: Record, theirs: Record, columns: Sequence[str]) -> bool:
    return any(ours.get(name) != theirs.get(name) for name in columns)
