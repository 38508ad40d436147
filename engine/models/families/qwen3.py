"""Qwen3: Llama with a norm on each query and key head."""

from typing import Any

from engine.models.families import llama
from engine.models.spec import Family, Spec

MODULES = llama.MODULES | {
    "query_norm": "model.layers.{}.self_attn.q_norm",
    "key_norm": "model.layers.{}.self_attn.k_norm",
}


def qwen3_like(config: Any, **differences: Any) -> Spec:
    return llama.llama_like(
        config,
        qk_norm=True,
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        windows=llama.windows(config),
        **differences,
    )


FAMILY = Family(("Qwen3ForCausalLM",), qwen3_like, MODULES)
