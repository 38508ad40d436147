"""Files of tensors, mapped into memory: only what is used of a tensor is ever read."""

import difflib
import functools
import pickle
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import EngineError
from engine.loading.names import bare, unwrapped

MATRIX_KINDS = ("weight", "qweight", "weight_packed")  # quantised formats have their own names
LFS_POINTER = b"version https://git-lfs"


class Tensors:
    """Looked up by bare name. Of several that share one, all but one are `shadowed`."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._unpickled = functools.lru_cache(maxsize=1)(_unpickle)
        stored = [(path, key) for path in paths for key in self._keys(path)]
        stored.sort(key=lambda place: place[1] == unwrapped(place[1]))  # so that a plain name wins
        self._places = {bare(key): (path, key) for path, key in stored}
        self._paths = {key: path for path, key in stored}
        self.stored_names = self._paths.keys()
        self.names = self._places.keys()
        self.shadowed = [key for path, key in stored if self._places[bare(key)] != (path, key)]

    def __contains__(self, name: str) -> bool:
        return bare(name) in self._places

    def __getitem__(self, name: str) -> Tensor:
        return self.as_stored(self.stored_name(name))

    def as_stored(self, key: str) -> Tensor:
        path = self._paths[key]
        if path.suffix == ".bin":
            return self._unpickled(path)[key].detach()
        # Opened each time: a mapping that stayed open would count the whole file as our memory.
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    def stored_name(self, name: str) -> str:
        return self._places[bare(name)][1]

    def nearest(self, name: str) -> list[str]:
        """The stored names that are most like this one."""
        matches = difflib.get_close_matches(bare(name), self.names, cutoff=0)
        return [self.stored_name(match) for match in matches]

    def _keys(self, path: Path) -> list[str]:
        with path.open("rb") as content:
            if content.read(len(LFS_POINTER)) == LFS_POINTER:
                raise EngineError(f"{path} is only a Git LFS pointer. Run `git lfs pull` there.")
        if path.suffix == ".bin":
            return list(self._unpickled(path))
        try:
            with safe_open(path, "pt") as file:
                return file.keys()
        except SafetensorError as error:
            raise EngineError(f"{path} is damaged ({error}). Copy it again.") from None


def has_matrix(tensors: Tensors, module: str) -> bool:
    return any(f"{module}.{kind}" in tensors for kind in MATRIX_KINDS)


def wrong_shape(name: str, found: Sequence[int], implied: Sequence[int]) -> EngineError:
    return EngineError(f"{name} has shape {tuple(found)}; config.json implies {tuple(implied)}.")


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except pickle.UnpicklingError:
        raise EngineError(f"{path} holds more than tensors, and could run code.") from None
    except (RuntimeError, OSError, EOFError):
        raise EngineError(
            f"{path} is damaged, or older than torch 1.6. Copy it again, or save it as safetensors."
        ) from None
    if not isinstance(content, dict):
        raise EngineError(f"{path} holds a {type(content).__name__}, and not a state dict.")
    tensors = {key: value for key, value in content.items() if isinstance(value, Tensor)}
    if content and not tensors:
        raise EngineError(
            f"{path} holds {', '.join(map(str, content))}, as a trainer's checkpoint does, and not "
            "a state dict. Save the model with save_pretrained."
        )
    return tensors
