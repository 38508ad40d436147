"""A matmul whose rows have the same bits in any batch: one pass over the inputs, never split."""

import triton
import triton.language as tl

BAND = tl.constexpr(8)  # tile rows that run together, to meet the same weights in L2


@triton.jit(do_not_specialize=["rows"])
def matmul(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: int,
    outputs: int,
    inputs: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    in_band = BAND * tl.cdiv(outputs, COLUMNS)
    top, place = tl.program_id(0) // in_band * BAND, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, BAND)
    m = ((top + place % height) * ROWS + tl.arange(0, ROWS))[:, None]
    n = (place // height * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    k = tl.arange(0, DEPTH)
    left = x + m.to(tl.int64) * inputs + k[None, :]
    right = weight + (n % outputs).to(tl.int64) * inputs + k[:, None]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, inputs, DEPTH):
        if RAGGED:
            a = tl.load(left + done, (m < rows) & (k[None, :] < inputs - done), 0.0)
            b = tl.load(right + done, k[:, None] < inputs - done, 0.0)
        else:
            a = tl.load(left + done, m < rows, 0.0)
            b = tl.load(right + done)
        total = tl.dot(a, b, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + n, n < outputs).to(tl.float32)
    tl.store(out + m.to(tl.int64) * outputs + n, total, (m < rows) & (n < outputs))
