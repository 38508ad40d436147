"""From hidden states to one vector for each prompt, whose bits depend on no other prompt."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.errors import EngineError
from engine.execution import memory
from engine.execution.inputs import Chunks
from engine.execution.transfer import download, upload
from engine.kernels.interface import Kernels, Matrix
from engine.kernels.shapes import LinearShape, Shapes
from engine.loading.modules import TrackedTensors
from engine.loading.tensors import Tensors, wrong_shape
from engine.loading.weights import Weights, read_whole
from engine.pooling import Dense, PoolerSpec
from engine.step import Sampled, Step

DENSE_FILES = ("model.safetensors", "pytorch_model.bin")
LEAST_NORM = 1e-12  # as in torch's `normalize`


class Pooler:
    def __init__(
        self, spec: PoolerSpec, kernels: Kernels, folder: Path, weights: Weights | None = None
    ) -> None:
        """`weights` are the model's, for the layers that are among them."""
        self._spec = spec
        self._kernels = kernels
        self._matrices = [_read(layer, kernels, folder, weights) for layer in spec.layers]

    def rows(self, step: Step, chunks: Chunks) -> np.ndarray:
        """The tokens whose hidden states it needs. A prompt that ends has one of `step.scores`."""
        match self._spec.type:
            case "last":
                return np.array([score.token_index for score in step.scores], np.int64)
            case "cls":
                return chunks.counts.cumsum() - chunks.counts
        return np.arange(len(step.tokens))

    def pool(self, hidden: Tensor, chunks: Chunks) -> Callable[[], Sampled]:
        """`hidden` has those `rows`."""
        kernels = self._kernels
        x = hidden
        if self._spec.type in ("mean", "max"):
            # Unlike `sum`, this takes each prompt's rows in order, whatever else there is.
            lengths = upload(chunks.counts, np.int64, x.device)
            x = torch.segment_reduce(x.float(), self._spec.type, lengths=lengths, unsafe=True)
        for layer, matrix in zip(self._spec.layers, self._matrices, strict=True):
            x = kernels.linear(x.to(kernels.dtype), matrix)
            if layer.activation == "tanh":
                x = kernels.soft_cap(x, 1.0)
            elif layer.activation == "relu":
                x = x.relu_()
        wait = download([x[:, : self._spec.dimensions].float().contiguous()])
        return lambda: self._results(*wait())

    def _results(self, vectors: np.ndarray) -> Sampled:
        """A vector that is not finite fails its request, as such a log-probability does."""
        is_finite = np.isfinite(vectors).all(axis=1)
        if self._spec.normalize:
            wide = np.where(is_finite[:, None], vectors, 0).astype(np.float64)
            norms = np.linalg.norm(wide, axis=1, keepdims=True)
            vectors = (wide / np.maximum(norms, LEAST_NORM)).astype(np.float32)
        count = len(vectors)
        return Sampled(np.zeros(count), np.where(is_finite, 0, np.nan), [None] * count, vectors)


def with_whole_prompts(config: EngineConfig, max_model_len: int) -> EngineConfig:
    """The settings under which any prompt fits into one step, and none starts from a cache hit."""
    budget = config.tuning.max_num_batched_tokens
    if budget and budget < max_model_len:
        raise EngineError(
            f"{config.model} computes each prompt in one step, but "
            f"engine.max_num_batched_tokens={budget} is below max_model_len={max_model_len}. "
            "Raise the first, or lower the second."
        )
    # A step ends at the first prompt that does not fit, so this fills it to the usual size.
    budget = budget or memory.batched_tokens(config) + max_model_len
    tuning = dataclasses.replace(config.tuning, max_num_batched_tokens=budget, prefix_cache=False)
    return dataclasses.replace(config, tuning=tuning)


def with_pooler(shapes: Shapes, spec: PoolerSpec) -> Shapes:
    """Its layers take the place of the head."""
    dense = [LinearShape(layer.outputs, layer.inputs, layer.bias) for layer in spec.layers]
    has_tanh = any(layer.activation == "tanh" for layer in spec.layers)
    return dataclasses.replace(
        shapes,
        linears=tuple(dict.fromkeys((*shapes.linears, *dense))),
        attentions=tuple(own._replace(last_seen=spec.bidirectional) for own in shapes.attentions),
        head=None,
        logits_cap=1.0 if has_tanh else 0.0,
    )


def _read(layer: Dense, kernels: Kernels, folder: Path, weights: Weights | None) -> Matrix:
    def read(kind: str, *shape: int) -> Tensor:
        name = f"{layer.module}.{kind}"
        if layer.folder:
            return _read_apart(folder / layer.folder, name, shape).to(kernels.device)
        assert weights
        return read_whole(weights, name, shape).clone()

    bias = read("bias", layer.outputs) if layer.bias else None
    return kernels.pack(read("weight", layer.outputs, layer.inputs), bias)


def _read_apart(folder: Path, name: str, shape: tuple[int, ...]) -> Tensor:
    paths = [folder / file for file in DENSE_FILES if (folder / file).exists()]
    tensor = TrackedTensors(str(folder), Tensors(paths[:1])).take(name)
    if tensor.shape != shape:
        raise wrong_shape(f"{name} of {folder}", tensor.shape, shape)
    return tensor
