"""The architectures that run, by `model_type`. A new one is a short file and a line here."""

from engine.models.families import (
    chatglm,
    gemma3,
    glm,
    gpt2,
    gpt_bigcode,
    llama,
    llava_onevision,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
)

FAMILIES = {
    "chatglm": chatglm.FAMILY,
    "gemma3": gemma3.MULTIMODAL,
    "gemma3_text": gemma3.FAMILY,
    "glm": glm.FAMILY,
    "gpt2": gpt2.FAMILY,
    "gpt_bigcode": gpt_bigcode.FAMILY,
    "llama": llama.FAMILY,
    "llava_onevision": llava_onevision.FAMILY,
    "ministral": mistral.FAMILY,
    "mistral": mistral.FAMILY,
    "mixtral": mixtral.FAMILY,
    "phi3": phi3.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
}
