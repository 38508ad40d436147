"""Tokens a second at fixed lengths, with all requests queued at once, beside what the device can
do at best in matmul and in memory."""

import argparse
import gc
import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from engine import Checkpoint, Engine, EngineConfig, EngineError, Tuning
from engine.bench.measure import measure_ceilings, profile_case, run_case
from engine.bench.workloads import CASES, DEFAULT_MODELS, SHAPES, Case
from engine.execution.runner import Runner
from engine.kernels.tuner import FATAL, fastest
from engine.machine import local_file

MODES = ["reproducible", "fast"]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m engine.bench", description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    kernels = ["auto", "cpu", "amx", "triton", "reference"]
    parser.add_argument("--kernels", choices=kernels, default="auto")
    models = f"a folder or Hub id, or random weights in a shape: {', '.join(SHAPES)}"
    parser.add_argument("--model", action="append", help=models)
    fields = ("SHARED", "INPUT", "OUTPUT", "REQUESTS")
    parser.add_argument("--case", action="append", nargs=4, type=int, metavar=fields)
    parser.add_argument("--samples", type=int, default=1, help="of each request")
    parser.add_argument("--mode", action="append", choices=MODES, help="on a GPU, both by default")
    parser.add_argument("--quantization", choices=["fp8", "int8"], help="as the weights load")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--autotune", action="store_true", help="tune every kernel first")
    parser.add_argument("--profile", action="store_true", help="add the time by kernel")
    parser.add_argument("--json", type=local_file, default=Path("outputs/bench.json"))
    args = parser.parse_args(argv)
    if args.device == "cpu" and not (args.model and args.case):
        parser.error("the defaults would take days on a CPU; give --model and --case")
    args.cases = [Case(*numbers)._replace(samples=args.samples) for numbers in args.case or CASES]
    if any(case.shared < 0 or min(case[1:]) < 1 for case in args.cases):
        parser.error("a case needs at least one input token, output token, request and sample")
    args.mode = args.mode or (MODES if args.device == "cuda" else MODES[:1])
    return args


def run_model(
    name: str, mode: str, folder: str, args: argparse.Namespace, report: dict[str, Any]
) -> Iterator[None]:
    """Adds to the report, and yields whenever it has."""
    if name in SHAPES:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[name]))
    config = EngineConfig(
        model=folder if name in SHAPES else name,
        device=args.device,
        max_model_len=max(case.shared + case.input + case.output for case in args.cases),
        tuning=Tuning(args.kernels, mode == "reproducible", autotune=args.autotune or "auto"),
        random_weights=name in SHAPES,
        quantization=args.quantization,
        kv_cache_dtype=args.kv_cache_dtype,
    )
    start = time.perf_counter()
    runner = Runner(config)
    engine = Engine(runner)
    title = f"{name}, {engine.numerics.kernels}, {mode}"
    if args.quantization:
        title += f", {args.quantization}"
    if args.kv_cache_dtype != "auto":
        title += f", {args.kv_cache_dtype} cache"
    print(f"{title}: ready in {time.perf_counter() - start:.0f} s", flush=True)
    if runner.tuning_table:
        print(describe_tuning(runner.tuning_table), flush=True)
        report["tuning"][mode] = runner.tuning_table
        yield
    spec = Checkpoint(config.model).spec
    for seed, case in enumerate(args.cases):
        result = run_case(engine, runner.kernels, spec, case, seed)
        matmul, memory = (result[key] / ceiling for key, ceiling in report["ceilings"].items())
        print(
            f"{title}, {case}: {result['tokens_per_second']:,.0f} tokens/s, "
            f"{matmul:.0%} of the matmul ceiling, {memory:.0%} of the memory ceiling",
            flush=True,
        )
        report["results"].append({"model": name} | vars(engine.numerics) | case._asdict() | result)
        yield
    for number, case in enumerate(args.cases if args.profile else []):
        shares = profile_case(engine, case, len(args.cases) + number, args.device)
        largest = ", ".join(f"{kernel[:30]} {shares[kernel]:.1%}" for kernel in list(shares)[:8])
        print(f"{case}: busy {sum(shares.values()):.0%}; {largest}", flush=True)
        report["profiles"][f"{title}, {case}"] = shares
        yield


def describe_tuning(table: dict[str, Any]) -> str:
    trials = [results for name, results in table.items() if name != FATAL]
    winners = Counter(map(fastest, trials))
    dropped = Counter(
        f"{candidate} {result}"
        for results in trials
        for candidate, result in results.items()
        if isinstance(result, str)
    )
    return f"Chosen: {dict(winners.most_common())}\nDropped: {dict(dropped.most_common())}"


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    ceilings = measure_ceilings(args.device)
    print("Ceilings: {:,.2f} TFLOP/s, {:,.3f} TB/s".format(*(c / 1e12 for c in ceilings.values())))
    report: dict[str, Any] = {"torch": torch.__version__, "ceilings": ceilings}
    report |= {"results": [], "tuning": {}, "profiles": {}}
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for name in args.model or DEFAULT_MODELS:
        for mode in args.mode:
            with tempfile.TemporaryDirectory() as folder:
                for _ in run_model(name, mode, folder, args, report):
                    args.json.write_text(json.dumps(report, indent=1))
            gc.collect()  # the next engine needs this one's memory


if __name__ == "__main__":
    try:
        main()
    except EngineError as error:
        sys.exit(f"Error: {error}")
