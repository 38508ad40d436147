"""Each build that this machine can run, against the reference; and the same bits in any batch."""

import dataclasses
import math
import re
from pathlib import Path

import psutil
import pytest
import torch

from engine.kernels.cpu import CpuKernels, library
from engine.kernels.cpu.calls import huge_pages
from engine.kernels.interface import Activation, Heads
from engine.kernels.reference import ReferenceKernels
from engine.proof.cases import WHOLE, Cases, against_pieces, against_reference
from engine.selfcheck.shapes import (
    FULL,
    FULL_SHAPES,
    GROUP_ROUTING_SHAPES,
    attention_features,
    attentions,
)
from tests.support import sampling
from tests.support.engines import SETUPS

REFERENCE = ReferenceKernels("float32", "cpu")
BUILDS = library.usable_builds()
SOURCES = Path(library.__file__).with_name("csrc")
SCALE = dataclasses.replace(FULL, rows=200)
HEADS = Heads(7, 1, 10), Heads(4, 2, 16), Heads(9, 3, 64), Heads(7, 1, 80)
ATTENTIONS = (
    *attentions(*HEADS),
    *attention_features(Heads(4, 2, 32), latent=Heads(5, 1, 96, latent=64)),
    *attention_features(Heads(4, 2, 24), latent=Heads(50, 1, 44, latent=38)),
)
CASES = dict(Cases(dataclasses.replace(FULL_SHAPES, attentions=ATTENTIONS), SCALE))
CASES |= dict(Cases(GROUP_ROUTING_SHAPES, SCALE))


@pytest.fixture(params=SETUPS, ids="-".join)
def kernels(request):
    torch.manual_seed(0)
    return CpuKernels(*request.param)


@pytest.fixture(params=[*BUILDS, "reference"])
def any_kernels(request):
    return REFERENCE if request.param == "reference" else CpuKernels("float32", request.param)


def test_the_kernels_are_built():
    assert "baseline" in BUILDS


def source_of(path):
    return re.sub(r"/\*.*?\*/|//.*", "", path.read_text())


def letter_of(declaration):
    return "p" if "*" in declaration else {"i64": "i", "double": "d"}[declaration.split()[0]]


def test_the_signatures_are_those_of_the_sources():
    exported = {"void": {}, "i64": {}}
    for path in SOURCES.glob("*.cpp"):
        for result, name, inside in re.findall(r"EXPORT (\w+) (\w+)\(([^)]*)\)", source_of(path)):
            exported[result][name] = "".join(map(letter_of, filter(None, inside.split(","))))
    assert exported == {"void": library.KERNELS, "i64": library.QUERIES}


def test_a_matrix_is_described_as_in_the_sources():
    inside = re.search(r"struct Matrix {([^}]*);", source_of(SOURCES / "matrix.h"))[1]
    fields = [(field.split()[-1], library.TYPES[letter_of(field)]) for field in inside.split(";")]
    assert fields == list(library.Description._fields_)


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_matches_the_reference_and_keeps_its_bits(kernels, name):
    case = CASES[name]
    against_reference(case, kernels, SCALE)
    against_pieces(case, kernels, SCALE)
    whole = case(kernels, WHOLE)
    for kernels.threads in (1, 3):
        assert torch.equal(case(kernels, WHOLE), whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("build", BUILDS)
def test_weights_keep_their_precision(build, dtype):
    torch.manual_seed(0)
    kernels = CpuKernels("float32", build)
    x, weight = torch.randn(13, 33), torch.randn(50, 33).to(dtype)
    matrix = kernels.pack(weight, None)
    assert matrix.data.dtype == dtype
    torch.testing.assert_close(kernels.linear(x, matrix), x @ weight.float().T)
    assert torch.equal(kernels.embed(torch.arange(50, dtype=torch.int32), matrix), weight.float())


@pytest.mark.parametrize("inputs", [2, 33, 34, 1600])
def test_only_bfloat16_instructions_round_a_matmuls_inputs(kernels, inputs):
    x, weight = torch.randn(13, inputs), torch.randn(50, inputs).bfloat16()
    rounds = kernels.build not in BUILDS and inputs % 2 == 0
    expected = (x.bfloat16() if rounds else x).double() @ weight.double().T
    actual = kernels.linear(x, kernels.pack(weight, None))
    torch.testing.assert_close(actual.double(), expected, atol=5e-4, rtol=0)
    assert library.BFLOAT16_BUILD not in BUILDS + library.usable_builds("float16")


@pytest.mark.parametrize("inputs", [40, 1024])  # tiles are lower where rows are 4 KiB apart
def test_every_way_of_cutting_rows_into_tiles_gives_the_same_bits(kernels, inputs):
    chance = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 110, inputs, generator=chance).bfloat16().float()
    matrix = kernels.pack(weight, None)
    alone = torch.cat([kernels.linear(row, matrix) for row in x.split(1)])
    torch.testing.assert_close(alone, x @ weight.T, atol=1e-3, rtol=0)
    for rows in range(2, len(x) + 1):
        assert torch.equal(kernels.linear(x[:rows], matrix), alone[:rows])


@pytest.mark.parametrize("activation", [Activation("silu", True), Activation("gelu", False)])
@pytest.mark.parametrize("rows", [1, 13, 200])
def test_an_activation_has_the_same_bits_inside_its_matmul(kernels, activation, rows):
    x, weight = torch.randn(rows, 800), torch.randn(448, 800).bfloat16() / 30
    matrix = kernels.pack(weight, torch.randn(448))
    expected = kernels.activate(kernels.linear(x, matrix), activation)
    for kernels.threads in (1, 3):
        assert torch.equal(kernels.linear(x, matrix, activation), expected)


def test_a_cache_may_be_larger_than_the_memory_behind_it():
    if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
        pytest.skip("this system refuses to overcommit")
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    assert huge_pages((size,), torch.uint8)[-1] == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_widens_exactly(kernels, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).reshape(256, 256)
    if kernels.numerics.dtype == "bfloat16":
        values = values.bfloat16()
    widened = kernels.embed(torch.arange(256, dtype=torch.int32), kernels.pack(values, None))
    torch.testing.assert_close(widened, values.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("settings", "kept"), sampling.FILTERS)
def test_frequencies_match_the_filtered_distribution(any_kernels, settings, kept):
    uniforms = [i / 20_000 for i in range(20_000)]
    tokens = sampling.draw(any_kernels, sampling.CHANCES.log(), uniforms, **settings)
    assert set(tokens.tolist()) == set(kept)
    frequencies = tokens.bincount(minlength=8) / 20_000
    assert (frequencies - sampling.filtered(settings, kept)).abs().max() < 2e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-40, 1e-6, 1e-5, 1e-4])
@pytest.mark.parametrize("top_p", [1e-8, 1e-3, 1])
def test_extreme_settings_keep_the_best_token(any_kernels, dtype, temperature, top_p):
    sampling.assert_best_is_kept(any_kernels, dtype, temperature, top_p)


def test_ties_are_kept_and_greedy_takes_the_first(any_kernels):
    sampling.assert_ties_are_kept(any_kernels)


@pytest.mark.parametrize("first", [0, 255, 256, 700, 998])
def test_greedy_finds_the_first_best_anywhere_in_a_long_row(any_kernels, first):
    logits = torch.zeros(1000)
    logits[[first, 999]] = 1
    assert sampling.draw(any_kernels, logits, [0.5], temperature=0).tolist() == [first]


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("count", [1, 50])
def test_broken_logits(any_kernels, poison, count):
    sampling.assert_broken_logits_show(any_kernels, poison, count)
