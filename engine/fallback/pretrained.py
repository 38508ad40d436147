"""Reads a checkpoint into Transformers' model class, and leaves none of its weights random."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D

from engine.errors import EngineError
from engine.fallback.architecture import blamed_on_model
from engine.fallback.checkpoint import FallbackCheckpoint
from engine.loading.adapter import Adapter
from engine.loading.lora import Lora
from engine.loading.tensors import Tensors, wrong_shape
from engine.models.families import llama
from engine.models.sharding import ShardSlice

log = logging.getLogger(__name__)


def read_weights(checkpoint: FallbackCheckpoint, adapter: Adapter | None) -> dict[str, Tensor]:
    """Mapped into memory under their stored names, but for those that the adapter changes."""
    paths = checkpoint.weight_files()
    tensors = Tensors(paths)  # explains a file that is damaged, or that could run code
    weights = {name: tensor for path in paths for name, tensor in load_state_dict(path).items()}
    if not adapter:
        return weights
    if any(isinstance(module, Conv1D) for module in checkpoint.architecture.skeleton().modules()):
        raise adapter.refusal("a base model whose matrices are stored transposed")
    lora = Lora(adapter, tensors, llama.FAMILY)  # which only tells it how most layers are named
    return {
        name: lora.merge(name, tensor, tuple(map(ShardSlice.whole, tensor.shape)))
        for name, tensor in weights.items()
    }


def exact_dtype(weights: dict[str, Tensor]) -> torch.dtype:
    """The narrowest that holds every matrix as it is stored."""
    dtypes = {x.dtype for x in weights.values() if x.ndim > 1 and x.is_floating_point()}
    return dtypes.pop() if dtypes in ({torch.float16}, {torch.bfloat16}) else torch.float32


def load_model(
    checkpoint: FallbackCheckpoint, weights: dict[str, Tensor] | None, dtype: torch.dtype
) -> Any:
    """On the CPU. Transformers is given the tensors and not the folder, where it would also apply
    an adapter that lies beside them."""
    architecture = checkpoint.architecture
    if weights is None:  # random ones were asked for
        return architecture.build(dtype)
    with blamed_on_model(f"Loading {checkpoint.name}"), _quiet():
        model, report = architecture.model_class.from_pretrained(
            None,
            config=architecture.new_config(),
            state_dict=weights,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are in the report
        )
    if mismatched := sorted(report["mismatched_keys"]):
        name, stored, implied = mismatched[0]
        raise wrong_shape(f"{name} of {checkpoint.name}", stored, implied)
    unused = sorted(report["unexpected_keys"])
    needed = (name for name in report["missing_keys"] if not name.startswith(architecture.unused))
    if missing := sorted(needed):
        others = f" They hold {unused[0]}, which is not used." if unused else ""
        raise EngineError(
            f"The weights of {checkpoint.name} lack {len(missing)} of the model's tensors, such as "
            f"{missing[0]}.{others}"
        )
    if unused:
        log.warning("%d stored tensors are not used, such as %s.", len(unused), unused[0])
    if architecture.remote_code:  # Transformers would leave a buffer that it does not know blank
        for name, buffer in architecture.skeleton().named_non_persistent_buffers():
            model.get_buffer(name).copy_(buffer)
    return model.eval().requires_grad_(False)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Its own report would say that missing weights are made up, when they are refused."""
    verbosity = transformers.logging.get_verbosity()
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()
