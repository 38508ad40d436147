"""A PEFT LoRA adapter's files, and what can be known of it without its weights."""

import re
from pathlib import Path

from engine.errors import EngineError
from engine.models.files import fetch, read_json, weight_files

CONFIG = "adapter_config.json"
# Those that are honoured, or that say only how it was trained and where it has tensors. Any other
# that is set is refused, so that a feature of a later PEFT cannot be ignored.
UNDERSTOOD = {
    *("r", "lora_alpha", "alpha_pattern", "rank_pattern", "use_rslora", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "task_type"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "eva_config"),
}
# Other ways to start an adapter also change the base weights.
PLAIN: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


class Adapter:
    """Opening one fetches only its config, and refuses what cannot be merged."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.folder, self.commit = fetch(name, revision, [CONFIG])
        self._config = read_json(self.folder / CONFIG)
        if "peft_type" not in self._config:
            raise EngineError(f"{name} has no {CONFIG} with a peft_type: it is no PEFT adapter.")
        for key, value in sorted(self._config.items(), key=lambda item: item[0] not in PLAIN):
            if value and key not in UNDERSTOOD and value not in PLAIN.get(key, ()):
                raise self.refusal(f"{key}={value}")

    def config_files(self) -> list[Path]:
        return [self.folder / CONFIG]

    def weight_files(self) -> list[Path]:
        """Downloads them if they are on the Hub."""
        names = ("adapter_model.safetensors", "adapter_model.bin")
        return weight_files(self.name, self.folder, self.commit, names)

    def scale(self, module: str, rank: int) -> float:
        patterns = self._config.get("alpha_pattern") or {}
        own = (a for pattern, a in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(own, self._config.get("lora_alpha", 8))
        return alpha / (rank**0.5 if self._config.get("use_rslora") else rank)

    def refusal(self, feature: str) -> EngineError:
        return EngineError(
            f"The adapter {self.name} has {feature}, which is not supported. Merge it with PEFT's "
            "merge_and_unload, and give the result as model."
        )
