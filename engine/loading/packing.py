"""Joins the parts of a fused matrix, and packs it for the kernels."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from engine.errors import EngineError
from engine.kernels.composite import CompositeMatrix, Term
from engine.kernels.interface import Kernels, Matrix
from engine.kernels.quantised import join
from engine.kernels.shapes import LinearShape, Shapes
from engine.loading.experts import stack_packed
from engine.loading.part import Factors, Part
from engine.models.layers.source import Order


class Joined(NamedTuple):
    part: Part
    bias: Tensor | None = None


class Fused(NamedTuple):
    """Parts that lie one above the other."""

    parts: list[Part]
    bias: Tensor | None = None

    def seams(self) -> set[int]:
        """The indexes of the parts that cannot join the one before."""
        parts = self.parts
        return {i for i in range(1, len(parts)) if not parts[i].can_join(parts[i - 1])}

    def between(self, start: int, stop: int) -> "Fused":
        edges = [0, *itertools.accumulate(len(part.weight) for part in self.parts)]
        bias = None if self.bias is None else self.bias[edges[start] : edges[stop]]
        return Fused(self.parts[start:stop], bias)

    def joined(self, order: Order = None) -> Joined:
        first = self.parts[0]
        weight = first.weight
        bias = self.bias
        if len(self.parts) > 1:
            weights: list = [part.weight for part in self.parts]
            weight = join(weights) if first.form else torch.cat(weights)
        if order is not None and list(order) != list(range(len(weight))):
            rows = torch.tensor(order)
            weight = weight[rows]
            bias = None if bias is None else bias[rows]
        return Joined(Part(weight, first.columns), bias)


class Packer:
    """It notes the size and the shapes of what it packs."""

    def __init__(self, kernels: Kernels) -> None:
        self.weight_bytes = 0
        self._kernels = kernels
        self._plain_shapes: set[LinearShape] = set()  # their activations are not known here
        self._term_shapes: set[LinearShape] = set()  # within composite matrices

    def pack(self, each: Iterator[Fused], inputs: int, order: Order, experts: int = 0) -> Matrix:
        """`each` gives one matrix, or one for each of the `experts`."""
        first = next(each)
        if first.seams() or any(part.columns is not None or part.lora for part in first.parts):
            return self._composite(
                [first, *(_like(first, e) for e in each)], inputs, order, experts
            )
        joined = (_like(first, fused).joined(order) for fused in itertools.chain([first], each))
        return self._pack(joined, experts, self._plain_shapes)

    def as_packed(self, planned: Shapes) -> Shapes:
        """A model's shapes, with the matmuls that its weights turned out to need."""

        def packed(shape: LinearShape) -> list[LinearShape]:
            unquantised = shape._replace(activation=None)
            own = [s for s in self._plain_shapes if s._replace(form=None) == unquantised]
            return sorted((s._replace(activation=shape.activation) for s in own), key=str)

        linears = [own for shape in planned.linears for own in packed(shape)]
        linears += sorted(self._term_shapes, key=str)
        heads = [head for head in packed(planned.head) if head.form] if planned.head else []
        head = heads[0] if heads else planned.head
        kinds = [shape.activation for shape in planned.linears if shape.activation]
        return dataclasses.replace(
            planned,
            linears=tuple(dict.fromkeys(linears)),
            head=head,
            activations=tuple(dict.fromkeys(kinds)) if self._term_shapes else (),
        )

    def _composite(self, each: list[Fused], inputs: int, order: Order, experts: int) -> Matrix:
        parts = each[0].parts
        lora = self._lora(parts, inputs, order)  # experts have none
        seams = sorted({seam for fused in each for seam in fused.seams()})
        if not seams:
            term = self._term([fused.joined(order) for fused in each], inputs, experts)
            return CompositeMatrix.of([term], None, lora)
        terms = [
            self._term([fused.between(*span).joined() for fused in each], inputs, experts)
            for span in itertools.pairwise([0, *seams, len(parts)])
        ]
        rows = None if order is None else torch.tensor(order, device=self._kernels.device)
        return CompositeMatrix.of(terms, rows, lora)

    def _term(self, each: list[Joined], inputs: int, experts: int) -> Term:
        width = max(part.weight.shape[1] for part, _ in each)
        each = [Joined(part.widened(width, inputs), bias) for part, bias in each]
        columns = [part.columns for part, _ in each if part.columns is not None]
        matrix = self._pack(each, experts, self._term_shapes)
        return Term(matrix, torch.stack(columns) if columns else None)

    def _lora(self, parts: list[Part], inputs: int, order: Order) -> tuple[Matrix, Matrix] | None:
        """One pair of factors for all the parts."""
        if not any(part.lora for part in parts):
            return None
        empty = torch.empty(0, device=self._kernels.device)
        factors = [
            part.lora or Factors(empty.view(0, inputs), empty.view(len(part.weight), 0))
            for part in parts
        ]
        a = Fused([Part(own.a) for own in factors]).joined()
        b = Fused([Part(torch.block_diag(*(own.b for own in factors)))]).joined(order)
        return self._pack([a], 0, self._term_shapes), self._pack([b], 0, self._term_shapes)

    def _pack(self, each: Iterable[Joined], experts: int, shapes: set[LinearShape]) -> Matrix:
        def packed() -> Iterator[Matrix]:
            for part, bias in each:
                outputs, inputs = part.weight.shape
                shapes.add(LinearShape(outputs, inputs, bias is not None, None, experts, part.form))
                yield self._kernels.pack(part.weight, bias)

        matrix = stack_packed(packed(), experts) if experts else next(packed())
        self.weight_bytes += matrix.nbytes
        return matrix


def _like(first: Fused, other: Fused) -> Fused:
    """The other expert, such that it can lie in a stack with the first."""
    parts = []
    for model, part in zip(first.parts, other.parts, strict=True):
        if model.form != part.form or (model.columns is None) != (part.columns is None):
            raise EngineError(
                f"The experts of a layer are not stored alike: one is {model.describe()}, and "
                f"another {part.describe()}. Use a checkpoint that mixes precisions only by layer."
            )
        if isinstance(model.weight, Tensor) and isinstance(part.weight, Tensor):
            part = Part(part.weight.to(model.weight.dtype))
        parts.append(part)
    return Fused(parts, other.bias)
