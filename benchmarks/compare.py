"""Runs the workloads through us and the peers in turn: `python -m benchmarks.compare`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks import peers, workloads
from engine import Checkpoint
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


def run_ours(
    model: str, workload: Path, dtype: str = "auto", quantization: str | None = None
) -> dict[str, Any]:
    output = workload.with_suffix("") / dtype
    arguments = [f"model={model}", f"data={workload}", f"output={output}", f"dtype={dtype}"]
    arguments += [*SETTINGS, f"quantization={quantization or 'null'}"]
    launched = time.time()
    done = subprocess.run([sys.executable, "-m", "pipeline.run", *arguments], capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    summary = json.loads((output / "_run/summary.json").read_text())
    summary["first_token_seconds"] += summary["started"] - launched  # Python's own start counts
    return summary


def compare(
    model: str,
    path: Path,
    rows: list[workloads.Row],
    others: list[str],
    quantization: str | None = None,
) -> dict[str, str]:
    """One column of the table."""
    checkpoint = Checkpoint(model)
    checkpoint.weight_files()
    prompts = AutoTokenizer.from_pretrained(model)([row["prompt"] for row in rows]).input_ids
    least = workloads.least_work(rows, prompts, checkpoint.spec)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    before = measure_peak()
    summary = run_ours(model, path, quantization=quantization)
    peak = (before + measure_peak()) / 2
    results = {"arriero": (summary["completion_tokens"], summary["generate_seconds"])}
    if HAS_BFLOAT16:
        rounded = run_ours(model, path, "bfloat16", quantization)
        results["arriero-bfloat16"] = rounded["completion_tokens"], rounded["generate_seconds"]
    results |= {peer: peers.run(peer, checkpoint.folder, path) for peer in others}
    for name, (tokens, _) in results.items():
        assert tokens == least.completion_tokens, f"{name} made {tokens} tokens, not {least}"

    rates = {name: tokens / seconds for name, (tokens, seconds) in results.items()}
    column = {f"{name}, tokens/s": f"{rate:.1f}" for name, rate in rates.items()}
    if others:
        fastest = max(rates[peer] for peer in others)
        for name in sorted(rates.keys() - others):
            column[f"{name} over the fastest peer"] = f"{rates[name] / fastest:.2f}"
    if "openvino" in others:
        for name in sorted(rates.keys() - others):
            column[f"{name} over OpenVINO's defaults"] = f"{rates[name] / rates['openvino']:.2f}"
    if exact := [rates[peer] for peer in others if peer in peers.FLOAT32]:
        column["Over the fastest in float32"] = f"{rates['arriero'] / max(exact):.2f}"
    return column | {
        "Measured peak, GFLOP/s": f"{peak / 1e9:.0f}",
        "Our share of it": f"{least.operations / summary['generate_seconds'] / peak:.0%}",
        "Prompt tokens computed": f"{summary['computed_prompt_tokens']:,}",
        "The least possible": f"{least.prompt_tokens:,}",
        "Launch to first token, s": f"{summary['first_token_seconds']:.1f}",
        "Memory beside weights and cache, MB": f"{_overhead(summary['workers'][0]) / 1e6:.0f}",
    }


def _overhead(worker: dict[str, int]) -> int:
    return worker["peak_memory_bytes"] - worker["weight_bytes"] - worker["peak_cache_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser)
    parser.add_argument("--peers", nargs="*", choices=peers.NAMES + peers.EIGHT_BIT)
    parser.add_argument("--quantization", choices=["int8"], help="against peers with 8-bit weights")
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
            columns[name] = compare(args.model, path, rows, others, args.quantization)
            print(name, columns[name], file=sys.stderr)
    workloads.print_table(columns)


if __name__ == "__main__":
    main()
