"""The names of tensors, apart from how a model was saved."""

import re
from collections.abc import Iterable

# A trainer that saves a wrapped model leaves these in the names, at any depth.
TRAINING_WRAPPERS = {
    "module",  # DistributedDataParallel, DeepSpeed
    "_orig_mod",  # torch.compile
    "_fsdp_wrapped_module",  # FSDP
    "_fpw_module",  # FSDP's first releases
    "_orig_module",  # FSDP on XLA
    "_checkpoint_wrapped_module",  # activation checkpointing
    "_forward_module",  # Lightning
    "_original_module",  # Lightning Fabric
    "_module",  # Opacus
    "pretrained_model",  # TRL's model with a value head
    "base_layer",  # PEFT
    "default",  # PEFT's name for an adapter
}
# What wraps a model differs between releases of Transformers and PEFT, and says nothing.
MODEL_WRAPPERS = re.compile(
    r"^((base_model|model|language_model|transformer|bert|roberta)\.)+|vision_model\."
)
RENAMED = {  # modules that Transformers 5 and the Hub name differently
    ".block_sparse_moe.": ".mlp.",  # Mixtral
    "vision_embedder.": "embed_vision.",  # Gemma 4 Unified
    ".multimodal_embedder.": ".",
    "LayerNorm.gamma": "LayerNorm.weight",  # the first BERTs
    "LayerNorm.beta": "LayerNorm.bias",
}


def unwrapped(name: str) -> str:
    """A tensor's name as it was before a trainer wrapped the model."""
    return ".".join(part for part in name.split(".") if part not in TRAINING_WRAPPERS)


def peft_path(name: str) -> str:
    """As the patterns in an adapter's config know it."""
    return unwrapped(name).removeprefix("base_model.model.")


def layer_of(name: str, layer_prefix: str) -> int | None:
    """The number of the layer that a bare name lies in."""
    prefix = bare(layer_prefix)
    return int(name.removeprefix(prefix).partition(".")[0]) if name.startswith(prefix) else None


def has_part(name: str, parts: Iterable[str]) -> bool:
    """A part that starts with a dot can also be the start of the name."""
    return any(part in f".{name}" for part in parts)


def bare(name: str) -> str:
    """The part of a tensor's name that stays the same, however the model was saved."""
    name = name.replace("language_model.model.blocks.", "language_model.model.layers.")  # Kimi K2.5
    name = MODEL_WRAPPERS.sub("", unwrapped(name))
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    return name
