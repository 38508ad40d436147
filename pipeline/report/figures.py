"""What a report shows, gathered in one pass and in bounded memory."""

import json
import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pipeline.store.contents import Contents

Record = dict[str, Any]

BINS, SHOWN_ROWS, SHOWN_ERRORS, SHOWN_CHARACTERS = 20, 300, 10, 2000
COMPARED = ("completion", "choice", "finish_reason", "error_code")


@dataclass
class Figures:
    lengths: dict[str, Counter[int]]
    reasons: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    rows: list[Record] = field(default_factory=list)

    def histogram(self, name: str) -> list[tuple[int, int, int]]:
        """Each bin's least and greatest length, and its count."""
        counts = self.lengths[name]
        least = min(counts, default=0)
        width, bins = (max(counts, default=0) - least) // BINS + 1, Counter[int]()
        for length, count in counts.items():
            bins[(length - least) // width] += count
        return [
            (least + i * width, least + (i + 1) * width - 1, bins[i])
            for i in range(max(bins, default=-1) + 1)
        ]


@dataclass
class Comparison:
    both: int = 0
    only_one: int = 0
    differing: int = 0
    only_in_logprob: int = 0
    rows: list[tuple[Record, Record]] = field(default_factory=list)


def tally(run: Contents) -> Figures:
    figures = Figures({"prompt_tokens": Counter(), "completion_tokens": Counter()})
    # Seeded, so that the page is the same each time. The first rows of each error are all shown.
    total = sum(footer.records for footer in run.parts.values())
    shown = set(random.Random(0).sample(range(total), min(total, SHOWN_ROWS)))
    for index, record in enumerate(run.records()):
        figures.reasons[record["finish_reason"]] += 1
        if code := record["error_code"]:
            figures.errors[code] += 1
        else:
            for name, counts in figures.lengths.items():
                counts[record[name]] += 1
        if index in shown or (code and figures.errors[code] <= SHOWN_ERRORS):
            figures.rows.append(_shown(run, record))
    return figures


def compare(run: Contents, other: Contents) -> Comparison:
    """Pairs rows by their place in the input."""
    found, ours, theirs = Comparison(), run.records(), other.records()
    a, b = next(ours, None), next(theirs, None)
    while a and b:
        here, there = ((record["row_index"], record["sample_index"]) for record in (a, b))
        if here != there:
            found.only_one += 1
        elif any(a.get(name) != b.get(name) for name in COMPARED):
            found.differing += 1
            if len(found.rows) < SHOWN_ROWS:
                found.rows.append((_shown(run, a), _shown(other, b)))
        else:
            found.only_in_logprob += a["logprob"] != b["logprob"]
        found.both += here == there
        a, b = next(ours, None) if here <= there else a, next(theirs, None) if there <= here else b
    found.only_one += bool(a or b) + sum(1 for rest in (ours, theirs) for _ in rest)
    return found


def _shown(run: Contents, record: Record) -> Record:
    inputs = {
        name: _text(record[name]) for name in run.manifest.carried if record[name] is not None
    }
    kept = ("row_index", "sample_index", "finish_reason", "error_code", "logprob")
    result = _text(record["error"] or record["completion"])
    return {name: record[name] for name in kept} | {"inputs": inputs, "result": result}


def _text(value: Any) -> str:
    def describe(other: Any) -> str:
        return f"({len(other):,} bytes)" if isinstance(other, bytes) else str(other)

    text = (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=describe)
    )
    cut = len(text) - SHOWN_CHARACTERS
    return text if cut <= 0 else f"{text[:SHOWN_CHARACTERS]} … ({cut:,} more characters)"
