"""Paged attention for any mix of prompt chunks and decodes.

It runs twice in a layer. First, groups of rows take the prefix that they share, reading it once,
and leave their running maximum, sum and accumulator behind. Then each sequence's rows carry on
from there. Both are one compiled kernel, and a row meets the same key tiles in the same order
either way, so sharing changes no bit.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["window", "final"])
def attend(
    out: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    carry: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    items: tl.tensor,
    query_stride: int,
    scale: float,
    window: int,
    final: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each item of `planning.py` and KV head."""
    item, head = items + tl.program_id(0) // KV_HEADS * 5, tl.program_id(0) % KV_HEADS
    count = tl.load(item + 1)
    if count == 0:
        return
    table, start, end = blocks + tl.load(item + 2), tl.load(item + 3), tl.load(item + 4)
    live = tl.arange(0, ROWS) < count
    row = tl.load(item) + tl.where(live, tl.arange(0, ROWS), 0)
    token, query_head = (row // GROUP).to(tl.int64), head * GROUP + row % GROUP
    position = tl.load(positions + token)
    d = tl.arange(0, PADDED)[None, :]
    q = tl.load(queries + (token * query_stride + query_head * DIM)[:, None] + d, d < DIM, 0.0)

    index = token * (KV_HEADS * GROUP) + query_head
    state, carried = carry + index * (PADDED + 16), live & (start > 0)
    sums = tl.load(state[:, None] + d, carried[:, None], 0.0)
    total = tl.load(state + PADDED, carried, 0.0)
    top = tl.load(state + PADDED + 1, carried, -1e30)  # finite, for rows that see nothing yet

    oldest = tl.maximum(tl.min(position) + 1 - window, 0) // KEYS * KEYS
    for first in range(tl.maximum(start, oldest), end, KEYS):
        key = first + tl.arange(0, KEYS)
        block = tl.load(table + key // BLOCK, key < end, 0).to(tl.int64)
        entry = cache + (((block * 2 * KV_HEADS + head) * BLOCK + key % BLOCK) * DIM)[:, None] + d
        written = (key < end)[:, None] & (d < DIM)  # the rest may be NaN
        k = tl.load(entry, written, 0.0)
        v = tl.load(entry + KV_HEADS * BLOCK * DIM, written, 0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        behind = position[:, None] - key[None, :]
        scores = tl.where((behind >= 0) & (behind < window), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        # Exactly 1 for a tile that a row does not see, which must leave its bits alone.
        fade = tl.where(new_top == top, 1.0, tl.exp2(top - new_top))
        weights = tl.exp2(scores - new_top[:, None])
        total = total * fade + tl.sum(weights, 1)
        sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
        top = new_top

    if final:
        tl.store(out + index[:, None] * DIM + d, sums / total[:, None], live[:, None] & (d < DIM))
    else:
        tl.store(state[:, None] + d, sums, live[:, None])
        tl.store(state + PADDED, total, live)
        tl.store(state + PADDED + 1, top, live)
