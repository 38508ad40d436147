"""What one invocation did: `summary.json`, and the same in a few lines."""

import time
from collections import Counter
from typing import Any

from pipeline.base.errors import failure_warning
from pipeline.launch.worker import Worker
from pipeline.store.store import Store

TOTALS = (
    "prompt_tokens",
    "computed_prompt_tokens",
    "completion_tokens",
    "preemptions",
    "drafted_tokens",
    "accepted_tokens",
    "resumed_tokens",
    "reused_samples",
)
PER_WORKER = ("rows", "completion_tokens", "weight_bytes", "peak_cache_bytes", "peak_memory_bytes")
MANY_CUT_SHORT = 0.1


class Timeline:
    """When things happened, in seconds since the launch began."""

    def __init__(self) -> None:
        self.started = time.time()
        self._origin = time.monotonic()
        self._marks: dict[str, float] = {}

    def mark(self, event: str, again: bool = False) -> None:
        if again or event not in self._marks:
            self._marks[event] = time.monotonic() - self._origin

    def at(self, event: str) -> float:
        return self._marks.get(event, 0.0)

    def since(self, event: str) -> float:
        return time.monotonic() - self._origin - self._marks[event] if event in self._marks else 0.0


def summarise(store: Store, workers: list[Worker], timeline: Timeline) -> dict[str, Any]:
    worker_stats = [worker.stats for worker in workers]
    numerics = [vars(worker.ready.numerics) for worker in workers if worker.ready]
    numerics += store.numerics
    return {
        "complete": store.succeeded,
        "rows_done": store.rows_done,
        "rows_total": store.manifest.rows,
        "failed_rows": store.failed_rows,
        "left_out_rows": store.left_out_rows,
        "truncated_rows": store.truncated_rows,
        "truncated_tokens": store.truncated_tokens,
        "kernels": numerics[0]["kernels"] if numerics else None,
        "reproducible": all(n["reproducible"] and n == numerics[0] for n in numerics),
        "model_impl": store.manifest.model_impl,
        "dtype": store.manifest.dtype,
        "chat": store.manifest.chat,
        "started": timeline.started,
        "load_seconds": timeline.at("loaded"),
        "first_token_seconds": timeline.at("first token"),
        "generate_seconds": max(0.0, timeline.at("last part") - timeline.at("first row")),
        **{name: sum(getattr(stats, name) for stats in worker_stats) for name in TOTALS},
        "finish_reasons": sum((stats.finish_reasons for stats in worker_stats), Counter()),
        "workers": [_describe(worker, timeline) for worker in workers],
    }


def _describe(worker: Worker, timeline: Timeline) -> dict[str, Any]:
    totals = {name: getattr(worker.stats, name) for name in PER_WORKER}
    seconds = timeline.since("first row")
    rate = worker.stats.completion_tokens / seconds if seconds else 0.0
    return worker.describe() | totals | {"tokens_per_second": rate, "death": worker.death}


def in_words(summary: dict[str, Any], output: str) -> str:
    state = "Complete" if summary["complete"] else "Incomplete"
    lines = [f"{state}: {summary['rows_done']:,} of {summary['rows_total']:,} rows in {output}"]
    reasons = summary["finish_reasons"]
    seconds = summary["generate_seconds"]
    if reasons and seconds:
        count = summary["completion_tokens"]
        unit = "tokens"
        if not count:  # as under embed and classify
            count = reasons.total()
            unit = "rows"
        lines += [
            "This launch: {count:,} {unit} in {generate_seconds:.1f} s ({rate:,.0f} a second) on "
            "{kernels} kernels, after {load_seconds:.1f} s of loading. {prompts}".format(
                **summary, count=count, unit=unit, rate=count / seconds, prompts=_prompts(summary)
            ),
            f"Its finish reasons: {_counts(reasons)}.",
        ]
    if summary["model_impl"] != "native":
        lines.append("The model ran with engine.model_impl={model_impl}.".format(**summary))
    if summary["left_out_rows"]:
        lines.append("where left out {left_out_rows:,} of {rows_done:,} rows.".format(**summary))
        if summary["left_out_rows"] == summary["rows_total"]:
            lines.append("Warning: where is true of no row, so the run is empty.")
    if summary["drafted_tokens"]:
        line = "Speculation: {accepted_tokens:,} of {drafted_tokens:,} draft tokens were accepted."
        lines.append(line.format(**summary))
    if summary["resumed_tokens"]:
        lines.append(f"{summary['resumed_tokens']:,} tokens were taken from checkpoints.")
    if summary["reused_samples"]:
        lines.append(f"{summary['reused_samples']:,} samples were copied from earlier runs.")
    if summary["failed_rows"]:
        lines.append(f"Failed rows: {_counts(summary['failed_rows'])}.")
    if reasons["length"] > MANY_CUT_SHORT * reasons.total():
        share = reasons["length"] / reasons.total()
        lines.append(
            f"Warning: in this launch, {share:.0%} of completions were cut off by "
            "sampling.max_tokens or the end of the context."
        )
    if summary["truncated_rows"]:
        lines.append(
            "Warning: prompt.truncate cut {truncated_tokens:,} tokens from {truncated_rows:,} of "
            "{rows_done:,} rows. See the column truncated_tokens.".format(**summary)
        )
    if warning := failure_warning(summary["failed_rows"], summary["rows_done"]):
        lines.append(warning)
    return "\n".join(lines)


def _prompts(summary: dict[str, Any]) -> str:
    computed = summary["computed_prompt_tokens"]
    finished = summary["prompt_tokens"]
    if computed <= finished:
        return f"{computed:,} of {finished:,} prompt tokens were computed."
    return (
        f"{computed:,} prompt tokens were computed. The finished samples have {finished:,}, and "
        "the rest was preempted or left unfinished."
    )


def _counts(counter: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counter.most_common())
