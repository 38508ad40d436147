"""The host's time for a decode step, with a device that does nothing: `python -m benchmarks.host`.

Scheduling, building and packing the inputs, planning attention, the sampler's settings and
collecting are timed. The graph's replay and the launches that choose a token are not.
"""

import dataclasses
import gc
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from engine import Engine, EngineConfig, Tuning
from engine.bench.workloads import SHAPES, Case, make_requests
from engine.execution.cuda import Cuda
from engine.execution.runner import Runner
from engine.speculation.choice import choose_speculation

SEQUENCES, STEPS = 512, 300
# Llama-3.1-8B's heads, which decide the attention plan, on as small a model as will do.
MODEL = SHAPES["llama-3.1-8b"] | {"head_dim": 16, "num_hidden_layers": 1}
MODEL |= {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32}


class NullCuda(Cuda):
    def __init__(self) -> None:
        pass

    def memory(self) -> tuple[int, int]:
        return 1 << 33, 1 << 33

    def peak_of(self, work: Callable[[], object]) -> int:
        return 0

    def capture(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        return lambda: None, work()


def null_choice(_: Any, hidden: Tensor, __: Any, part: slice, *___: Any) -> tuple[Tensor, Tensor]:
    rows = len(hidden[part])
    # Random, or every draft would be right, and no step would be a plain one.
    return torch.randint(MODEL["vocab_size"], (rows, 1)), torch.zeros(rows, 1)


def milliseconds(folder: str, case: Case, speculation: str) -> list[float]:
    tuning = Tuning(kernels="triton", max_num_seqs=SEQUENCES, max_num_batched_tokens=8192)
    config = EngineConfig(
        folder, None, "cpu", "float16", None, tuning, steps_in_flight=2, random_weights=True
    )
    runner = Runner(config, NullCuda())
    # As on a GPU. Here the kernels are not reproducible, so `auto` would not even look for drafts.
    runner.numerics = dataclasses.replace(runner.numerics, reproducible=True)
    engine = Engine(runner, choose_speculation(speculation, runner))
    times: list[float] = []
    for request in make_requests(case, MODEL["vocab_size"], seed=0):
        engine.add(request)
    while len(times) < STEPS:
        start = time.perf_counter()
        if len(engine.step_tokens().tokens) >= SEQUENCES:
            times.append(1000 * (time.perf_counter() - start))
    return times


def main() -> None:
    torch.set_num_threads(1)
    gc.set_threshold(100_000)  # as in a worker
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict("os.environ", TRITON_INTERPRET="1"),
        mock.patch("engine.proof.first_use.FirstUse.prepare"),
        mock.patch("engine.kernels.triton.launcher.launch", lambda *_, **__: None),
        mock.patch("engine.execution.sampler.Sampler._choose", null_choice),
    ):
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        cases = (Case(0, 1000, 1000, SEQUENCES), Case(2048, 64, 1000, SEQUENCES))
        for case, speculation in itertools.product(cases, ("off", "auto")):
            times = milliseconds(folder, case, speculation)
            print(
                f"{SEQUENCES} sequences of {case.shared} shared and {case.input} own tokens, "
                f"speculation={speculation}: "
                f"median {statistics.median(times):.2f} ms, mean {statistics.mean(times):.2f} ms"
            )


if __name__ == "__main__":
    main()
