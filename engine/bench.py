"""Tokens a second at fixed lengths, with all requests queued at once, beside what the device can
do at best in matmul and in memory."""

import argparse
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from engine import Checkpoint, Engine, EngineConfig, EngineError, Request, SamplingParams, Tuning
from engine.models.sharding import Shard
from engine.models.spec import Spec


def _shape(kind: str, vocabulary: int, width: int, inner: int, layers: int, heads: int) -> dict:
    return {
        "model_type": kind,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": kind == "qwen3",
    }


SHAPES = {
    "llama-3.1-8b": _shape("llama", 128_256, 4096, 14_336, 32, 32),
    "qwen3-0.6b": _shape("qwen3", 151_936, 1024, 3072, 28, 16),
}


class Case(NamedTuple):
    shared: int  # tokens that every prompt starts with
    input: int  # and those that follow
    output: int
    requests: int


CASES = [Case(0, 128, 128, 2048), Case(0, 1000, 1000, 180), Case(0, 2048, 128, 200)]
CASES += [Case(2048, 64, 128, 1024)]


def measure_ceilings(device: str) -> dict[str, float]:
    """What torch reaches with one large matmul, and with one large copy."""

    def rate(work: Callable[[], torch.Tensor], amount: int) -> float:
        times = []
        for _ in range(6):
            start = time.perf_counter()
            [work() for _ in range(4)][-1].flatten()[0].item()  # waits for the device
            times.append(time.perf_counter() - start)
        return 4 * amount / min(times)

    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (1024, torch.float32)
    square = torch.randn(size, size, device=device, dtype=dtype)
    source, target = torch.ones(2, size << 16, device=device, dtype=dtype)
    return {
        "operations_per_second": rate(lambda: square @ square, 2 * size**3),
        "bytes_per_second": rate(lambda: target.copy_(source), 2 * source.nbytes),
    }


def make_requests(case: Case, vocab_size: int, seed: int) -> list[Request]:
    chance, params = np.random.default_rng(seed), SamplingParams(max_tokens=case.output)
    shared = chance.integers(vocab_size, size=case.shared).tolist()
    prompts = chance.integers(vocab_size, size=(case.requests, case.input)).tolist()
    return [Request(index, shared + prompt, params) for index, prompt in enumerate(prompts)]


def run_case(engine: Engine, spec: Spec, case: Case, seed: int) -> dict[str, float]:
    requests, steps = make_requests(case, spec.vocab_size, seed), engine.stats.steps
    start = time.perf_counter()
    tokens = sum(output.finish != "error" for output in engine.generate(requests))
    seconds, steps = time.perf_counter() - start, engine.stats.steps - steps
    if tokens != case.requests * case.output:
        raise EngineError("Some logits were not finite, so the figures would mean nothing.")

    # The least work: a shared prefix is computed once, and read once in a step.
    own = case.input + case.output - 1
    seen = case.shared**2 / 2 + case.requests * own * (case.shared + own / 2)
    computed = case.shared + case.requests * own
    per_layer = computed * spec.layer_weights + seen * 2 * spec.heads * spec.head_dim
    head, limits = spec.vocab_size * spec.hidden_size, engine.limits
    entries = steps * case.shared + tokens * (case.input + case.output / 2)
    weights = (
        limits.weight_bytes * (spec.layers * spec.layer_weights + head) / Shard().weights(spec)
    )
    read = steps * weights + entries * limits.block_bytes / limits.block_size
    return {
        "seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "operations_per_second": 2 * (spec.layers * per_layer + tokens * head) / seconds,
        "bytes_per_second": read / seconds,
    }


def run_model(
    name: str, config: EngineConfig, cases: list[Case], ceilings: dict[str, float]
) -> list[dict[str, Any]]:
    engine, spec, results = Engine.load(config), Checkpoint(config.model).spec, []
    mode = "reproducible" if config.tuning.reproducible else "fast"
    for seed, case in enumerate(cases):
        result = run_case(engine, spec, case, seed)
        matmul, memory = (result[key] / ceiling for key, ceiling in ceilings.items())
        print(
            f"{name}, {engine.numerics.kernels}, {mode}, "
            f"{case.shared}+{case.input}/{case.output} x{case.requests}: "
            f"{result['tokens_per_second']:,.0f} tokens/s, {matmul:.0%} of the matmul ceiling, "
            f"{memory:.0%} of the memory ceiling",
            flush=True,
        )
        results.append({"model": name, **vars(engine.numerics), **case._asdict(), **result})
    return results


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m engine.bench", description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    models = f"a folder or Hub id, or random weights in a shape: {', '.join(SHAPES)}"
    parser.add_argument("--model", action="append", help=models)
    fields = tuple(map(str.upper, Case._fields))
    parser.add_argument("--case", action="append", nargs=4, type=int, metavar=fields)
    parser.add_argument("--json", type=Path, default=Path("outputs/bench.json"))
    args = parser.parse_args(argv)
    if args.device == "cpu" and not (args.model and args.case):
        parser.error("the defaults would take days on a CPU; give --model and --case")
    cases = [Case(*numbers) for numbers in args.case or CASES]
    if any(case.shared < 0 or min(case[1:]) < 1 for case in cases):
        parser.error("a case needs at least one input token, output token and request")

    ceilings, results = measure_ceilings(args.device), []
    print("Ceilings: {:,.2f} TFLOP/s, {:,.3f} TB/s".format(*(c / 1e12 for c in ceilings.values())))
    report = {"torch": torch.__version__, "ceilings": ceilings}
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for name in args.model or SHAPES:
        for reproducible in (True, False) if args.device == "cuda" else (True,):
            with tempfile.TemporaryDirectory() as folder:
                if name in SHAPES:
                    Path(folder, "config.json").write_text(json.dumps(SHAPES[name]))
                config = EngineConfig(
                    model=folder if name in SHAPES else name,
                    device=args.device,
                    max_model_len=max(sum(case[:3]) for case in cases),
                    tuning=Tuning(reproducible=reproducible),
                    random_weights=name in SHAPES,
                )
                results += run_model(name, config, cases, ceilings)
            gc.collect()  # the next engine needs this one's memory
            args.json.write_text(json.dumps(report | {"results": results}, indent=1))


if __name__ == "__main__":
    try:
        main()
    except EngineError as error:
        sys.exit(f"Error: {error}")
