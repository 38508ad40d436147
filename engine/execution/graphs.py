"""CUDA graphs of the forward pass, at a range of sizes. Any mix of chunks and decodes fits."""

import bisect
import functools
import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.config import Limits
from engine.execution import inputs
from engine.execution.cuda import Cuda
from engine.execution.transfer import staged
from engine.sizes import LARGEST_GRAPH, padded_sizes
from engine.step import NewBlocks, Step, integers


def capture_sizes(most: int) -> list[int]:
    return [*padded_sizes(most)[:-1], most]


def probe_steps(limits: Limits) -> list[Step]:
    """A few short prompts, then a decode for each, and then one decode alone."""
    most = min(LARGEST_GRAPH, limits.max_num_batched_tokens)
    length = min(limits.block_size - 2, limits.max_model_len - 2, most)
    if length < 1:
        return []
    slabs_each = max(1, len(limits.cache_groups))
    prompts = min(5, limits.max_num_seqs, limits.num_slabs // slabs_each, most // length)
    if prompts < 1:
        return []
    return [
        _probe_step(limits, prompts, start=0, count=length),
        _probe_step(limits, prompts, start=length, count=1),
        _probe_step(limits, 1, start=length + 1, count=1),
    ]


def _probe_step(limits: Limits, chunks: int, start: int, count: int) -> Step:
    step = Step()
    slabs = itertools.count()
    for slot in range(chunks):
        tokens = ((7 * (slot * count + i) + start) % limits.vocab_size for i in range(count))
        step.add_chunk(slot, start, integers(tokens), then_sample=True)
        for index, group in enumerate(limits.cache_groups):
            block = next(slabs) * group.blocks_per_slab
            step.new_blocks.append(NewBlocks(index, slot, 0, [block]))
    return step


class Graph(NamedTuple):
    sizes: inputs.Sizes
    replay: Callable[[], None]
    hidden: Tensor


class Graphs:
    """A capture freezes addresses and shapes, so all that varies is read from one fixed buffer."""

    def __init__(
        self,
        cuda: Cuda,
        limits: Limits,
        forward: Callable[[Tensor, inputs.Sizes], Tensor],
        input_sizes: Callable[[int], inputs.Sizes],
        device: torch.device,
    ) -> None:
        self._capture_sizes = capture_sizes(min(LARGEST_GRAPH, limits.max_num_batched_tokens))
        room = inputs.packed_size(input_sizes(self._capture_sizes[-1]))
        self._buffer = torch.zeros(room, dtype=torch.int32, device=device)
        self._graphs: dict[int, Graph] = {}
        # The largest goes first, so that the rest fit in its memory.
        for tokens in reversed(self._capture_sizes):
            sizes = input_sizes(tokens)
            empty = sizes.map(lambda _: np.empty(0, np.int32))
            self._fill(empty, sizes)  # all padding, so no cache entry is written
            replay, hidden = cuda.capture(functools.partial(forward, self._buffer, sizes))
            self._graphs[tokens] = Graph(sizes, replay, hidden)

    def fits(self, arrays: inputs.Arrays) -> bool:
        """Scores and drafts can make more logits, and drafts more chunks, than there are slots."""
        if len(arrays.input_ids) > self._capture_sizes[-1]:
            return False
        sizes = self._graph_for(arrays).sizes
        return all(map(operator.le, map(len, arrays.flat()), sizes.flat()))

    def run(self, arrays: inputs.Arrays) -> Tensor:
        """The hidden states, with padding after them. The next replay overwrites them."""
        graph = self._graph_for(arrays)
        self._fill(arrays, graph.sizes)
        graph.replay()
        return graph.hidden

    def _graph_for(self, arrays: inputs.Arrays) -> Graph:
        index = bisect.bisect_left(self._capture_sizes, len(arrays.input_ids))
        return self._graphs[self._capture_sizes[index]]

    def _fill(self, arrays: inputs.Arrays, sizes: inputs.Sizes) -> None:
        packed = staged(inputs.pack(arrays, sizes), np.int32, self._buffer.device)
        self._buffer[: len(packed)].copy_(packed, non_blocking=True)
