"""How an engine is set up, and what it turned out to be."""

from dataclasses import dataclass
from typing import Any, Literal

from engine.caches import CacheGroup, tokens_held, without_windows
from engine.pooling import Pooling, PoolingTask
from engine.sizes import cdiv

SPECULATION_MODES = ("auto", "off", "ngram")


@dataclass(frozen=True)
class Tuning:
    """Settings that trade speed for memory. None means planned for the device."""

    kernels: Literal["auto", "cpu", "amx", "triton", "reference"] = "auto"
    reproducible: bool = True
    memory_fraction: float | None = None
    kv_cache_gib: float | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    prefix_cache: bool = True
    autotune: bool | Literal["auto"] = "auto"  # auto gives it a small share of the job's time
    model_impl: Literal["auto", "native", "transformers", "eager"] = "auto"
    speculation: str = "auto"  # or off, ngram, or a draft model's folder or Hub id

    @property
    def draft_model(self) -> str | None:
        return None if self.speculation in SPECULATION_MODES else self.speculation

    def __post_init__(self) -> None:
        if not self.speculation:
            modes = ", ".join(SPECULATION_MODES)
            raise ValueError(f"speculation must be {modes}, or a draft model's folder or Hub id")
        if self.memory_fraction is not None and not 0 < self.memory_fraction <= 1:
            raise ValueError(f"memory_fraction must be in (0, 1], not {self.memory_fraction}")
        for name in ("kv_cache_gib", "max_num_batched_tokens", "max_num_seqs"):
            value = getattr(self, name)
            if value is not None and not 0 < value < float("inf"):
                raise ValueError(f"{name} must be above 0, not {value}")


@dataclass(frozen=True)
class EngineConfig:
    model: str  # a folder or a Hub id
    revision: str | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    dtype: str = "auto"  # or float32, float16, bfloat16
    max_model_len: int | None = None
    tuning: Tuning = Tuning()
    replicas: int = 1  # processes that divide this device's memory
    steps_in_flight: int | None = None
    graphs: bool = True  # where the device and the kernels allow them
    random_weights: bool = False  # then the model needs only its config.json
    adapter: str | None = None  # a PEFT LoRA adapter's folder or Hub id
    tp: int = 1
    pp: int = 1
    rank: int = 0  # of tp * pp processes. Rank 0 calls Engine.load, and the others Engine.follow
    rendezvous: str | None = None  # file://path on one node, or tcp://host:port of a TCPStore
    hf_overrides: dict[str, Any] | None = None  # replaces keys of the model's config.json
    expected_tokens: int = 0  # that this replica will compute, for `autotune`
    model_config: Any = None  # `Checkpoint.model_config`, if it is known already
    trust_remote_code: bool = False
    quantization: str | None = None  # fp8, int8 or weights_only; None follows the checkpoint
    kv_cache_dtype: str = "auto"  # or fp8
    images: bool | None = None  # whether to load a vision tower; None loads only LLaVA's
    # With a task, each request gives one vector and no tokens. A `model_config` has settled both.
    task: PoolingTask | None = None
    pooling: Pooling = Pooling()
    draft_model_config: Any = None  # as `model_config`, of `tuning.draft_model`
    reserved_bytes: int = 0  # of this engine's share of memory, for its draft model

    @property
    def speculation(self) -> str:
        return self.tuning.speculation


@dataclass(frozen=True)
class Limits:
    """What the scheduler must stay within, and the memory behind it."""

    block_size: int
    num_slabs: int  # of the cache's memory; see CacheGroup
    max_idle_slabs: int  # unused prefixes kept while untouched memory remains
    max_num_batched_tokens: int
    max_num_seqs: int
    max_model_len: int
    vocab_size: int
    steps_in_flight: int
    prefix_cache: bool
    cache_groups: tuple[CacheGroup, ...] = ()  # of all stages
    slab_bytes: int = 0
    weight_bytes: int = 0
    stages: int = 1
    sees_images: bool = False
    pools: bool = False
    whole_prompts: bool = False  # each is computed in one chunk

    @property
    def blocks_per_sequence(self) -> int:
        return cdiv(self.max_model_len, self.block_size)

    @property
    def cache_tokens(self) -> int:
        groups = without_windows(self.cache_groups) if self.whole_prompts else self.cache_groups
        return tokens_held(groups, self.num_slabs, self.block_size, self.max_model_len)

    # The first released names. With one cache group, a slab is a block.

    @property
    def num_blocks(self) -> int:
        return self.num_slabs

    @property
    def max_idle_blocks(self) -> int:
        return self.max_idle_slabs

    @property
    def block_bytes(self) -> int:
        return self.slab_bytes


@dataclass(frozen=True)
class Numerics:
    """Everything besides the request on which a result's bits depend."""

    dtype: str
    kernels: str
    kernels_version: str
    device: str  # a GPU's model, or an instruction set
    reproducible: bool
    tp: int = 1
