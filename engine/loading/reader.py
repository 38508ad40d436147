"""Turns stored tensors into what the kernels take. Every layer loads through it."""

from collections import Counter

import torch
from torch import Tensor

from engine.kernels.interface import Kernels, Matrix
from engine.loading.packing import Fused, Packer
from engine.loading.part import Part
from engine.loading.weights import Weights
from engine.models.layers.source import Order, Place, Rows
from engine.models.sharding import ShardSlice
from engine.models.spec import Family


class Reader:
    """Modules go by the decoder's names for them, which a family maps to the checkpoint's."""

    def __init__(self, family: Family, weights: Weights, kernels: Kernels) -> None:
        self.packer = Packer(kernels)
        self._family = family
        self._weights = weights
        self._kernels = kernels

    @property
    def weight_bytes(self) -> int:
        return self.packer.weight_bytes

    def has(self, module: str, place: Place = ()) -> bool:
        return self._weights.has(self._name(module, place, "weight"))

    def skip(self, module: str, place: Place) -> None:
        """Some checkpoints store this module, though the model does not use it."""
        self._weights.skip(self._name(module, place, ""))

    def matrix(
        self,
        place: Place,
        rows: Rows,
        inputs: ShardSlice,
        bias: bool = False,
        order: Order = None,
    ) -> Matrix:
        """The modules' weights, one above the other. `order` selects among the joined rows."""
        if place or "head" in rows:
            fused = self._fused(place, rows, inputs, bias)
        else:  # `embed` takes only plain tables
            fused = Fused([Part(self.dense(place, rows, inputs))], self._bias(place, rows, bias))
        return self.packer.pack(iter([fused]), inputs.length, order)

    def experts(
        self,
        layer: int,
        count: int,
        rows: Rows,
        inputs: ShardSlice,
        bias: bool = False,
        order: Order = None,
    ) -> Matrix:
        """A stack of what `matrix` gives for each expert."""
        each = (self._fused((layer, expert), rows, inputs, bias) for expert in range(count))
        return self.packer.pack(each, inputs.length, order, count)

    def dense(self, place: Place, rows: Rows, inputs: ShardSlice) -> Tensor:
        """A weight as a plain tensor, with any adapter merged in. It may be a view of the file."""
        transposed = self._is_transposed(place)
        parts = [
            self._weights.read(name, cut, inputs, transposed=transposed)
            for name, cut in self._stored(place, rows, "weight")
        ]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def pack_stack(self, weights: Tensor) -> Matrix:
        """Dense [matrices, outputs, inputs], for `grouped_linear`."""
        each = (Fused([Part(weight)]) for weight in weights)
        return self.packer.pack(each, weights.shape[2], None, len(weights))

    def tensor(self, module: str, place: Place, *slices: ShardSlice, kind: str = "") -> Tensor:
        """A float32 copy of a small tensor. Without a `kind`, the module's name is the tensor's."""
        stored = self._weights.read(self._name(module, place, kind), *slices)
        return stored.to(self._kernels.device, torch.float32, copy=True)

    def _fused(self, place: Place, rows: Rows, inputs: ShardSlice, bias: bool) -> Fused:
        parts = [
            self._weights.read_matrix(name, cut, inputs, self._is_transposed(place))
            for name, cut in self._stored(place, rows, "weight")
        ]
        return Fused(parts, self._bias(place, rows, bias))

    def _bias(self, place: Place, rows: Rows, exists: bool) -> Tensor | None:
        if not exists:
            return None
        return torch.cat([self._weights.read(*own) for own in self._stored(place, rows, "bias")])

    def _stored(self, place: Place, rows: Rows, kind: str) -> list[tuple[str, ShardSlice]]:
        """Each module's tensor and its rows there. Those that share one lie one above the other."""
        names = {module: self._name(module, place, kind) for module in rows}
        stored_rows: Counter[str] = Counter()
        offsets = {}
        for module, name in names.items():
            offsets[module] = stored_rows[name]
            stored_rows[name] += rows[module].size
        cuts = []
        for module, name in names.items():
            start = offsets[module] + rows[module].start
            cuts.append((name, ShardSlice(stored_rows[name], start, start + rows[module].length)))
        return cuts

    def _is_transposed(self, place: Place) -> bool:
        return self._family.transposed and bool(place)

    def _name(self, module: str, place: Place, kind: str) -> str:
        name = self._family.modules[module].format(*place)
        return f"{name}.{kind}" if kind else name
