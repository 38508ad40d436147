"""Hands tensors to one build of the compiled kernels."""

import contextlib
import math
import mmap
import sys

import torch
from torch import Tensor

from engine.kernels.cpu import library

# Lets one mapping exceed the machine's memory, as a cache may. Python names it only from 3.13.
MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


class Calls:
    def __init__(self, build: str) -> None:
        self.build = build
        self.threads = torch.get_num_threads()
        self._c = library.load(build)

    def _call(self, name: str, tensors: tuple[Tensor | None, ...], *numbers: float) -> None:
        """Every kernel takes its pointers, then its numbers, and last the number of threads."""
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        getattr(self._c, name)(*pointers, *numbers, self.threads)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def huge_pages(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that cost nothing until they are written, and spare the TLB where Linux allows."""
    size = math.prod(shape) * dtype.itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
