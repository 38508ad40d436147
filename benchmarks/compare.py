"""Runs the workloads through us and the peers in turn: `python -m benchmarks.compare`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from transformers import AutoTokenizer

from benchmarks import peers, workloads
from engine import Checkpoint, has_amx
from engine.kernels.cpu import library

HAS_BFLOAT16 = library.BFLOAT16_BUILD in library.usable_builds("bfloat16")
SETTINGS = [
    "device=cpu",
    "prompt.chat=false",
    "sampling.ignore_eos=true",
    "sampling.from_columns=[max_tokens,n,temperature]",
]


def measure_peak() -> float:
    """Floating-point operations a second on every core, with operands in registers."""
    burn, rates = library.load(library.usable_builds()[0]).burn, []
    for _ in range(5):
        start = time.perf_counter()
        rates.append(burn(50_000_000, len(os.sched_getaffinity(0))) / (time.perf_counter() - start))
    return max(rates)


def run_ours(model: str, workload: Path, *settings: str) -> dict[str, Any]:
    output = Path(tempfile.mkdtemp(dir=workload.parent))  # a run that exists would only resume
    arguments = [f"model={model}", f"data={workload}", f"output={output}", *SETTINGS, *settings]
    launched = time.time()
    done = subprocess.run([sys.executable, "-m", "pipeline.run", *arguments], capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    summary = json.loads((output / "_run/summary.json").read_text())
    summary["first_token_seconds"] += summary["started"] - launched  # Python's own start counts
    return summary


class Comparison:
    """One workload, and what each engine's runs of it gave."""

    def __init__(
        self, model: str, path: Path, rows: list[workloads.Row], quantization: str | None
    ) -> None:
        self._model = model
        self._path = path
        self._quantization = quantization
        self._checkpoint = Checkpoint(model)
        self._checkpoint.weight_files()
        prompts = AutoTokenizer.from_pretrained(model)([row["prompt"] for row in rows]).input_ids
        self._least = workloads.least_work(rows, prompts, self._checkpoint.spec)
        self._rates: dict[str, list[float]] = defaultdict(list)  # tokens a second, by engine
        self._peaks: list[float] = []
        self._summaries: list[dict[str, Any]] = []  # of our runs with the default dtype
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run_round(self, others: list[str]) -> None:
        self._peaks.append(measure_peak())
        self._summaries.append(self._run_ours("arriero"))
        self._peaks.append(measure_peak())
        if has_amx():
            self._run_ours("arriero-amx", "dtype=bfloat16", "engine.kernels=amx")
        elif HAS_BFLOAT16:
            self._run_ours("arriero-bfloat16", "dtype=bfloat16")
        for peer in others:
            self._record(peer, *peers.run(peer, self._checkpoint.folder, self._path))

    def rivals(self) -> dict[str, str]:
        """The peers that we are compared with, by their names in the table."""
        others = [name for name in self._rates if not name.startswith("arriero")]
        candidates = {
            "the fastest peer": others,
            "OpenVINO's defaults": [peer for peer in others if peer == "openvino"],
            "the fastest in float32": [peer for peer in others if peer in peers.FLOAT32],
        }
        return {label: max(found, key=self._rate) for label, found in candidates.items() if found}

    def column(self) -> dict[str, str]:
        column = {}
        for name, rates in self._rates.items():
            spread = f" ({min(rates):.1f} to {max(rates):.1f})" if len(rates) > 1 else ""
            column[f"{name}, tokens/s"] = f"{self._rate(name):.1f}{spread}"
        ours = [name for name in self._rates if name.startswith("arriero")]
        for label, peer in self.rivals().items():
            for name in ours:
                column[f"{name} over {label}"] = f"{self._rate(name) / self._rate(peer):.2f}"

        def middle(key: str) -> float:
            return median(summary[key] for summary in self._summaries)

        peak = median(self._peaks)
        overhead = median(_overhead(summary["workers"][0]) for summary in self._summaries)
        return column | {
            "Measured peak, GFLOP/s": f"{peak / 1e9:.0f}",
            "Our share of it": f"{self._least.operations / middle('generate_seconds') / peak:.0%}",
            "Prompt tokens computed": f"{middle('computed_prompt_tokens'):,.0f}",
            "The least possible": f"{self._least.prompt_tokens:,}",
            "Launch to first token, s": f"{middle('first_token_seconds'):.1f}",
            "Memory beside weights and cache, MB": f"{overhead / 1e6:.0f}",
        }

    def _run_ours(self, name: str, *settings: str) -> dict[str, Any]:
        quantization = f"quantization={self._quantization or 'null'}"
        summary = run_ours(self._model, self._path, quantization, *settings)
        self._record(name, summary["completion_tokens"], summary["generate_seconds"])
        return summary

    def _record(self, name: str, tokens: int, seconds: float) -> None:
        assert tokens == self._least.completion_tokens, f"{name} made {tokens}, not {self._least}"
        self._rates[name].append(tokens / seconds)

    def _rate(self, name: str) -> float:
        return median(self._rates[name])


def _overhead(worker: dict[str, int]) -> int:
    return worker["peak_memory_bytes"] - worker["weight_bytes"] - worker["peak_cache_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser)
    parser.add_argument("--peers", nargs="*", choices=peers.NAMES + peers.EIGHT_BIT)
    parser.add_argument("--quantization", choices=["int8"], help="against peers with 8-bit weights")
    parser.add_argument("--rounds", type=int, default=3, help="of us and the fastest peers")
    args = parser.parse_args()
    if args.peers is None:
        suited = [peer for peer in peers.NAMES if HAS_BFLOAT16 or "bfloat16" not in peer]
        args.peers = peers.EIGHT_BIT if args.quantization else suited

    columns = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in workloads.from_arguments(args).items():
            # Transformers shares no prefix, and would take an hour over the other three.
            others = [peer for peer in args.peers if peer != "transformers" or name == "plain"]
            path = Path(folder, f"{name}.jsonl")
            comparison = Comparison(args.model, path, rows, args.quantization)
            comparison.run_round(others)
            for _ in range(args.rounds - 1):
                comparison.run_round(sorted(set(comparison.rivals().values())))
            columns[name] = comparison.column()
            print(name, columns[name], file=sys.stderr)
    workloads.print_table(columns)


if __name__ == "__main__":
    main()
