"""A checkpoint that Transformers' own model code runs."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from engine.caches import CacheSpec, KvCache
from engine.config import EngineConfig
from engine.errors import EngineError
from engine.loading.base_checkpoint import QUANTISED, BaseCheckpoint
from engine.loading.light_transformers import import_transformers
from engine.loading.quantised.configs import MODELOPT_FILE
from engine.models.sharding import ParallelConfig
from engine.pooling import PoolerSpec

if TYPE_CHECKING:
    from engine.fallback.architecture import Architecture

DEFAULT_CONTEXT = 8192  # of a model that states no limit, such as Mamba


class AttentionCall(NamedTuple):
    cache: KvCache
    soft_cap: float
    sinks: bool


class Matmul(NamedTuple):
    outputs: int
    inputs: int
    bias: bool
    experts: int = 0  # if it is a stack of them


@dataclass(frozen=True)
class Trace:
    """What a forward pass asks of our kernels."""

    attention_calls: tuple[AttentionCall, ...]  # in order
    matmuls: tuple[Matmul, ...]
    chosen_experts: int  # for each token
    hidden_size: int


@dataclass(frozen=True)
class FallbackConfig:
    """Plain data, as `ModelConfig` is."""

    vocab_size: int
    longest_context: int | None
    stored_dtype: str
    weights: int
    remote_code: bool
    trace: Trace | None  # None under `eager`
    pooler: PoolerSpec | None = None
    usable_positions: int | None = None  # if fewer than `longest_context`


class FallbackCheckpoint(BaseCheckpoint):
    model_config: FallbackConfig

    def __init__(self, config: EngineConfig, model_impl: str) -> None:
        super().__init__(config.model, config.revision, config.hf_overrides)
        self.model_impl = model_impl
        self._trust_remote_code = config.trust_remote_code
        with self.refusing():
            self._refuse_quantisation(config)
            self.model_config = config.model_config or self._describe()
        self.vocab_size = self.model_config.vocab_size

    @functools.cached_property
    def architecture(self) -> "Architecture":
        import_transformers(needs_torch=True)
        if self._trust_remote_code and "auto_map" in self.raw:
            self.fetch(self.name, self.commit, ["*.py"])
        return self._architecture_class()(self.folder, self.raw, self._trust_remote_code)

    @property
    def stored_itemsize(self) -> int:
        """Our matmuls widen 16-bit weights as they go, but torch's do not."""
        is_narrow = self.model_config.stored_dtype in ("float16", "bfloat16")
        return 2 if is_narrow and self.model_impl == "transformers" else 4

    def weights(self, parallel: ParallelConfig) -> int:
        return self.model_config.weights

    def cache_specs(self, parallel: ParallelConfig) -> list[CacheSpec]:
        trace = self.model_config.trace
        return [call.cache for call in trace.attention_calls] if trace else []

    def context_length(self, wanted: int | None) -> int:
        longest = self.model_config.longest_context
        if wanted and longest and wanted > longest:
            raise EngineError(
                f"max_model_len={wanted} is more than the {longest} of {self.name} under "
                f"engine.model_impl={self.model_impl}."
            )
        length = wanted or self.usual_length(longest or DEFAULT_CONTEXT)
        # Lowered and not refused, so that a run which asked for its config's figure still resumes.
        return min(length, self.model_config.usable_positions or length)

    def require_layout(self, tp: int, pp: int) -> None:
        if tp * pp > 1:
            raise EngineError(
                f"tp={tp} pp={pp} cannot work: engine.model_impl={self.model_impl} holds the whole "
                f"of {self.name} on one device. Set tp=1 pp=1, and use dp for more devices."
            )

    def name_layouts(self, wanted: Callable[[int, int], bool]) -> str:
        return "tp=1 pp=1" if wanted(1, 1) else ""

    def adjust(self, config: EngineConfig) -> EngineConfig:
        if self.model_impl != "eager":
            return config
        tuning = dataclasses.replace(config.tuning, max_num_seqs=1)
        return dataclasses.replace(config, tuning=tuning, steps_in_flight=1)

    def config_files(self) -> list[Path]:
        """A model's own code decides its results as much as its config does."""
        code = sorted(self.folder.glob("*.py")) if self.model_config.remote_code else []
        return super().config_files() + code

    def _architecture_class(self) -> "type[Architecture]":
        from engine.fallback.architecture import Architecture

        return Architecture

    def _describe(self) -> FallbackConfig:
        architecture = self.architecture
        from engine.fallback.architecture import usable_positions
        from engine.fallback.trial import trace_and_compare

        skeleton = architecture.skeleton()
        weights = skeleton.num_parameters()
        trace = None
        if self.model_impl == "transformers":
            trace = trace_and_compare(skeleton, architecture.vocab_size)
        return FallbackConfig(
            vocab_size=architecture.vocab_size,
            longest_context=architecture.longest_context,
            stored_dtype=architecture.stored_dtype,
            weights=weights,
            remote_code=architecture.remote_code,
            trace=trace,
            usable_positions=usable_positions(skeleton),
        )

    def _refuse_quantisation(self, config: EngineConfig) -> None:
        settings = (self.raw, self.raw.get("text_config") or {})
        is_quantised = any(part.get(key) for part in settings for key in QUANTISED)
        if is_quantised or (self.folder / MODELOPT_FILE).exists():
            raise EngineError(
                "Its weights are quantised (quantization_config), which only "
                "engine.model_impl=native reads. Use a 16-bit checkpoint of it."
            )
        if config.quantization:
            raise EngineError(f"quantization={config.quantization} needs engine.model_impl=native.")
        if config.kv_cache_dtype != "auto":
            raise EngineError(
                f"kv_cache_dtype={config.kv_cache_dtype} needs engine.model_impl=native."
            )
