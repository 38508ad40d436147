"""Turns a step into a batch, through one array and so one copy to the device."""

import itertools

import numpy as np
import torch
from torch import Tensor

from engine.execution.transfer import upload
from engine.kernels.interface import Batch, Heads, Kernels, Layout
from engine.step import Step

POSITIONS = 1  # the column whose padding is -1


def layout_of(step: Step) -> Layout:
    lengths = np.fromiter(map(len, step.block_tables), np.int64)
    blocks = np.frombuffer(b"".join(step.block_tables), np.int32)
    return Layout(np.array(step.starts), np.array(step.counts), lengths.cumsum() - lengths, blocks)


def columns_of(step: Step, layout: Layout, kernels: Kernels, heads: Heads) -> list[np.ndarray]:
    """Tokens, positions, tables, wanted, the plan, and last the blocks, whose size varies most."""
    starts, counts, tables, blocks = layout
    ends = counts.cumsum()
    positions = np.arange(ends[-1]) + np.repeat(starts - (ends - counts), counts)
    per_token = [np.array(step.tokens), positions, np.repeat(tables, counts)]
    return [*per_token, ends[step.draws] - 1, *kernels.plan(layout, heads), blocks]


def pack(columns: list[np.ndarray], sizes: list[int]) -> np.ndarray:
    """Each column padded to its size, except the last. All padding is written every time."""
    offsets = _offsets(sizes)
    packed = np.zeros(offsets[-2] + len(columns[-1]), np.int32)
    packed[offsets[POSITIONS] : offsets[POSITIONS + 1]] = -1
    for offset, size, column in zip(offsets, sizes, columns, strict=False):
        assert len(column) <= size
        packed[offset : offset + len(column)] = column
    return packed


def unpack(packed: Tensor, sizes: list[int], last_tokens: Tensor) -> Batch:
    """`last_tokens[seat]` stands in for each token that has not reached the host yet."""
    views = [packed[at : at + size] for at, size in zip(_offsets(sizes), sizes, strict=False)]
    tokens, positions, tables, wanted, *plan, blocks = views
    tokens = torch.where(tokens < 0, last_tokens[(~tokens).clamp(min=0)], tokens)
    return Batch(tokens, positions, tables, blocks, wanted, plan)


def exact_batch(columns: list[np.ndarray], last_tokens: Tensor) -> Batch:
    sizes = [len(column) for column in columns]
    return unpack(upload(pack(columns, sizes), np.int32, last_tokens.device), sizes, last_tokens)


def packed_size(sizes: list[int]) -> int:
    return _offsets(sizes)[-1]


def _offsets(sizes: list[int]) -> list[int]:
    # On 16-byte boundaries: Triton compiles a kernel anew for a pointer that is not.
    return [0, *itertools.accumulate(-(-size // 4) * 4 for size in sizes)]
