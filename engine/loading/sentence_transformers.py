"""What the sentence-transformers files beside a model say of its embeddings."""

import json
from pathlib import Path
from typing import Any

from engine.errors import EngineError
from engine.loading.files import read_json
from engine.pooling import Dense, PoolerSpec, Pooling, PoolingType

FILES = [
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("tokenizer_config.json", "*_Pooling/*", "*_Dense/*"),
]
TYPES: dict[str, PoolingType] = {
    **dict.fromkeys(("cls", "cls_token"), "cls"),
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    **dict.fromkeys(("max", "max_tokens"), "max"),
    "lasttoken": "last",
}
ACTIVATIONS: dict[str, Any] = {"Identity": None, "Tanh": "tanh", "ReLU": "relu"}
NO_LIMIT = 1 << 24  # a tokenizer that has none states a huge one


class SentenceFiles:
    """A model may have none of them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._modules = _read_modules(folder / "modules.json")
        self._transformer = read_json(folder / "sentence_bert_config.json")

    @property
    def text_rules(self) -> dict[str, Any]:
        """Those fields of a `PoolerSpec` that hold for a classifier too."""
        stated = read_json(self._folder / "tokenizer_config.json").get("model_max_length")
        longest = self._transformer.get("max_seq_length") or stated or NO_LIMIT
        return {
            "longest": int(longest) if longest < NO_LIMIT else None,
            "truncates": bool(self._modules),
            "lower_case": bool(self._transformer.get("do_lower_case")),
        }

    def embedder(self, wanted: Pooling, hidden_size: int, usual_type: PoolingType) -> PoolerSpec:
        kinds = [kind for kind, _ in self._modules]
        paths = [path for kind, path in self._modules if kind == "Dense"]
        normalizes = "Normalize" in kinds
        known = ["Transformer", "Pooling"] + ["Dense"] * len(paths)
        if normalizes:
            known.append("Normalize")
        if kinds and (kinds != known or self._modules[0][1]):
            raise EngineError(
                f"Its modules.json has {', '.join(kinds)}. Only a Transformer in the model's own "
                "folder, Pooling, and then any Dense layers and Normalize are supported."
            )
        stored = self._module_config(self._modules[1][1]) if kinds else {}
        layers = tuple(map(self._dense, paths))
        width = layers[-1].outputs if layers else hidden_size
        if (wanted.dimensions or 0) > width:
            raise EngineError(f"pooling.dimensions={wanted.dimensions} is more than its {width}.")
        prompt = self._prompt(wanted.prompt_name)
        if prompt and not stored.get("include_prompt", True):
            raise EngineError("Its pooling leaves out the prompt, which is not supported.")
        return PoolerSpec(
            type=wanted.type or (_pooling_type(stored) if kinds else usual_type),
            layers=layers,
            dimensions=wanted.dimensions,
            normalize=normalizes if wanted.normalize is None else wanted.normalize,
            prompt=prompt,
            **self.text_rules,
        )

    def _module_config(self, path: str) -> dict[str, Any]:
        config = read_json(self._folder / path / "config.json")
        if not config:
            raise EngineError(f"It lacks {path}/config.json, which its modules.json names.")
        return config

    def _dense(self, path: str) -> Dense:
        config = self._module_config(path)
        name = config.get("activation_function", "Tanh").rpartition(".")[2]
        if name not in ACTIVATIONS or config.get("use_residual"):
            raise EngineError(
                f"{path} is not supported: a Dense layer may have no residual, and only one of "
                f"the activations {', '.join(ACTIVATIONS)}."
            )
        sizes = config["out_features"], config["in_features"]
        return Dense("linear", *sizes, config.get("bias", True), ACTIVATIONS[name], path)

    def _prompt(self, name: str | None) -> str:
        settings = read_json(self._folder / "config_sentence_transformers.json")
        prompts = settings.get("prompts") or {}
        name = name or settings.get("default_prompt_name")
        if name and name not in prompts:
            raise EngineError(
                f"pooling.prompt_name={name} is none of its prompts, {sorted(prompts)}. "
                "Write your own into prompt.template."
            )
        return prompts.get(name) or ""


def _read_modules(path: Path) -> list[tuple[str, str]]:
    """Each one's kind and folder."""
    if not path.exists():
        return []
    try:
        modules = json.loads(path.read_bytes())
        return [(module["type"].rpartition(".")[2], module["path"]) for module in modules]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise EngineError(f"{path} is no JSON list of modules with a type and a path.") from None


def _pooling_type(config: dict[str, Any]) -> PoolingType:
    """Older files have a flag for each mode."""
    prefix = "pooling_mode_"
    flags = [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]
    named = config.get("pooling_mode") or flags
    modes = [named] if isinstance(named, str) else named
    if len(modes) != 1 or modes[0] not in TYPES:
        raise EngineError(
            f"Its pooling, {' with '.join(modes) or 'none'}, is not supported. To pool otherwise "
            "than it was trained to, set pooling.type."
        )
    return TYPES[modes[0]]
