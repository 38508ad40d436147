"""Qwen3: Llama with a norm on each query and key head."""

from typing import Any

from engine.models.families.llama import MODULES, llama_like
from engine.models.spec import Family, Spec

NORMS = {
    "query_norm": "model.layers.{}.self_attn.q_norm",
    "key_norm": "model.layers.{}.self_attn.k_norm",
}


def _spec(config: Any) -> Spec:
    bias = config.attention_bias
    return llama_like(config, qk_norm=True, qkv_bias=bias, attention_out_bias=bias)


FAMILY = Family("Qwen3ForCausalLM", _spec, MODULES | NORMS)
