"""Each build that this machine can run, against the reference; and the same bits in any batch."""

import itertools
import math
import random

import pytest
import torch

from engine.kernels.cpu import CpuKernels, library
from engine.kernels.interface import Batch, Heads
from engine.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels("float32", "cpu")
BUILDS = library.usable_builds()


@pytest.fixture(params=BUILDS)
def kernels(request):
    torch.manual_seed(0)
    return CpuKernels("float32", request.param)


@pytest.fixture(params=[*BUILDS, "reference"])
def any_kernels(request):
    return REFERENCE if request.param == "reference" else CpuKernels("float32", request.param)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-5)


def assert_rows_stand_alone(kernels, function, *tensors):
    whole = function(*(tensor.clone() for tensor in tensors))
    for kernels.threads, size in [(1, 1), (3, 7)]:
        parts = zip(*(tensor.clone().split(size) for tensor in tensors), strict=True)
        assert torch.equal(torch.cat([function(*part) for part in parts]), whole)


def test_the_kernels_are_built():
    assert "baseline" in BUILDS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (13, 50, 33), (200, 224, 1601)])
def test_linear_and_embed(kernels, dtype, rows, outputs, inputs):
    x, weight = torch.randn(rows, inputs), (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    for bias in (None, torch.randn(outputs)):
        matrix = kernels.pack(weight, bias)
        assert matrix.data.dtype == dtype
        close(kernels.linear(x, matrix), REFERENCE.linear(x, REFERENCE.pack(weight, bias)))
    assert_rows_stand_alone(kernels, lambda x: kernels.linear(x, matrix), x)
    tokens = torch.arange(outputs, dtype=torch.int32)
    assert torch.equal(kernels.embed(tokens, matrix), weight.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_widens_exactly(kernels, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).reshape(256, 256)
    widened = kernels.embed(torch.arange(256, dtype=torch.int32), kernels.pack(values, None))
    torch.testing.assert_close(widened, values.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("width", [2, 38, 576])
def test_row_kernels(kernels, width):
    x, update, weight = torch.randn(20, width) * 30, torch.randn(20, width), torch.randn(width)
    ours, theirs = x.clone(), x.clone()
    for added in (None, update):
        normed = kernels.add_norm(ours, added, weight, 1e-5)
        close(normed, REFERENCE.add_norm(theirs, added, weight, 1e-5))
        assert torch.equal(ours, theirs)
    close(kernels.gated_silu(x), REFERENCE.gated_silu(x))
    close(kernels.logsumexp(x), REFERENCE.logsumexp(x))
    assert_rows_stand_alone(kernels, lambda *xs: kernels.add_norm(*xs, weight, 1e-5), x, update)
    assert_rows_stand_alone(kernels, kernels.gated_silu, x)
    assert_rows_stand_alone(kernels, kernels.logsumexp, x)


class Attention:
    """Sequences that share prefixes of random lengths, in a shuffled pool full of NaN."""

    def __init__(self, seed):
        chance = random.Random(seed)
        torch.manual_seed(seed)
        self.heads = heads = chance.choice([Heads(4, 2, 16), Heads(9, 3, 64), Heads(7, 1, 10)])
        width = (heads.queries + 2 * heads.kv) * heads.dim
        common = torch.randn(208, width)
        self.shared = [chance.choice([0, 16, 64, 144, 208]) for _ in range(7)]
        own = [torch.randn(chance.randint(1, 70), width) for _ in self.shared]
        self.qkv = [torch.cat((common[:n], rows)) for n, rows in zip(self.shared, own, strict=True)]
        self.angles = torch.randn(300, heads.dim) * 0.7
        self.norms = chance.choice([None, (torch.randn(heads.dim), torch.randn(heads.dim))])

    def run(self, kernels, chunk, together):
        """Each sequence's outputs, in steps of at most `chunk` tokens of `together` sequences."""
        size, cache = kernels.block_size, kernels.new_cache(400, self.heads).fill_(math.nan)
        free = iter(random.Random(chunk).sample(range(400), 400))
        common = list(itertools.islice(free, 208 // size))
        tables = [
            common[: n // size] + list(itertools.islice(free, -(-(len(qkv) - n) // size)))
            for n, qkv in zip(self.shared, self.qkv, strict=True)
        ]
        outputs = [[] for _ in tables]
        for first, start in itertools.product(range(0, 7, together), range(0, 300, chunk)):
            live = [i for i in range(first, min(7, first + together)) if start < len(self.qkv[i])]
            if not live:
                continue
            pieces = [self.qkv[i][start : start + chunk] for i in live]
            counts = torch.tensor([len(piece) for piece in pieces])
            starts = torch.tensor([0, *itertools.accumulate(len(tables[i]) for i in live[:-1])])
            batch = Batch(
                tokens=None,
                positions=torch.cat([torch.arange(start, start + n) for n in counts]).int(),
                tables=starts.repeat_interleave(counts).int(),
                blocks=torch.tensor([block for i in live for block in tables[i]]).int(),
                chunk_ends=counts.cumsum(0).int(),
                wanted=None,
            )
            where = (cache, batch, self.heads)
            queries = kernels.rope_and_store(
                torch.cat(pieces), *where, self.angles, self.norms, 1e-6
            )
            results = kernels.attention(queries, *where).split(counts.tolist())
            for i, result in zip(live, results, strict=True):
                outputs[i].append(result)
        return torch.cat([result for results in outputs for result in results])


@pytest.mark.parametrize("seed", range(6))
def test_attention(kernels, seed):
    case = Attention(seed)
    whole = case.run(kernels, chunk=300, together=7)
    close(whole, case.run(REFERENCE, chunk=37, together=7))
    for kernels.threads, chunk, together in [(1, 1, 7), (3, 5, 3), (2, 100, 1)]:
        assert torch.equal(case.run(kernels, chunk, together), whole)


def draw(kernels, logits, uniforms, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    settings = [[temperature, top_k, top_p, min_p, uniform] for uniform in uniforms]
    rows = logits.float().repeat(len(settings), 1)
    return kernels.sample(rows, torch.tensor(settings, dtype=torch.float64))


CHANCES = torch.tensor([0.02, 0.3, 0.05, 0.25, 0.01, 0.2, 0.1, 0.07])


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, range(8)),
        ({"temperature": 0.5}, range(8)),
        ({"top_k": 1}, [1]),
        ({"top_k": 3}, [1, 3, 5]),
        ({"top_k": 99}, range(8)),
        ({"top_p": 1e-8}, [1]),
        ({"top_p": 0.8}, [1, 3, 5, 6]),
        ({"top_k": 3, "top_p": 0.7}, [1, 3]),
        ({"min_p": 0.3}, [1, 3, 5, 6]),
        ({"min_p": 1}, [1]),
    ],
)
def test_frequencies_match_the_filtered_distribution(any_kernels, settings, kept):
    tokens = draw(any_kernels, CHANCES.log(), [i / 20_000 for i in range(20_000)], **settings)
    expected = torch.zeros(8)
    expected[list(kept)] = CHANCES[list(kept)] ** (1 / settings.get("temperature", 1))
    assert set(tokens.tolist()) == set(kept)
    assert (tokens.bincount(minlength=8) / 20_000 - expected / expected.sum()).abs().max() < 2e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-40, 1e-6, 1e-5, 1e-4])
@pytest.mark.parametrize("top_p", [1e-8, 1e-3, 1])
def test_extreme_settings_keep_the_best_token(any_kernels, dtype, temperature, top_p):
    logits = (CHANCES.log() * 100).to(dtype)
    assert (
        draw(any_kernels, logits, [0, 0.5, 1 - 2**-53], temperature, 0, top_p).tolist() == [1] * 3
    )


def test_ties_are_kept_and_greedy_takes_the_first(any_kernels):
    logits = torch.tensor([-math.inf, 3, 0, 3, -math.inf])
    assert draw(any_kernels, logits, [0, 1 - 2**-53], top_k=1).tolist() == [1, 3]
    assert draw(any_kernels, logits, [0.9], temperature=0).tolist() == [1]


def test_mixed_rows_over_a_large_vocabulary(kernels):
    logits = torch.randn(96, 5003) * 3
    grid = itertools.product([0, 0.7, 1.5], [0, 40], [1, 0.9], [0, 0.02], torch.rand(4).tolist())
    settings = torch.tensor(list(grid), dtype=torch.float64)
    assert torch.equal(kernels.sample(logits, settings), REFERENCE.sample(logits, settings))
    assert_rows_stand_alone(kernels, kernels.sample, logits, settings)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("count", [1, 50])
def test_broken_logits_show_in_logsumexp_and_still_give_a_valid_token(any_kernels, poison, count):
    logits = torch.randn(50)
    logits[-count:] = poison
    assert not any_kernels.logsumexp(logits[None]).isfinite()
    for temperature in (0, 1):
        assert 0 <= draw(any_kernels, logits, [0.5], temperature, 5, 0.9) < 50
