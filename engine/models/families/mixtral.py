"""Mixtral: Mistral with experts."""

from typing import Any

from engine.models.families import llama
from engine.models.spec import Experts, Family, Spec

MODULES = llama.MODULES | {
    "router": "model.layers.{}.block_sparse_moe.gate",
    "expert_gate": "model.layers.{}.block_sparse_moe.experts.{}.w1",
    "expert_up": "model.layers.{}.block_sparse_moe.experts.{}.w3",
    "expert_down": "model.layers.{}.block_sparse_moe.experts.{}.w2",
}


def _spec(config: Any) -> Spec:
    count, chosen = config.num_local_experts, config.num_experts_per_tok
    experts = Experts(count, chosen, config.intermediate_size, renormalise=True)
    return llama.llama_like(config, windows=llama.windows(config), experts=experts)


FAMILY = Family(("MixtralForCausalLM",), _spec, MODULES)
