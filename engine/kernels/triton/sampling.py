"""From a row of logits to its normaliser and its token. One program a row, and nothing sorts."""

import triton
import triton.language as tl

WAYS = tl.constexpr(16)  # cuts tried in one pass over the row


@triton.jit
def _load(row: tl.tensor, i: tl.tensor, size: int) -> tl.tensor:
    return tl.load(row + i, i < size, float("-inf"))


@triton.jit
def _best(row: tl.tensor, size: int, STRETCH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The largest logit, and the first token that has it. NaN is passed over."""
    tops, tokens = tl.full((STRETCH,), float("-inf"), tl.float32), tl.zeros((STRETCH,), tl.int32)
    for first in range(0, size, STRETCH):
        i = first + tl.arange(0, STRETCH)
        x = _load(row, i, size)
        tokens, tops = tl.where(x > tops, i, tokens), tl.where(x > tops, x, tops)
    top = tl.max(tops)
    return top, tl.min(tl.where(tops == top, tokens, size - 1))


@triton.jit
def logsumexp(out: tl.tensor, logits: tl.tensor, size: int, STRETCH: tl.constexpr) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * size
    top, _ = _best(row, size, STRETCH)
    sums = tl.zeros((STRETCH,), tl.float32)
    for first in range(0, size, STRETCH):
        sums += tl.exp(_load(row, first + tl.arange(0, STRETCH), size) - top)
    tl.store(out + tl.program_id(0), top + tl.log(tl.sum(sums)))


@triton.jit
def _weigh(
    x: tl.tensor, top: float, temperature: float, cut: int, least: float
) -> tuple[tl.tensor, tl.tensor]:
    """Unnormalised probabilities, 0 where filtered out, and the bits of the gaps below the best."""
    gap = tl.abs(top - x)
    bits = gap.to(tl.uint32, bitcast=True)
    weight = tl.where(gap == 0, 1.0, tl.exp(-gap / temperature))
    return tl.where((bits <= cut) & (weight >= least), weight, 0.0), bits


@triton.jit
def _mass(
    row: tl.tensor,
    size: int,
    top: float,
    temperature: float,
    cut: int,
    least: float,
    STRETCH: tl.constexpr,
) -> tl.tensor:
    mass = tl.zeros((), tl.float64)
    for first in range(0, size, STRETCH):
        x = _load(row, first + tl.arange(0, STRETCH), size)
        weight, _ = _weigh(x, top, temperature, cut, least)
        mass += tl.sum(weight).to(tl.float64)
    return mass


@triton.jit
def _narrow(
    row: tl.tensor,
    size: int,
    top: float,
    temperature: float,
    cut: int,
    target: float,
    BY_COUNT: tl.constexpr,
    STRETCH: tl.constexpr,
) -> tl.tensor:
    """The smallest cut that keeps `target` tokens, or that much weight.

    Non-negative floats order like their bits, so it is found one hexadecimal digit at a time.
    """
    found = tl.zeros((), tl.uint32)
    digits = tl.arange(0, WAYS).to(tl.uint32)
    for place in range(8):
        trials = found + (digits << tl.cast(28 - 4 * place, tl.uint32))
        kept = tl.zeros((WAYS, STRETCH), tl.float32)
        for first in range(0, size, STRETCH):
            x = _load(row, first + tl.arange(0, STRETCH), size)
            worth, bits = _weigh(x, top, temperature, cut, 0.0)
            if BY_COUNT:
                worth = tl.full((STRETCH,), 1.0, tl.float32)
            kept += tl.where(bits[None, :] < trials[:, None], worth[None, :], 0.0)
        found = tl.max(tl.where(tl.sum(kept, 1).to(tl.float64) < target, trials, found))
    return tl.minimum(found, cut)


@triton.jit
def sample(
    tokens: tl.tensor, logits: tl.tensor, settings: tl.tensor, size: int, STRETCH: tl.constexpr
) -> None:
    row, own = logits + tl.program_id(0).to(tl.int64) * size, settings + tl.program_id(0) * 5
    temperature, top_k, top_p = tl.load(own).to(tl.float32), tl.load(own + 1), tl.load(own + 2)
    least, uniform = tl.load(own + 3).to(tl.float32), tl.load(own + 4)
    top, token = _best(row, size, STRETCH)
    if temperature > 0:
        cut = tl.full((), 0x7F800000, tl.uint32)  # an infinite gap
        if (top_k > 0) & (top_k < size):
            cut = _narrow(row, size, top, temperature, cut, top_k, True, STRETCH // 4)
        if top_p < 1:
            share = top_p * _mass(row, size, top, temperature, cut, 0.0, STRETCH)
            cut = _narrow(row, size, top, temperature, cut, share, False, STRETCH // 4)
        target = uniform * _mass(row, size, top, temperature, cut, least, STRETCH)

        # The last stretch, and then the last token in it, whose weight starts at or below target.
        passed, before = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
        chosen = tl.zeros((), tl.int32)
        for first in range(0, size, STRETCH):
            x = _load(row, first + tl.arange(0, STRETCH), size)
            weight, _ = _weigh(x, top, temperature, cut, least)
            mass = tl.sum(weight).to(tl.float64)
            here = (mass > 0) & (passed <= target)
            chosen, before = tl.where(here, first, chosen), tl.where(here, passed, before)
            passed += mass
        i = chosen + tl.arange(0, STRETCH)
        weights, _ = _weigh(_load(row, i, size), top, temperature, cut, least)
        starts = before + (tl.cumsum(weights.to(tl.float64)) - weights.to(tl.float64))
        token = tl.max(tl.where((weights > 0) & (starts <= target) & (i < size), i, 0))
    tl.store(tokens + tl.program_id(0), token)
