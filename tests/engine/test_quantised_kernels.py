"""The CPU kernels for quantised weights and the FP8 cache, in each build that can run here."""

import dataclasses
import math

import pytest
import torch

from engine.kernels.cpu import CpuKernels
from engine.kernels.interface import Heads
from engine.kernels.quantised import (
    TABLES,
    Form,
    QuantisedWeight,
    quantise_rows,
    random_weight,
    saturate,
)
from engine.proof.batches import batch_of, layout_of
from engine.proof.cases import WHOLE, Cases, against_pieces, against_reference
from engine.selfcheck.shapes import (
    FORMS,
    FULL,
    FULL_SHAPES,
    attention_features,
    attentions,
    cache_shapes,
    quantised_shapes,
)
from tests.support.engines import SETUPS

SCALE = dataclasses.replace(FULL, rows=100, splits=((1, 2, 3, 4, 5, 6, 7, 37),))
MATMULS = dict(Cases(quantised_shapes(140, 896, experts=5), SCALE))
HEADS = (
    *attentions(Heads(7, 1, 10), Heads(4, 2, 64)),
    *attention_features(Heads(4, 2, 24), latent=Heads(3, 1, 80, latent=70)),
)
ATTENTIONS = dict(Cases(cache_shapes(dataclasses.replace(FULL_SHAPES, attentions=HEADS)), SCALE))


@pytest.fixture(params=SETUPS, ids="-".join)
def kernels(request):
    torch.manual_seed(0)
    return CpuKernels(*request.param, kv_cache_dtype="fp8")


def weight_of(form, outputs, inputs):
    return random_weight(form, outputs, inputs, torch.Generator().manual_seed(0))


def hard_to_round(element):
    """Every code's value, each midpoint between two and its neighbours, and some too large."""
    dtype = saturate(torch.zeros(1), element).dtype
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float().nan_to_num().unique()
    midpoints = (values[1:] + values[:-1]) / 2
    neighbours = [midpoints.nextafter(side) for side in (values[1:], values[:-1])]
    return torch.cat((values, midpoints, *neighbours, torch.tensor([-1e30, 465, 1e-30])))


@pytest.mark.parametrize("name", MATMULS | ATTENTIONS)
def test_a_kernel_matches_the_reference_and_keeps_its_bits(kernels, name):
    case = (MATMULS | ATTENTIONS)[name]
    against_reference(case, kernels, SCALE)
    against_pieces(case, kernels, SCALE)
    whole = case(kernels, WHOLE)
    kernels.threads = 3
    assert torch.equal(case(kernels, WHOLE), whole)


@pytest.mark.parametrize("vnni", [False, True])
def test_integer_sums_are_exact_on_every_instruction_set(kernels, vnni):
    if vnni and not kernels.vnni:
        pytest.skip("no VNNI")
    kernels.vnni = vnni
    weight = weight_of(Form("int8", activations="token"), 70, 5001)
    x = torch.randn(15, 5001)
    weight.codes[0] = -128  # with the next, a sum that float32 could not add up
    x[0] = 1
    codes, scales = quantise_rows(x, "int8")
    sums = (codes.double() @ weight.codes.double().T).float()
    expected = sums * weight.row_scales.float() * scales[:, None]
    assert torch.equal(kernels.linear(x, kernels.pack(weight, None)), expected)


@pytest.mark.parametrize("scales", ["token", "static"])
@pytest.mark.parametrize("element", ["int8", "e4m3"])
def test_activations_are_rounded_exactly_as_defined(kernels, element, scales):
    values = hard_to_round(element)
    size = len(values)
    x = torch.stack((values, values.clamp(-127, 127), torch.randn(size), torch.zeros(size)))
    identity = QuantisedWeight(
        Form(element, activations=scales),
        saturate(torch.eye(size), element),
        row_scales=torch.ones(size).double(),
        input_scale=1.0 if scales == "static" else 0.0,
    )
    codes, row_scales = quantise_rows(x, element, identity.input_scale)
    actual = kernels.linear(x, kernels.pack(identity, None))
    assert torch.equal(actual, codes.float() * row_scales[:, None])


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_broken_row_shows_and_spares_the_others(kernels, poison):
    x = torch.randn(3, 128)
    x[1, 77] = poison
    for form in FORMS:
        finite = kernels.linear(x, kernels.pack(weight_of(form, 20, 128), None)).isfinite()
        assert finite[[0, 2]].all() and not finite[1].any(), form


@pytest.mark.parametrize("element", ["int8", "e4m3"])
def test_every_8_bit_weight_widens_exactly(kernels, element):
    weight = weight_of(Form(element), 256, 4)
    weight.codes.view(torch.uint8)[:] = torch.arange(256)[:, None]
    weight.row_scales[:] = 1
    actual = kernels.linear(torch.eye(4), kernels.pack(weight, None))
    torch.testing.assert_close(actual, weight.dequantise().T, atol=0, rtol=0, equal_nan=True)


def test_the_cache_rounds_exactly_as_defined(kernels):
    """A sequence's first token attends to itself alone, and so gives back its value."""
    values = torch.cat((hard_to_round("e4m3"), torch.tensor([math.inf, math.nan])))[None]
    heads = Heads(1, 1, values.shape[1])
    batch = batch_of(layout_of(0, [1], [[0]]), [], kernels.device)
    cache = kernels.new_cache(1, heads)
    zeros = torch.zeros_like(values)
    kernels.store_kv(zeros, values, cache, batch, heads)
    actual = kernels.attention(zeros, cache, batch, heads, window=1, scale=1.0)
    expected = saturate(values, "e4m3").float()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def test_an_fp8_cache_is_about_half_of_a_16_bit_one(kernels):
    heads = Heads(32, 8, 128)
    sixteen_bits = kernels.block_size * heads.kv * 2 * heads.dim * 2
    assert kernels.block_bytes(heads) <= 0.52 * sixteen_bits


@pytest.mark.parametrize("form", [form for form in FORMS if form.element in TABLES], ids=str)
def test_4_bit_matrices_stay_small(kernels, form):
    matrix = kernels.pack(weight_of(form, 960, 1024), None)
    assert matrix.nbytes <= 0.35 * 960 * 1024 * 2
