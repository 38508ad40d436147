"""Reads a checkpoint's tensors one at a time, by the decoder's names for them."""

import logging
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import EngineError
from engine.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class Weights(Protocol):
    def has(self, module: str) -> bool: ...

    def read(self, module: str, layer: int | None, kind: str, shape: tuple[int, ...]) -> Tensor: ...

    def warn_of_unread(self) -> None: ...


class RandomWeights:
    """For checks and benchmarks. Scaled so that activations stay near 1, as in a real model."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def has(self, module: str) -> bool:
        return False

    def read(self, module: str, layer: int | None, kind: str, shape: tuple[int, ...]) -> Tensor:
        mean, spread = (0, shape[1] ** -0.5) if len(shape) == 2 else (int(kind == "weight"), 0.1)
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._generator.device)
        return tensor.normal_(mean, spread, generator=self._generator)

    def warn_of_unread(self) -> None:
        pass


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._files: dict[str, Path] = {}
        for path in checkpoint.weight_files():
            try:
                with safe_open(path, "pt") as file:
                    self._files.update(dict.fromkeys(file.keys(), path))
            except SafetensorError as error:
                raise EngineError(f"{path} is damaged ({error}). Copy it again.") from None
        self._unread = set(self._files)

    def has(self, module: str) -> bool:
        return self._name(module, None, "weight") in self._files

    def read(self, module: str, layer: int | None, kind: str, shape: tuple[int, ...]) -> Tensor:
        name, model = self._name(module, layer, kind), self._checkpoint.name
        if name not in self._files:
            raise EngineError(f"The weights of {model} lack {name}.")
        # Opened each time: a mapping that stayed open would count the whole file as our memory.
        with safe_open(self._files[name], "pt") as file:
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise EngineError(
                f"{name} of {model} has shape {tuple(tensor.shape)}; config.json implies {shape}."
            )
        self._unread.discard(name)
        return tensor

    def warn_of_unread(self) -> None:
        # Old checkpoints store RoPE's frequencies, which the config gives too.
        if unread := sorted(name for name in self._unread if not name.endswith("inv_freq")):
            log.warning("%d stored tensors are not used, such as %s.", len(unread), unread[0])

    def _name(self, module: str, layer: int | None, kind: str) -> str:
        return f"{self._checkpoint.family.modules[module].format(layer)}.{kind}"
