"""Reads the slices of a checkpoint's tensors that one rank needs, with an adapter merged in."""

import logging
import re
import zlib
from typing import Protocol

import torch
from torch import Tensor

from engine.errors import EngineError
from engine.models.adapter import Adapter
from engine.models.checkpoint import Checkpoint
from engine.models.sharding import Cut
from engine.models.tensors import Tensors, bare

log = logging.getLogger(__name__)

MERGED_ROWS = 1024  # at a time
UNUSED = ("inv_freq", "position_ids")  # old checkpoints store these, which the config gives too


class Weights(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, *cuts: Cut, transposed: bool = False) -> Tensor:
        """On the device. It may be a view of the file, so whoever keeps it makes a copy."""

    def warn_of_unread(self) -> None: ...


class RandomWeights:
    """For checks and benchmarks. Scaled so that activations stay near 1, as in a real model."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, *cuts: Cut, transposed: bool = False) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        shape = [cut.size for cut in cuts]
        mean, spread = (0, shape[1] ** -0.5) if shape[1:] else (int(name.endswith("weight")), 0.1)
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        return tensor.normal_(mean, spread, generator=generator)[_slices(cuts)]

    def warn_of_unread(self) -> None:
        pass


class StoredWeights:
    def __init__(
        self, checkpoint: Checkpoint, adapter: Adapter | None, device: torch.device
    ) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._tensors = Tensors(checkpoint.weight_files())
        self._unread = set(self._tensors.names)
        self._lora = Lora(adapter, self._tensors) if adapter else None

    def has(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, *cuts: Cut, transposed: bool = False) -> Tensor:
        model, shape = self._checkpoint.name, tuple(cut.size for cut in cuts)
        if name not in self._tensors:
            raise EngineError(f"The weights of {model} lack {name}.")
        tensor = self._tensors[name].T if transposed else self._tensors[name]
        if tensor.shape != shape:
            raise EngineError(
                f"{name} of {model} has shape {tuple(tensor.shape)}; config.json implies {shape}."
            )
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            raise EngineError(f"{name} of {model} is quantised, as {tensor.dtype}.")
        self._unread.discard(bare(name))
        tensor = tensor[_slices(cuts)].to(self._device)
        return self._lora.merge(name, tensor, cuts) if self._lora else tensor

    def warn_of_unread(self) -> None:
        unused = UNUSED + self._checkpoint.family.unused
        if unread := sorted(n for n in self._unread if not any(part in n for part in unused)):
            log.warning("%d stored tensors are not used, such as %s.", len(unread), unread[0])


class Lora:
    def __init__(self, adapter: Adapter, base: Tensors) -> None:
        self._adapter = adapter
        self._tensors = Tensors(adapter.weight_files())
        self._modules = {}  # the base's name for a weight -> the adapter's for its module
        for name in self._tensors.names:
            module = re.sub(r"\.lora_[AB]\.weight$", "", name)
            halves = all(f"{module}.lora_{half}.weight" in self._tensors for half in "AB")
            if not halves or f"{module}.weight" not in base or ".experts." in module:
                raise adapter.refusal(f"the tensor {name}")
            self._modules[f"{module}.weight"] = module

    def merge(self, name: str, weight: Tensor, cuts: tuple[Cut, ...]) -> Tensor:
        if not (module := self._modules.get(bare(name))):
            return weight
        names = [f"{module}.lora_{half}.weight" for half in "AB"]
        a, b = (self._tensors[name] for name in names)
        if (len(b), a.shape[1]) != tuple(cut.size for cut in cuts):
            raise EngineError(f"{self._adapter.name} is for another model: {name} does not fit.")
        rows, columns = _slices(cuts)
        path = self._tensors.stored_name(names[0]).removeprefix("base_model.model.")
        scale = self._adapter.scale(path.removesuffix(".lora_A.weight"), len(a))
        # In float64, so that the order of the library's sums cannot reach float32's last bit.
        a, b = (half.to(weight.device, torch.float64) for half in (a[:, columns], b[rows]))
        merged = weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for part, factors in zip(merged.split(MERGED_ROWS), b.split(MERGED_ROWS), strict=True):
            part += (scale * factors @ a).float()
        return merged


def _slices(cuts: tuple[Cut, ...]) -> tuple[slice, ...]:
    return tuple(slice(cut.start, cut.stop) for cut in cuts)
