"""A model's files, in a folder or on the Hub, and what can be known of it without its weights."""

import json
import logging
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from engine.errors import EngineError
from engine.models.families import FAMILIES

log = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"
CONFIG_FILES = ["config.json", "generation_config.json", INDEX]
ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # those that ignore the sequence's length


class Checkpoint:
    """Opening one fetches only its configs, and refuses what the engine cannot run."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.name = model
        self.folder, self.commit = self.fetch(model, revision, CONFIG_FILES)
        raw = self._read("config.json")
        if not raw:
            raise EngineError(f"{model} has no config.json, so it is not a Transformers model.")
        try:
            self._interpret(raw)
        except EngineError as error:
            raise EngineError(f"Cannot run {model}. {error}") from None

    @staticmethod
    def fetch(name: str, revision: str | None, patterns: list[str]) -> tuple[Path, str | None]:
        """The folder that holds these files of a model, and its commit if it is on the Hub.

        Unless `revision` is a commit, the first pattern names a file that must exist.
        """
        if (folder := Path(name).expanduser()).is_dir():
            return folder.absolute(), None
        if name.startswith(("/", ".", "~")) or name.count("/") > 1 or folder.exists():
            raise EngineError(f"There is no model folder at {folder.absolute()}.")
        from huggingface_hub import hf_hub_download, snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        try:
            with nullcontext() if patterns[0].endswith(".safetensors") else disable_progress_bars():
                if not re.fullmatch("[0-9a-f]{40}", revision or ""):
                    # A file's own commit: a mirror's record of the branch can name one it lacks.
                    first = hf_hub_download(name, patterns[0], revision=revision)
                    revision = Path(first).parent.name
                folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
        except (OSError, ValueError) as error:
            raise EngineError(
                f"{name} is not a folder, and fetching it from the Hub failed. Check its spelling "
                f"and revision; a gated model needs `hf auth login`. The Hub said: {error}"
            ) from None
        return folder, folder.name

    def weight_files(self) -> list[Path]:
        """Downloads the weights if they are on the Hub."""
        shards = self._read(INDEX).get("weight_map", {}).values()
        names = sorted(set(shards)) or ["model.safetensors"]
        if self.commit and not all((self.folder / name).exists() for name in names):
            self.fetch(self.name, self.commit, names)
        for name in names:
            if not (self.folder / name).is_file():
                raise EngineError(f"{self.name} has no {name}. Weights are read from safetensors.")
        return [self.folder / name for name in names]

    @property
    def eos_token_ids(self) -> set[int]:
        """From both configs: chat models often name their end of turn in only one."""
        found: set[Any] = set()
        for name in ("config.json", "generation_config.json"):
            ids = self._read(name).get("eos_token_id")
            found.update(ids if isinstance(ids, list) else [ids])
        return found - {None}

    def context_length(self, wanted: int | None) -> int:
        longest, rope = self.config.max_position_embeddings, self.config.rope_parameters
        if rope["rope_type"] == "yarn" and rope["factor"]:  # configs often state the unscaled one
            longest = max(longest, int(rope["original_max_position_embeddings"] * rope["factor"]))
        if wanted and wanted > longest:
            raise EngineError(f"max_model_len={wanted} is more than the {longest} of {self.name}.")
        return wanted or longest

    def resolve_dtype(self, dtype: str, device: str) -> str:
        """What `auto` means on a torch device."""
        import torch

        if dtype != "auto":
            return dtype
        if device == "cpu":
            return "float32"
        if self.config.dtype == torch.float16:
            return "float16"
        if torch.cuda.get_device_capability(device) >= (8, 0):
            return "bfloat16"
        log.warning("This GPU lacks bfloat16, so float16 is used. Rows that overflow are errors.")
        return "float16"

    def _interpret(self, raw: dict[str, Any]) -> None:
        from transformers import CONFIG_MAPPING  # imports torch

        kind = raw.get("model_type")
        if kind not in FAMILIES:
            raise EngineError(f"model_type={kind} is not supported, only {', '.join(FAMILIES)}.")
        self.family = FAMILIES[kind]
        if self.family.architecture not in (raw.get("architectures") or [self.family.architecture]):
            raise EngineError(f"It is a {raw['architectures'][0]}: no {self.family.architecture}.")
        if raw.get("quantization_config"):
            raise EngineError("Quantised checkpoints (quantization_config) are not supported.")
        rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        if (scaling := rope.get("rope_type", rope.get("type", "default"))) not in ROPE_TYPES:
            raise EngineError(f"RoPE type {scaling} is not supported: {', '.join(ROPE_TYPES)} are.")
        if (raw | rope).get("partial_rotary_factor") not in (None, 1):
            raise EngineError("partial_rotary_factor is not supported.")
        try:
            self.config = CONFIG_MAPPING[kind].from_dict(raw)
        except Exception as error:  # its validators raise many types
            raise EngineError(f"Transformers rejects its config.json: {error}") from None
        self.spec = self.family.spec(self.config)

    def _read(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise EngineError(f"{path} is not valid JSON: {error}") from None
