"""Seeded, ragged cases for each kernel. A case can run whole or in pieces, on any back end."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.kernels.interface import ACTIVATIONS, NO_WINDOW, Batch, Heads, Kernels, Layout, Norm
from engine.kernels.reference import ReferenceKernels
from engine.models.experts import by_expert, stack

Case = Callable[[Kernels, int], Tensor]  # takes the most rows that may go in one call

WHOLE = 1 << 20
TOLERANCE = {torch.float32: 3e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}


@dataclass(frozen=True)
class Scale:
    rows: int
    matrices: tuple[tuple[int, int], ...]
    widths: tuple[int, ...]
    vocabulary: int
    heads: tuple[Heads, ...]
    prefixes: tuple[int, ...]  # for each sequence, how much of one common prefix it has
    longest_suffix: int
    pieces: tuple[int, ...]
    experts: tuple[tuple[int, int, int, int], ...] = ((5, 2, 50, 33),)  # of, chosen, and a shape


FULL = Scale(
    rows=1100,
    matrices=((50, 33), (217, 1616), (4096, 512)),
    widths=(38, 576, 4096),
    vocabulary=20_011,
    heads=(Heads(9, 3, 64), Heads(7, 1, 80), Heads(8, 2, 128), Heads(2, 2, 256)),
    prefixes=(0, 208, 208, 208, 144, 144, 16, 0),
    longest_suffix=70,
    pieces=(1, 37, 200),
    experts=((5, 2, 50, 33), (40, 7, 160, 128)),
)
# For Triton's interpreter, where one turn of a loop takes 20 ms.
TINY = Scale(5, ((50, 33), (40, 128)), (38,), 2100, (Heads(6, 2, 24),), (64, 64, 0), 4, (2,))


def against_reference(case: Case, kernels: Kernels) -> None:
    actual = case(kernels, WHOLE)
    expected = case(ReferenceKernels("float32", kernels.device.type), WHOLE)
    if actual.is_floating_point():
        # Attention's operands can be narrower than its result.
        narrowest = getattr(torch, kernels.numerics.dtype)
        tolerance = TOLERANCE[narrowest if isinstance(case, Attention) else actual.dtype]
        torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)
    else:  # a draw can fall within rounding of the edge between two tokens
        wrong = int((actual != expected).sum())
        assert wrong <= len(actual) // 100, f"{wrong} of {len(actual)} tokens differ"


def against_pieces(case: Case, kernels: Kernels, pieces: tuple[int, ...]) -> None:
    whole = case(kernels, WHOLE)
    for most in pieces:
        wrong = int((case(kernels, most) != whole).sum())
        assert not wrong, f"{wrong} of {whole.numel()} values differ in pieces of {most}"


def cases(scale: Scale) -> Iterator[tuple[str, Case]]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, spread: float = 1.0) -> Tensor:
        """Values that every dtype holds exactly, so that all back ends get the same."""
        return (torch.randn(shape, generator=generator) * spread).bfloat16().half().float()

    for (outputs, inputs), has_bias in zip(scale.matrices, itertools.cycle((True, False))):
        weight = normal(outputs, inputs, spread=inputs**-0.5)
        linear = _linear(normal(scale.rows, inputs), weight, normal(outputs) if has_bias else None)
        yield f"linear {outputs}x{inputs}", linear
    for width in scale.widths:
        x, update, weight = normal(scale.rows, width), normal(scale.rows, width), normal(width)
        yield f"norm {width}", _rowwise(_add_norm(weight, None), [x])
        yield f"add_norm {width}", _rowwise(_add_norm(weight, None), [x, update])
        yield f"layer norm {width}", _rowwise(_add_norm(weight, normal(width)), [x.abs(), update])
        gates = normal(scale.rows, 2 * width, spread=4)
        for kind, gated in zip(ACTIVATIONS, (True, True, False), strict=True):
            yield f"{kind} {width}", _rowwise(_activate(kind, gated), [gates])
    for count, chosen, outputs, inputs in scale.experts:
        weights = normal(count, outputs, inputs, spread=inputs**-0.5)
        rows = [normal(scale.rows, inputs), normal(scale.rows, count)]
        yield f"experts {chosen} of {count}", _experts(rows, weights, chosen)
    for heads, window in itertools.product(scale.heads, (NO_WINDOW, 41)):
        name = f"attention {heads.queries}/{heads.kv}x{heads.dim}"
        yield name + " windowed" * (window < NO_WINDOW), Attention(scale, heads, window, normal)

    filters = [[0, 0, 1, 0], [0.7, 0, 1, 0], [1.5, 40, 1, 0], [1, 0, 0.9, 0], [1, 50, 0.8, 0.02]]
    count = min(scale.rows, 200)
    uniforms = torch.rand(count, 1, generator=generator, dtype=torch.float64)
    settings = torch.cat((torch.tensor(filters).repeat(count, 1)[:count].double(), uniforms), 1)
    logits = normal(count, scale.vocabulary, spread=4)
    yield "logsumexp", _rowwise(lambda k, x: k.logsumexp(x), [logits], cast=False)
    yield "sample", _rowwise(lambda k, *xs: k.sample(*xs), [logits, settings], cast=False)


def _put(kernels: Kernels, tensor: Tensor, cast: bool = True) -> Tensor:
    return tensor.to(kernels.device, kernels.dtype if cast else tensor.dtype, copy=True)


def _rowwise(function: Callable[..., Tensor], rows: list[Tensor], cast: bool = True) -> Case:
    def case(kernels: Kernels, most: int) -> Tensor:
        pieces = zip(*(tensor.split(most) for tensor in rows), strict=True)
        calls = ([_put(kernels, tensor, cast) for tensor in piece] for piece in pieces)
        return torch.cat([function(kernels, *arguments) for arguments in calls])

    return case


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Case:
    def case(kernels: Kernels, most: int) -> Tensor:
        matrix = kernels.pack(weight.bfloat16(), bias)
        return _rowwise(lambda k, piece: k.linear(piece, matrix), [x])(kernels, most)

    return case


def _experts(rows: list[Tensor], weights: Tensor, chosen: int) -> Case:
    def case(kernels: Kernels, most: int) -> Tensor:
        matrices = stack(kernels, iter(weights.bfloat16()), len(weights))

        def through(k: Kernels, x: Tensor, logits: Tensor) -> Tensor:
            shares, experts = k.route(logits, chosen, renormalise=chosen % 2 == 0)
            sources, places, edges = by_expert(experts, len(weights))
            return k.mix(k.grouped_linear(x[sources], matrices, edges), places, shares)

        return _rowwise(through, rows)(kernels, most)

    return case


def _add_norm(weight: Tensor, bias: Tensor | None) -> Callable[..., Tensor]:
    def add_norm(k: Kernels, x: Tensor, update: Tensor | None = None) -> Tensor:
        norm = Norm(weight.to(k.device), None if bias is None else bias.to(k.device), 1e-5)
        return torch.cat((k.add_norm(x, update, norm), x), dim=1)

    return add_norm


def _activate(kind: str, gated: bool) -> Callable[..., Tensor]:
    return lambda kernels, x: kernels.activate(x, kind, gated)


class Attention:
    """RoPE, the cache write and attention, over a shuffled pool that is full of NaN.

    In pieces, the sequences advance together. Pieces of 1 are decodes behind a shared prefix.
    """

    def __init__(
        self, scale: Scale, heads: Heads, window: int, normal: Callable[..., Tensor]
    ) -> None:
        chance, width = random.Random(heads.dim), (heads.queries + 2 * heads.kv) * heads.dim
        common = normal(max(scale.prefixes), width)
        self.heads, self.window, self.prefixes = heads, window, scale.prefixes
        self.qkv = [
            torch.cat((common[:shared], normal(chance.randint(2, scale.longest_suffix), width)))
            for shared in scale.prefixes
        ]
        turns = normal(max(map(len, self.qkv)), heads.dim // 2, spread=3)
        self.angles = torch.cat((turns.cos(), turns.sin()), dim=1)
        # Half of the cases go each way.
        self.norms = [normal(heads.dim) for _ in range(2)] if window == NO_WINDOW else []

    def __call__(self, kernels: Kernels, most: int) -> Tensor:
        size, heads, lengths = kernels.block_size, self.heads, [len(rows) for rows in self.qkv]
        pool = sum(-(-length // size) for length in lengths) + max(self.prefixes) // size
        cache = kernels.new_cache(pool, heads)
        cache.view(torch.uint8).fill_(255)  # NaN at any width
        free = iter(random.Random(most).sample(range(pool), pool))
        common = list(itertools.islice(free, max(self.prefixes) // size))
        tables = [
            common[: shared // size] + list(itertools.islice(free, -(-(length - shared) // size)))
            for shared, length in zip(self.prefixes, lengths, strict=True)
        ]
        norms: Any = tuple(norm.to(kernels.device) for norm in self.norms) or None
        outputs: list[list[Tensor]] = [[] for _ in tables]
        for start, end in itertools.pairwise(self.edges(most)):
            live = [i for i, length in enumerate(lengths) if start < length]
            pieces = [self.qkv[i][start:end] for i in live]
            counts = [len(piece) for piece in pieces]
            where = cache, _batch(kernels, heads, start, counts, [tables[i] for i in live]), heads
            qkv, angles = _put(kernels, torch.cat(pieces)), _put(kernels, self.angles, cast=False)
            queries = kernels.rope_and_store(qkv, *where, angles, norms, 1e-6)
            results = kernels.attention(queries, *where, self.window, 0.9 * heads.dim**-0.5)
            for i, result in zip(live, results.split(counts), strict=True):
                outputs[i].append(result)
        return torch.cat([result for results in outputs for result in results])

    def edges(self, most: int) -> list[int]:
        """The smallest pieces are single tokens, but only beyond the prefix."""
        longest, shared = max(map(len, self.qkv)), max(self.prefixes)
        if most > 2:
            return [*range(0, longest, most), longest]
        return sorted({0, 1, shared - 3, *range(shared, longest + 1)})


def _batch(
    kernels: Kernels, heads: Heads, start: int, counts: list[int], tables: list[list[int]]
) -> Batch:
    def put(values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32).to(kernels.device)

    firsts = np.cumsum([0, *map(len, tables[:-1])])
    layout = Layout(np.full(len(counts), start), np.array(counts), firsts, np.concatenate(tables))
    positions = np.concatenate([np.arange(start, start + count) for count in counts])
    per_token = put([]), put(positions), put(np.repeat(firsts, counts))
    return Batch(*per_token, put(layout.blocks), put([]), [*map(put, kernels.plan(layout, heads))])
