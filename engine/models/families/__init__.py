"""The architectures that run, by `model_type`. A new one is a short file and a line here."""

from engine.models.families import llama, qwen2, qwen3

FAMILIES = {"llama": llama.FAMILY, "qwen2": qwen2.FAMILY, "qwen3": qwen3.FAMILY}
