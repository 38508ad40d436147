"""Where the CPU kernels spend each workload's time: `python -m benchmarks.kernels`.

A call cannot be faster than its arithmetic at the processor's peak, nor than its bytes at the
memory's. The longer of those two times, over the time that it took, is its share of the peak.
"""

import argparse
import functools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from benchmarks import workloads
from engine import Engine, EngineConfig, Request, SamplingParams, Tuning
from engine.execution.runner import Runner
from engine.kernels.cpu import CpuKernels, library
from engine.kernels.interface import Batch, Heads, Matrix

ROWWISE = ("add_norm", "rope_and_store", "sample")


class Peak(NamedTuple):
    """For each second, on all threads."""

    operations: float
    bytes: float

    @classmethod
    def measure(cls, kernels: CpuKernels) -> "Peak":
        burn = library.load(kernels.build).burn
        # One row through a matrix that no cache holds. It reads faster than torch's sum.
        matrix = kernels.pack(torch.ones(1, 512, dtype=torch.bfloat16).expand(1 << 18, -1), None)

        def read() -> int:
            kernels.linear(torch.ones(1, 512), matrix)
            return matrix.nbytes

        return cls(_best_rate(lambda: burn(2_000_000, kernels.threads)), _best_rate(read))


def _best_rate(work: Callable[[], int]) -> float:
    rates = []
    for _ in range(10):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)


class Work(NamedTuple):
    """One call's least operations, and the bytes that it must fetch from memory."""

    kernel: str
    operations: float = 0
    bytes: float = 0


def _rowwise(kernel: str, x: Tensor, *_: Any) -> Work:
    return Work(kernel, bytes=x.nbytes)


class Profile:
    """Puts a timer around each of a back end's kernels."""

    def __init__(self, kernels: CpuKernels, vocab_size: int, peak: Peak) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.least_seconds: dict[str, float] = defaultdict(float)
        self.own_seconds = 0.0  # spent on counting
        self._kernels = kernels
        self._vocab_size = vocab_size
        self._peak = peak
        self._batch: Batch | None = None
        self._attention_work: dict[tuple[Heads, int], Work] = {}  # of that batch
        self._wrap("linear", self._linear)
        self._wrap("attention", self._attention)
        for name in ROWWISE:
            self._wrap(name, functools.partial(_rowwise, name))

    def _wrap(self, name: str, count: Callable[..., Work]) -> None:
        kernel = getattr(self._kernels, name)

        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = kernel(*arguments)
            end = time.perf_counter()
            work = count(*arguments)
            least = max(work.operations / self._peak.operations, work.bytes / self._peak.bytes)
            self.seconds[work.kernel] += end - start
            self.least_seconds[work.kernel] += least
            self.own_seconds += time.perf_counter() - end
            return result

        setattr(self._kernels, name, timed)

    def _linear(self, x: Tensor, matrix: Matrix, activation: object = None) -> Work:
        name = "head" if matrix.outputs == self._vocab_size else "matmul"
        if activation:
            name += " with activation"
        return Work(name, 2 * x.numel() * matrix.outputs, matrix.nbytes)

    def _attention(
        self, queries: Tensor, cache: Tensor, batch: Batch, heads: Heads, window: int, *_: Any
    ) -> Work:
        if batch is not self._batch:
            self._batch = batch
            self._attention_work.clear()
        if (heads, window) not in self._attention_work:
            self._attention_work[heads, window] = self._count_attention(batch, heads, window)
        return self._attention_work[heads, window]

    def _count_attention(self, batch: Batch, heads: Heads, window: int) -> Work:
        size = self._kernels.block_size
        positions = batch.positions.numpy()
        tables = batch.tables.numpy()
        blocks = batch.blocks.numpy()
        firsts = np.maximum(positions.astype(np.int64) + 1 - window, 0)
        seen = [
            blocks[table + first // size : table + position // size + 1]
            for table, first, position in zip(tables, firsts, positions, strict=True)
        ]
        pairs = int((positions + 1 - firsts).sum())
        only_decodes = len(np.unique(tables)) == len(tables)
        return Work(
            "attention, decodes alone" if only_decodes else "attention, with prompts",
            2 * pairs * heads.queries * (heads.dim + heads.value_dim),
            len(np.unique(np.concatenate(seen))) * self._kernels.block_bytes(heads),
        )


def requests_of(model: str, rows: list[workloads.Row]) -> list[Request]:
    """In the order of their prompts, as a worker sends them."""
    prompts = AutoTokenizer.from_pretrained(model)([row["prompt"] for row in rows]).input_ids
    requests = []
    for index, (row, prompt) in enumerate(zip(rows, prompts, strict=True)):
        params = SamplingParams(row["max_tokens"], row["temperature"], row["n"])
        requests.append(Request(index, prompt, params, seed=(index,)))
    return sorted(requests, key=lambda request: list(request.prompt))


def profile(config: EngineConfig, rows: list[workloads.Row]) -> dict[str, str]:
    """One column of the table."""
    requests = requests_of(config.model, rows)
    runner = Runner(config)
    assert isinstance(runner.kernels, CpuKernels), "the CPU kernels are not built"
    engine = Engine(runner)
    peak = Peak.measure(runner.kernels)
    timers = Profile(runner.kernels, engine.limits.vocab_size, peak)
    tokens = 0
    start = time.perf_counter()
    for request in requests:
        engine.add(request)
    while engine.unfinished:
        tokens += len(engine.step_tokens().request_ids)
    total = time.perf_counter() - start - timers.own_seconds

    column = {
        kernel: f"{seconds / total:.1%} at {timers.least_seconds[kernel] / seconds:.0%}"
        for kernel, seconds in sorted(timers.seconds.items(), key=lambda item: -item[1])
    }
    return column | {
        "Python and the rest": f"{1 - sum(timers.seconds.values()) / total:.1%}",
        "Tokens a second": f"{tokens / total:.1f}",
        "Peak, GFLOP/s": f"{peak.operations / 1e9:.0f}",
        "Peak, GB/s": f"{peak.bytes / 1e9:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--kernels", choices=["cpu", "amx"], default="cpu")
    args = parser.parse_args()

    jobs = workloads.from_arguments(args)
    for dtype in args.dtypes:
        print(f"\nIn {dtype}, each kernel's share of the time, at its share of the peak:\n")
        config = EngineConfig(args.model, dtype=dtype, tuning=Tuning(kernels=args.kernels))
        workloads.print_table({name: profile(config, jobs[name]) for name in jobs})


if __name__ == "__main__":
    main()
