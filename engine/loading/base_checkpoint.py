"""What can be known of a model without its weights, whichever implementation runs it."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from engine.caches import CacheSpec
from engine.config import EngineConfig
from engine.errors import GGUF_ADVICE, EngineError
from engine.loading import files, sentence_transformers
from engine.loading.quantised.configs import CONFIG_KEYS, MODELOPT_FILE
from engine.loading.quantised.scheme import Scheme
from engine.models.sharding import ParallelConfig
from engine.models.spec import Raw
from engine.models.vision import Vision
from engine.pooling import PoolerSpec

log = logging.getLogger(__name__)

WEIGHTS = (  # in the order in which Transformers looks for them
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
OTHER_WEIGHTS = (".safetensors", ".pt", ".pth", ".ckpt", ".distcp")
MAIN_CONFIGS = ["config.json", "generation_config.json"]
OPTIONAL_CONFIGS = ["*processor_config.json", MODELOPT_FILE]
CONFIGS = MAIN_CONFIGS + OPTIONAL_CONFIGS
QUANTISED = (*CONFIG_KEYS, "quantization")  # the last is MLX's


class BaseCheckpoint(ABC):
    """Opening one fetches only its configs, and refuses what its implementation cannot run."""

    fetch = staticmethod(files.fetch)
    read_json = staticmethod(files.read_json)

    model_impl: str  # native, transformers or eager
    # Plain data. A checkpoint that is given it opens quickly, and without Transformers.
    model_config: Any
    vocab_size: int

    def __init__(self, model: str, revision: str | None, hf_overrides: Raw | None) -> None:
        """`hf_overrides` replaces keys of its config.json."""
        self.name = model
        self.hf_overrides = hf_overrides
        self.folder, self.commit = files.fetch(model, revision, MAIN_CONFIGS, OPTIONAL_CONFIGS)
        raw = files.read_json(self.folder / "config.json")
        if not raw:
            self._refuse_gguf()
            adapter = (self.folder / "adapter_config.json").exists()
            hint = " Give it as adapter, and its base as model." if adapter else ""
            raise EngineError(f"{model} has no config.json, so it is no Transformers model.{hint}")
        self.raw = raw | (hf_overrides or {})

    @property
    @abstractmethod
    def stored_itemsize(self) -> int:
        """The bytes of a weight on a CPU, unless `dtype` narrows it."""

    @abstractmethod
    def weights(self, parallel: ParallelConfig) -> int:
        """About how many this rank holds."""

    @abstractmethod
    def cache_specs(self, parallel: ParallelConfig) -> list[CacheSpec]:
        """One for each cache that this rank holds."""

    @abstractmethod
    def context_length(self, wanted: int | None) -> int: ...

    @abstractmethod
    def require_layout(self, tp: int, pp: int) -> None: ...

    @abstractmethod
    def name_layouts(self, wanted: Callable[[int, int], bool]) -> str:
        """The smallest few that work and are wanted."""

    @property
    def pooler(self) -> PoolerSpec | None:
        """None for a model that predicts tokens."""
        return self.model_config.pooler

    def usual_length(self, longest: int) -> int:
        """The context where none is asked for. An embedding model's files may name a shorter."""
        stated = self.pooler.longest if self.pooler else None
        return min(stated or longest, longest)

    def fetch_sentence_files(self) -> Path:
        """Returns the model's folder."""
        if self.commit:
            files.fetch(self.name, self.commit, sentence_transformers.FILES)
        return self.folder

    def scheme(self, quantization: str | None) -> Scheme | None:
        """How its weights are quantised under that key. None if they are not."""
        return None

    def quantised_weights(
        self, parallel: ParallelConfig, quantization: str | None
    ) -> tuple[int, int]:
        """How many of this rank's `weights` are quantised, and their bytes."""
        return 0, 0

    def adjust(self, config: EngineConfig) -> EngineConfig:
        """The settings with which an engine runs this model."""
        return config

    @property
    def short_context(self) -> int | None:
        """With `longrope`, the longest context that takes the short factors."""
        return None

    def image_processor(self) -> Vision | None:
        """None for a model that takes only text."""
        return None

    def vision_in_use(self, images: bool | None) -> Vision | None:
        """The design whose tower an engine loads, given `EngineConfig.images`."""
        if images is False:
            return None
        vision = self.image_processor()
        return vision if vision and (images or vision.tower_by_default) else None

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """Names the model in a refusal. Its cause has the bare reason."""
        try:
            yield
        except EngineError as error:
            raise type(error)(f"Cannot run {self.name}. {error}") from error

    def config_files(self) -> list[Path]:
        patterns = CONFIGS + sentence_transformers.FILES if self.pooler else CONFIGS
        return sorted(path for pattern in patterns for path in self.folder.glob(pattern))

    def list_files(self) -> set[str]:
        return files.list_files(self.name, self.folder, self.commit)

    def weights_name(self) -> str:
        """The file of weights, or the index of shards, that Transformers would load."""
        if named := self.raw.get("transformers_weights"):
            return named
        stored = self.list_files()
        for name in WEIGHTS:
            if name in stored:
                return name
        self._refuse_gguf()
        others = sorted(name for name in stored if name.endswith(OTHER_WEIGHTS))
        hint = f" {others[0]} is not read: save the model with save_pretrained." if others else ""
        where = f"{self.name}, as far as the cache knows it," if self.commit else self.name
        raise EngineError(f"{where} has no weights: none of {', '.join(WEIGHTS)}.{hint}")

    def weight_files(self) -> list[Path]:
        """Downloads the weights if they are on the Hub."""
        return files.weight_files(self.name, self.folder, self.commit, self.weights_name())

    @property
    def eos_token_ids(self) -> set[int]:
        """From every config: chat models often name their end of turn in only one."""
        model, generation = (files.read_json(self.folder / name) for name in MAIN_CONFIGS)
        found: set[Any] = set()
        for config in (model, model.get("text_config") or {}, generation):
            ids = config.get("eos_token_id")
            found.update(ids if isinstance(ids, list) else [ids])
        return found - {None}

    def resolve_dtype(
        self, dtype: str, device: str, capability: tuple[int, int] | None = None
    ) -> str:
        """What `auto` means on a torch device, or on a GPU elsewhere that has this capability."""
        if dtype != "auto":
            return dtype
        if device == "cpu":
            return "float32"
        if self.model_config.stored_dtype == "float16":
            return "float16"
        if not capability:
            import torch

            capability = torch.cuda.get_device_capability(device)
        if capability >= (8, 0):
            return "bfloat16"
        log.warning("This GPU lacks bfloat16, so float16 is used. Rows that overflow are errors.")
        return "float16"

    def _refuse_gguf(self) -> None:
        if stored := sorted(name for name in self.list_files() if name.endswith(".gguf")):
            raise EngineError(f"{self.name} holds {stored[0]}. {GGUF_ADVICE}")
