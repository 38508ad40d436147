"""Finds the class that Transformers generates with for a config.json, or says why there is none."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from engine.errors import NO_HEAD, EngineError
from engine.models.model_config import dtype_of, ropes_of, yarn_context
from engine.models.spec import Raw, architecture_of

# For each model_type, the names of its classes that predict tokens. The first is preferred.
GENERATORS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
OWN_CODE = "It has code of its own. If you trust that code, set trust_remote_code=true."


class Architecture:
    auto_class = "AutoModelForCausalLM"
    unused: tuple[str, ...] = ()  # how the names start of tensors that may be missing

    def __init__(self, folder: Path, raw: Raw, trust_remote_code: bool) -> None:
        self._folder = folder
        self._own_classes = raw.get("auto_map") or {}
        self.remote_code = trust_remote_code and self.auto_class in self._own_classes
        if raw.get("is_encoder_decoder"):
            raise EngineError("It is an encoder-decoder model, and only decoders are supported.")
        name = self._remote_name(raw) if self.remote_code else self._builtin_name(raw)
        with blamed_on_model("Reading its config.json and code"):
            self.model_class = self._load_class(name)
            config_class = self._config_class(raw)
            config = config_class.from_dict(config_class._decode_special_floats(raw))
        self.stored_dtype = dtype_of(config)
        # Of a multimodal checkpoint, some classes are the language model alone.
        text_class = config.sub_configs.get("text_config")
        is_text_only = text_class and self.model_class.config_class is text_class
        self._config = config.get_text_config() if is_text_only else config
        self._text_config = config.get_text_config()

    @property
    def vocab_size(self) -> int:
        """Of its logits."""
        config = self._text_config
        return getattr(config, "unpadded_vocab_size", None) or config.vocab_size

    @property
    def longest_context(self) -> int | None:
        limits = [getattr(self._text_config, key, None) for key in CONTEXT_KEYS]
        longest = next((limit for limit in limits if limit and limit > 0), None)
        for rope in ropes_of(self._text_config).values():
            if not isinstance(rope, dict):
                continue
            # Beyond its original context, the longest row would rescale all of its batch.
            if rope.get("rope_type") == "longrope":
                return rope["original_max_position_embeddings"]
            if scaled := yarn_context(rope):
                longest = max(longest or 0, scaled)
        return longest

    def new_config(self) -> Any:
        """A model changes the config that it is built from."""
        return copy.deepcopy(self._config)

    def build(self, dtype: torch.dtype) -> Any:
        """With random weights."""
        with blamed_on_model("Building it"):
            return self.model_class._from_config(self.new_config(), dtype=dtype).eval()

    def skeleton(self) -> Any:
        """The model with its parameters on the meta device, where they take no memory.

        Transformers' own models can work out their buffers later. Others may do so only here.
        """
        hook: Any = nn.modules.module.register_module_parameter_registration_hook
        with hook(_to_meta) if self.remote_code else torch.device("meta"):
            return self.build(torch.float32)

    def _remote_name(self, raw: Raw) -> str:
        reference = self._own_classes[self.auto_class]
        _require_among(raw, [reference.rpartition(".")[2]], "")
        return reference

    def _builtin_name(self, raw: Raw) -> str:
        kind = raw.get("model_type")
        names = [table[kind] for table in GENERATORS if kind in table]
        names = names or _classes_of_text_type(raw)
        trust = OWN_CODE if self.auto_class in self._own_classes else ""
        if not names and kind in transformers.CONFIG_MAPPING:
            raise EngineError(trust or f"model_type={kind} is no causal language model. {NO_HEAD}")
        if not names:
            upgrade = "A later release of it may: pip install --upgrade transformers."
            raise EngineError(
                f"Transformers {transformers.__version__} does not know model_type={kind}. "
                + (trust or upgrade)
            )
        # Some types borrow another's class, and their configs still name the class they once had.
        borrows = getattr(transformers, names[0]).config_class.model_type != kind
        if not (borrows and architecture_of(raw).endswith("ForCausalLM")):
            _require_among(raw, names, trust)
        return names[0]

    def _load_class(self, name: str) -> Any:
        if self.remote_code:
            return get_class_from_dynamic_module(name, self._folder)
        return getattr(transformers, name)

    def _config_class(self, raw: Raw) -> Any:
        if self.remote_code and "AutoConfig" in self._own_classes:
            return self._load_class(self._own_classes["AutoConfig"])
        if raw.get("model_type") in transformers.CONFIG_MAPPING:
            return transformers.CONFIG_MAPPING[raw["model_type"]]
        return self.model_class.config_class


def usable_positions(model: nn.Module) -> int | None:
    """Of a model that numbers its positions from after the padding's row, as RoBERTa and MPNet do.
    Its config counts the rows before that too."""
    for name, table in model.named_modules():
        padding = getattr(table, "padding_idx", None)
        if name.endswith("embeddings.position_embeddings") and padding is not None:
            return table.weight.shape[0] - padding - 1
    return None


@contextlib.contextmanager
def blamed_on_model(action: str) -> Iterator[None]:
    """Model code raises any type, and a restart would mend none of it."""
    try:
        yield
    except (EngineError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        where = f"Transformers {transformers.__version__}"
        raise EngineError(f"{action} failed in {where}: {describe_error(error)}") from error


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}."


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)


def _classes_of_text_type(raw: Raw) -> list[str]:
    """A language model that was saved apart from its tower can have a type that no table lists."""
    causal = set(raw.get("architectures") or ()) & set(GENERATORS[0].values())
    kind = raw.get("model_type")
    return [name for name in causal if getattr(transformers, name).config_class.model_type == kind]


def _require_among(raw: Raw, classes: list[str], hint: str) -> None:
    named = raw.get("architectures")
    known = {name.casefold() for name in classes}  # MPTForCausalLM became MptForCausalLM
    if named and known.isdisjoint(name.casefold() for name in named):
        raise EngineError(
            f"Its architecture is {named[0]}, but with model_type={raw.get('model_type')} only "
            f"{' or '.join(dict.fromkeys(classes))} is supported. {hint or NO_HEAD}"
        )
