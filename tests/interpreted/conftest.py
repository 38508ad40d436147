"""Triton's interpreter, mended where it differs from a GPU, and checking every address."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from engine.kernels import triton as kernels

REAL = {
    n: getattr(InterpreterBuilder, n)
    for n in ("cast_impl", "create_masked_load", "create_masked_store")
}


def widened(handle):
    if handle.dtype.scalar == tl.bfloat16:  # held as raw bits
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def dot(_, a, b, total, *__):
    """In K order: numpy's matmul rounds by the row's place."""
    products = widened(a).T[:, :, None] * widened(b)[:, None, :]
    return TensorHandle(np.add.reduce([total.data, *products]), total.dtype.scalar)


def cast(self, source, target):
    """To nearest: the interpreter truncates."""
    if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
        return TensorHandle(widened(source), tl.float32)
    if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return TensorHandle(rounded, tl.bfloat16)
    return REAL["cast_impl"](self, source, target)


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    spans, launch = [], kernels.launch

    def note_spans(kernel, grid, *arguments, **constants):
        storages = [a.untyped_storage() for a in arguments if isinstance(a, torch.Tensor)]
        spans[:] = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        with np.errstate(all="ignore"):
            launch(kernel, grid, *arguments, **constants)

    def checked(name, mask_at):
        def access(self, pointers, *rest, **named):
            used = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape)]
            if used.size:
                assert any(a <= used.min() and used.max() < b for a, b in spans), "a stray address"
            return REAL[name](self, pointers, *rest, **named)

        monkeypatch.setattr(InterpreterBuilder, name, access)

    monkeypatch.setattr(kernels, "launch", note_spans)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    checked("create_masked_load", 0)
    checked("create_masked_store", 1)
