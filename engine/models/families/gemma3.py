"""Gemma 3: four norms in a layer, and local layers between global ones. Text only."""

import dataclasses
from functools import partial
from typing import Any

from engine.models.families import qwen3
from engine.models.spec import Family, Spec, nested_text_config, require

MODULES = qwen3.MODULES | {
    "attention_out_norm": "model.layers.{}.post_attention_layernorm",
    "mlp_norm": "model.layers.{}.pre_feedforward_layernorm",
    "mlp_out_norm": "model.layers.{}.post_feedforward_layernorm",
}


def _spec(config: Any) -> Spec:
    require(
        config.to_dict(),
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
        use_bidirectional_attention=False,
    )
    return qwen3.qwen3_like(
        config,
        norm="rms_plus_one",
        output_norms=True,
        embedding_scale=config.hidden_size**0.5,
        attention_scales=(config.query_pre_attn_scalar**-0.5,) * config.num_hidden_layers,
    )


FAMILY = Family(("Gemma3ForCausalLM",), _spec, MODULES)
MULTIMODAL = dataclasses.replace(
    FAMILY,
    architectures=("Gemma3ForConditionalGeneration",),
    text_config=partial(nested_text_config, model_type="gemma3_text"),
    unused=("vision_tower.", "multi_modal_projector."),
)
