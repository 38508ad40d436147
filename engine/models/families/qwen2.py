"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from typing import Any

from engine.models.families.llama import MODULES, llama_like, windows
from engine.models.spec import Family, Spec


def _spec(config: Any) -> Spec:
    return llama_like(config, qkv_bias=True, windows=windows(config))


FAMILY = Family(("Qwen2ForCausalLM",), _spec, MODULES)
