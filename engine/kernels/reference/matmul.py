"""The reference's matmuls, with plain or quantised weights, and their activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.interface import (
    CLAMP,
    CLAMPED_SLOPE,
    Activation,
    Matrix,
)
from engine.kernels.quantised import (
    TABLES,
    QuantisedWeight,
    pack_nibbles,
    quantise_rows,
    unpack_nibbles,
)


def pack_quantised(weight: QuantisedWeight, bias: Tensor | None, device: torch.device) -> Matrix:
    def kept(tensor: Tensor) -> Tensor:
        return tensor.to(device, copy=True).contiguous()

    return Matrix(
        data=kept(pack_nibbles(weight.codes) if weight.form.element in TABLES else weight.codes),
        bias=bias,
        outputs=len(weight),
        form=weight.form,
        scales=None if weight.scales is None else kept(weight.scales),
        zeros=None if weight.zeros is None else kept(weight.zeros),
        row_scales=kept(weight.row_scales.float()),
        input_scale=weight.input_scale,
    )


def product(x: Tensor, matrix: Matrix, expert: int | slice = slice(None)) -> Tensor:
    def own(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor[expert]

    data, bias = matrix.data[expert], own(matrix.bias)
    form = matrix.form
    if not form:
        return F.linear(x, data, bias)

    assert matrix.row_scales is not None
    codes = unpack_nibbles(data) if form.element in TABLES else data
    scaling = (matrix.row_scales[expert], own(matrix.scales), own(matrix.zeros))
    weight = QuantisedWeight(form, codes, *scaling).dequantise()
    inputs = x.float()
    if form.activations:
        rounded, scales = quantise_rows(x, form.element, matrix.input_scale)
        inputs = rounded.float() * scales[:, None]
    return F.linear(inputs, weight, None if bias is None else bias.float()).to(x.dtype)


def activate(x: Tensor, activation: Activation | None) -> Tensor:
    if activation is None:
        return x
    if activation.kind == "clamped_silu":
        gate, up = x.chunk(2, dim=-1)
        gate = gate.clamp(max=CLAMP)
        return gate * torch.sigmoid(CLAMPED_SLOPE * gate) * (up.clamp(-CLAMP, CLAMP) + 1)
    if activation.gated:
        gate, up = x.chunk(2, dim=-1)
        return activate(gate, activation._replace(gated=False)) * up
    if activation.kind == "silu":
        return F.silu(x)
    if activation.kind == "sigmoid":
        return torch.sigmoid(x)
    return F.gelu(x, approximate="tanh" if activation.kind == "gelu_tanh" else "none")
