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
    first, column = (top + place % height) * ROWS, place // height * COLUMNS
    _tile(out, x, weight, bias, first, rows, column, outputs, inputs, ROWS, COLUMNS, DEPTH, RAGGED)


@triton.jit
def grouped_matmul(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    edges: tl.tensor,
    outputs: int,
    inputs: int,
    GROUPS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """Each program works out which group its tile lies in, so the host need not know."""
    e = tl.arange(0, PADDED)
    sizes = tl.load(edges + e + 1, e < GROUPS, 0) - tl.load(edges + e, e < GROUPS, 0)
    tiles = tl.cdiv(sizes, ROWS)
    earlier = tl.cumsum(tiles) <= tl.program_id(0)
    group = tl.sum(earlier.to(tl.int32))
    if group >= GROUPS:
        return
    first = tl.load(edges + group) + (tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0))) * ROWS
    end, column = tl.load(edges + group + 1), tl.program_id(1) * COLUMNS
    weight = weights + group.to(tl.int64) * outputs * inputs
    _tile(out, x, weight, None, first, end, column, outputs, inputs, ROWS, COLUMNS, DEPTH, RAGGED)


@triton.jit
def _tile(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    first: int,
    end: int,
    column: int,
    outputs: int,
    inputs: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    m, n = (first + tl.arange(0, ROWS))[:, None], (column + tl.arange(0, COLUMNS))[None, :]
    k = tl.arange(0, DEPTH)
    left = x + m.to(tl.int64) * inputs + k[None, :]
    right = weight + (n % outputs).to(tl.int64) * inputs + k[:, None]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, inputs, DEPTH):
        if RAGGED:
            a = tl.load(left + done, (m < end) & (k[None, :] < inputs - done), 0.0)
            b = tl.load(right + done, k[:, None] < inputs - done, 0.0)
        else:
            a = tl.load(left + done, m < end, 0.0)
            b = tl.load(right + done)
        total = tl.dot(a, b, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + n, n < outputs).to(tl.float32)
    tl.store(out + m.to(tl.int64) * outputs + n, total, (m < end) & (n < outputs))
