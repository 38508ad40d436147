"""Qwen3-MoE: Qwen3 with experts, in all layers or in some."""

from typing import Any

from engine.models.families import qwen3
from engine.models.spec import Experts, Family, Spec

MODULES = qwen3.MODULES | {
    "router": "model.layers.{}.mlp.gate",
    "expert_gate": "model.layers.{}.mlp.experts.{}.gate_proj",
    "expert_up": "model.layers.{}.mlp.experts.{}.up_proj",
    "expert_down": "model.layers.{}.mlp.experts.{}.down_proj",
}


def _spec(config: Any) -> Spec:
    between = (i for i in range(config.num_hidden_layers) if (i + 1) % config.decoder_sparse_step)
    experts = Experts(
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        renormalise=config.norm_topk_prob,
        dense_layers=frozenset((*config.mlp_only_layers, *between)),
    )
    return qwen3.qwen3_like(config, experts=experts if experts.count else None)


FAMILY = Family(("Qwen3MoeForCausalLM",), _spec, MODULES)
