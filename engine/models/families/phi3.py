"""Phi-3 and Phi-4: Llama with fused matrices, and RoPE that may cover only part of a head."""

from typing import Any

from engine.models.families import llama
from engine.models.spec import Family, Spec

MODULES = llama.MODULES | {
    **dict.fromkeys(("query", "key", "value"), "model.layers.{}.self_attn.qkv_proj"),
    **dict.fromkeys(("gate", "up"), "model.layers.{}.mlp.gate_up_proj"),
}


def _spec(config: Any) -> Spec:
    share = config.rope_parameters["partial_rotary_factor"]
    return llama.llama_like(config, windows=llama.windows(config), rotary_share=share)


FAMILY = Family(("Phi3ForCausalLM",), _spec, MODULES)
