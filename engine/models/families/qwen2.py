"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from engine.models.families.llama import MODULES, llama_like
from engine.models.spec import Family

FAMILY = Family("Qwen2ForCausalLM", lambda config: llama_like(config, qkv_bias=True), MODULES)
