"""What a mixture of experts needs around its matmuls. One program a token."""

import triton
import triton.language as tl


@triton.jit
def route(
    experts: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    PADDED_CHOSEN: tl.constexpr,
    RENORMALISE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    e, k = tl.arange(0, PADDED_COUNT), tl.arange(0, PADDED_CHOSEN)
    free = e < COUNT
    x = tl.load(logits + token * COUNT + e, free, float("-inf")).to(tl.float32)
    x = tl.where(x > float("-inf"), x, float("-inf"))  # so that NaN picks valid experts too
    weights = tl.exp(x - tl.max(x))
    ids, kept = tl.zeros((PADDED_CHOSEN,), tl.int32), tl.zeros((PADDED_CHOSEN,), tl.float32)
    for turn in range(CHOSEN):
        top = tl.max(tl.where(free, x, float("-inf")))
        best = tl.min(tl.where(free & (x == top), e, COUNT - 1))
        ids = tl.where(k == turn, best, ids)
        kept = tl.where(k == turn, tl.sum(tl.where(e == best, weights, 0.0)), kept)
        free = free & (e != best)
    total = tl.sum(kept) if RENORMALISE else tl.sum(weights)
    tl.store(experts + token * CHOSEN + k, ids, k < CHOSEN)
    tl.store(shares + token * CHOSEN + k, kept / total, k < CHOSEN)


@triton.jit
def mix(
    out: tl.tensor,
    x: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    width: int,
    CHOSEN: tl.constexpr,
    STRETCH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    total = tl.zeros((STRETCH,), tl.float32)
    for k in range(CHOSEN):
        place, share = tl.load(places + token * CHOSEN + k), tl.load(shares + token * CHOSEN + k)
        total += tl.load(x + place * width + i, i < width, 0.0).to(tl.float32) * share
    tl.store(out + token * width + i, total, i < width)
