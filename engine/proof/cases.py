"""Seeded cases for each kernel. A case can run whole or in pieces, on any back end."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels.interface import Activation, Kernels, Norm
from engine.kernels.reference import ReferenceKernels
from engine.kernels.shapes import GateShape, LinearShape, NormShape, RotationShape, Router, Shapes
from engine.proof.attention import Attention
from engine.proof.matmuls import Matmul, Matmuls
from engine.proof.recurrent import GatedDelta
from engine.proof.rowwise import Case, Pieces, rowwise

WHOLE = (1 << 20,)
FP8 = torch.float8_e4m3fn
# Of any one value, and of all of them together.
TOLERANCE = {torch.float32: 3e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2, FP8: 0.2}
MEAN_TOLERANCE = {torch.float32: 3e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2, FP8: 3e-2}
# In 16 bits a weight is rounded as it is dequantised, and FP8 tensor cores keep short sums.
QUANTISED_SLACK = 8
FILTERS = [[0, 0, 1, 0], [0.7, 0, 1, 0], [1.5, 40, 1, 0], [1, 0, 0.9, 0], [1, 50, 0.8, 0.02]]
FILTERS += [[1.5, 0, 0.95, 0], [2, 1000, 0.99, 0], [2, 0, 1, 1e-4]]  # these keep many tokens


@dataclass(frozen=True)
class Scale:
    rows: int
    splits: tuple[Pieces, ...]  # the ways of cutting a batch that must give its bits
    prefixes: tuple[int, ...]  # for each sequence, how much of one common prefix it has
    longest_suffix: int
    most_weights: int = 1 << 40  # in a matrix; a larger one loses whole tiles of outputs
    slack: float = 1.0  # on the tolerance of single values, whose worst grows with their number


def against_reference(case: Case, kernels: Kernels, scale: Scale) -> None:
    actual = case(kernels, WHOLE)
    expected = case(
        ReferenceKernels("float32", kernels.device.type, kernels.kv_cache_dtype),
        WHOLE,
    )
    _require(actual.shape == expected.shape, f"its shape is {tuple(actual.shape)}")
    if not actual.is_floating_point():  # a filter's cut can fall within rounding of a token
        wrong = int((actual != expected).sum())
        _require(wrong <= len(actual) // 100, f"{wrong} of {len(actual)} tokens differ")
        return
    dtype = _narrowest(case, kernels, actual.dtype)
    slack = scale.slack
    if isinstance(case, Matmul) and case.form and dtype != torch.float32:
        slack *= QUANTISED_SLACK
    errors = (actual.float() - expected).abs()
    worst = float((errors / (1 + expected.abs())).max())
    _require(worst <= slack * TOLERANCE[dtype], f"a value is off by {worst:.3g}")
    mean = float(errors.norm() / expected.norm())
    _require(mean <= MEAN_TOLERANCE[dtype], f"the values are off by {mean:.3g} of their size")


def _narrowest(case: Case, kernels: Kernels, result: torch.dtype) -> torch.dtype:
    """The type whose rounding sets the tolerance. Operands can be narrower than the result."""
    operands = getattr(torch, kernels.numerics.dtype)
    if isinstance(case, Attention):
        # A rotated key's last bit can decide how it is rounded to FP8.
        return FP8 if kernels.kv_cache_dtype == "fp8" and case.shape.fused_rope else operands
    if isinstance(case, Matmul) and case.form and case.form.element == "nf4":
        return operands  # no 16-bit type holds its table
    return result


def against_pieces(case: Case, kernels: Kernels, scale: Scale) -> None:
    whole = case(kernels, WHOLE)
    for pieces in scale.splits:
        wrong = int((case(kernels, pieces) != whole).sum())
        _require(not wrong, f"{wrong} of {whole.numel()} values differ in batches of {pieces}")


def _router_for(shape: LinearShape, own: Router | None) -> Router:
    """Latent attention has a group for each head, which every token meets."""
    if own and own.experts == shape.experts:
        return own
    return Router(shape.experts, chosen=min(shape.experts, 8), renormalise=True)


def _require(holds: bool, problem: str) -> None:
    if not holds:  # `python -O` would drop an assert statement
        raise AssertionError(problem)


class Cases:
    """Each is built when it is asked for, so that only one holds memory at a time."""

    def __init__(self, shapes: Shapes, scale: Scale, device: torch.device | str = "cpu") -> None:
        self._shapes = shapes
        self._scale = scale
        self._device = torch.device(device)
        self._generator = torch.Generator(self._device).manual_seed(0)

    def __iter__(self) -> Iterator[tuple[str, Case]]:
        shapes, scale = self._shapes, self._scale
        matmuls = Matmuls(scale.rows, scale.most_weights, self._generator, self.normal)
        for shape in shapes.matmuls:
            if shape.experts:
                yield str(shape), matmuls.experts(shape, _router_for(shape, shapes.router))
            else:
                yield str(shape), matmuls.linear(shape)
        for norm in shapes.norms:
            name = f"{'layer norm' if norm.bias else 'norm'} {norm.width}"
            yield name, self._norm(norm, adds=False)
            yield f"add and {name}", self._norm(norm, adds=True)
        for attention in shapes.attentions:
            yield (
                str(attention),
                Attention(attention, scale.prefixes, scale.longest_suffix, self.normal),
            )
        for heads in shapes.deltas:
            name = f"gated delta {heads.keys}x{heads.key_dim}/{heads.values}x{heads.value_dim}"
            yield name, GatedDelta(heads, scale.longest_suffix, self.normal)
        for gate in shapes.gates:
            yield str(gate), self._gate(gate)
        for rotation in shapes.rotations:
            yield f"rotate {rotation.heads}x{rotation.dim}", self._rotate(rotation)
        for activation in shapes.activations:
            yield str(activation), self._activate(activation)
        if cap := shapes.logits_cap:
            logits = self.normal(min(scale.rows, 200), shapes.vocab_size, spread=cap)
            yield "soft cap", rowwise(lambda k, x: k.soft_cap(x, cap), [logits])
        if shapes.head:
            logits = self.normal(min(scale.rows, 200), shapes.vocab_size, spread=4)
            yield "logsumexp", rowwise(lambda k, x: k.logsumexp(x), [logits])
            yield "penalise", self._penalise(logits)
            settings = self._settings(logits)
            yield "sample", rowwise(lambda k, *row: k.sample(*row)[0], [logits, settings])
            yield (
                "sample's logsumexp",
                rowwise(lambda k, *row: k.sample(*row)[1], [logits, settings]),
            )
            yield (
                "sample from float32",
                rowwise(lambda k, x, own: k.sample(x.float(), own)[0], [logits, settings]),
            )

    def normal(self, *shape: int, spread: float = 1.0) -> Tensor:
        """Values that every dtype holds exactly, so that all back ends get the same."""
        values = torch.randn(shape, generator=self._generator, device=self._device) * spread
        return values.bfloat16().half().float()

    def _norm(self, shape: NormShape, adds: bool) -> Case:
        bias = self.normal(shape.width) if shape.bias else None
        norm = Norm(self.normal(shape.width), bias, 1e-5)
        x = self.normal(self._scale.rows, shape.width)
        if shape.bias:  # a mean to take away
            x = x.abs()

        def add_norm(k: Kernels, x: Tensor, update: Tensor | None = None) -> Tensor:
            return torch.cat((k.add_norm(x, update, norm), x), dim=1)

        return rowwise(add_norm, [x, self.normal(*x.shape)] if adds else [x])

    def _activate(self, activation: Activation) -> Case:
        x = self.normal(self._scale.rows, 2 * 550, spread=4)
        return rowwise(lambda k, x: k.activate(x, activation), [x])

    def _gate(self, shape: GateShape) -> Case:
        width = shape.width
        both = self.normal(self._scale.rows, width + (1 if shape.one_gate else width), spread=2)
        return rowwise(lambda k, x: k.gate(x[:, :width], x[:, width:], shape.kind), [both])

    def _rotate(self, shape: RotationShape) -> Case:
        rows = self._scale.rows
        x = self.normal(rows, (shape.heads + 1) * shape.dim)
        turns = self.normal(rows, shape.dim // 2, spread=3)
        table = torch.cat((turns.cos(), turns.sin()), dim=1)
        positions = torch.randperm(rows, generator=self._generator, device=self._device).int()
        return rowwise(lambda k, x, at: k.rotate(x[:, shape.dim :], at, table), [x, positions])

    def _penalise(self, logits: Tensor) -> Case:
        counts = self.normal(3, logits.shape[1], spread=2).clamp(min=0).int()
        slots = torch.arange(len(logits), device=self._device) % len(counts)
        penalties = self.normal(len(logits), 3).double()
        penalties[:, 0] = 0.5 + penalties[:, 0].abs()
        rows = [logits, slots, penalties]
        return rowwise(lambda k, x, *own: k.penalise(x, counts, *own), rows)

    def _settings(self, logits: Tensor) -> Tensor:
        count = len(logits)
        filters = torch.tensor(FILTERS, device=self._device).repeat(count, 1)[:count]
        uniforms = torch.rand(count, 1, generator=self._generator, device=self._device)
        settings = torch.cat((filters, uniforms), 1).double()
        # A row that rounding alone could give another token proves nothing, so it is made greedy.
        reference = ReferenceKernels("float32", self._device.type)
        nudge = torch.tensor([0, 0, 0, 0, 3e-6], device=self._device).repeat(count, 1)
        nudge[:, 2] = torch.where(settings[:, 2] < 1, 3e-6, 0)
        below, above = (reference.sample(logits, settings + n)[0] for n in (-nudge, nudge))
        settings[below != above, 0] = 0
        return settings
