"""Files of tensors, mapped into memory: only what is used of a tensor is ever read."""

import functools
import pickle
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import EngineError

# What wraps a model differs between releases of Transformers and PEFT, and says nothing.
WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer)\.)+|vision_model\.")


def bare(name: str) -> str:
    return WRAPPERS.sub("", name)


class Tensors:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._unpickled = functools.lru_cache(maxsize=1)(_unpickle)
        self._places = {bare(key): (path, key) for path in paths for key in self._keys(path)}
        self.names = self._places.keys()

    def __contains__(self, name: str) -> bool:
        return bare(name) in self._places

    def __getitem__(self, name: str) -> Tensor:
        path, key = self._places[bare(name)]
        if path.suffix == ".bin":
            return self._unpickled(path)[key].detach()
        # Opened each time: a mapping that stayed open would count the whole file as our memory.
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    def stored_name(self, name: str) -> str:
        return self._places[bare(name)][1]

    def _keys(self, path: Path) -> list[str]:
        if path.suffix == ".bin":
            return list(self._unpickled(path))
        try:
            with safe_open(path, "pt") as file:
                return file.keys()
        except SafetensorError as error:
            raise EngineError(f"{path} is damaged ({error}). Copy it again.") from None


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except pickle.UnpicklingError:
        raise EngineError(f"{path} holds more than tensors, and could run code.") from None
    except (RuntimeError, OSError):
        raise EngineError(
            f"{path} is damaged, or older than torch 1.6. Copy it again, or save it as safetensors."
        ) from None
