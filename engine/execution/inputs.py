"""Turns a step into tensors, and moves data to and from the device without waiting for it."""

import itertools

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from engine.kernels.interface import Batch
from engine.step import Step


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    host = torch.from_numpy(np.asarray(values, dtype))
    # torch keeps a pinned buffer out of reuse until the copy that reads it has run.
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)


def build_batch(step: Step, last_tokens: Tensor) -> Batch:
    """`last_tokens[seat]` stands in for each token that has not reached the host yet."""
    counts = np.array(step.counts)
    ends = counts.cumsum()
    table_starts = [0, *itertools.accumulate(map(len, step.block_tables[:-1]))]
    columns = [
        np.frombuffer(step.tokens, np.int32),
        np.arange(ends[-1]) + np.repeat(step.starts - (ends - counts), counts),
        np.repeat(table_starts, counts),
        np.frombuffer(b"".join(step.block_tables), np.int32),
        ends,
        ends[[draw.chunk for draw in step.draws]] - 1,
    ]
    packed = upload(np.concatenate(columns, dtype=np.int32), np.int32, last_tokens.device)
    tokens, *rest = packed.split([len(column) for column in columns])
    return Batch(torch.where(tokens < 0, last_tokens[(~tokens).clamp(min=0)], tokens), *rest)
