"""ChatGLM3 as its authors published it: GLM under other names. Its own code is never run."""

from engine.errors import EngineError
from engine.models.families import glm
from engine.models.spec import Family, Raw, require

LAYER = "transformer.encoder.layers.{}."
MODULES = {
    "embedding": "transformer.embedding.word_embeddings",
    "attention_norm": LAYER + "input_layernorm",
    **dict.fromkeys(("query", "key", "value"), LAYER + "self_attention.query_key_value"),
    "attention_out": LAYER + "self_attention.dense",
    "mlp_norm": LAYER + "post_attention_layernorm",
    **dict.fromkeys(("gate", "up"), LAYER + "mlp.dense_h_to_4h"),
    "down": LAYER + "mlp.dense_4h_to_h",
    "final_norm": "transformer.encoder.final_layernorm",
    "head": "transformer.output_layer",
}
KEYS = {
    "vocab_size": "padded_vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "ffn_hidden_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "multi_query_group_num",
    "head_dim": "kv_channels",
    "max_position_embeddings": "seq_length",
    "rms_norm_eps": "layernorm_epsilon",
    "attention_bias": "add_qkv_bias",
}


def _text_config(raw: Raw) -> Raw:
    if missing := {*KEYS.values(), "multi_query_attention"} - raw.keys():
        raise EngineError(f"It lacks {min(missing)}, so it is older than ChatGLM2.")
    require(raw, multi_query_attention=True, add_bias_linear=False, vision_config=None)
    require(raw, rmsnorm=True, post_layer_norm=True, apply_residual_connection_post_layernorm=False)
    require(raw, quantization_bit=0, pre_seq_len=None)
    return {ours: raw[theirs] for ours, theirs in KEYS.items()} | {
        "model_type": "glm",
        "dtype": raw.get("dtype") or raw.get("torch_dtype"),
        "rope_theta": 10_000.0 * raw.get("rope_ratio", 1),
        "pad_token_id": None,
        "eos_token_id": raw.get("eos_token_id"),
    }


ARCHITECTURES = ("ChatGLMModel", "ChatGLMForConditionalGeneration")
FAMILY = Family(ARCHITECTURES, glm.FAMILY.spec, MODULES, _text_config)
