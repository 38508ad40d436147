"""Whether a model fits a device, and in which layouts, before any weight is read."""

import functools

from engine.caches import Heads, tokens_held, without_windows
from engine.config import EngineConfig
from engine.errors import EngineError
from engine.execution.memory import memory_fraction, reserved_in_words
from engine.execution.slabs import SlabPlan
from engine.loading.base_checkpoint import BaseCheckpoint
from engine.machine import GIB, gib
from engine.models.sharding import ParallelConfig
from engine.models.vision.tower import empty_tower

STEP_BYTES = 2 * GIB  # a guess, for activations, graphs and CUDA; a worker measures its own
USEFUL_TOKENS = 4096  # in the cache of a layout that is suggested


class MemoryEstimate:
    def __init__(
        self,
        checkpoint: BaseCheckpoint,
        config: EngineConfig,
        total: float,
        free: float | None = None,
    ) -> None:
        """`total` is the memory of one GPU, or of the host."""
        self._checkpoint = checkpoint
        self._config = config
        self._total = total
        self._free = total if free is None else free
        self._allowed = total * (1 if config.tuning.kv_cache_gib else memory_fraction(config))
        share = self._allowed / config.replicas - config.reserved_bytes
        self._room = min(self._free / config.replicas, share)
        wide = config.dtype == "float32"
        self._weight_size = self._cache_size = 4 if wide else 2
        if config.device == "cpu":  # weights stay as stored, and the cache is at most float32
            stored = 4 if config.adapter else checkpoint.stored_itemsize
            self._weight_size = stored if wide or config.dtype == "auto" else 2
            self._cache_size = 4
        if config.kv_cache_dtype == "fp8":
            self._cache_size = 1

    def weight_bytes(self, tp: int, pp: int) -> int:
        """On the rank that has the most."""
        checkpoint = self._checkpoint
        sizes = []
        for stage in _stages(tp, pp):
            tower = self._tower if stage.first else 0
            quantised, their_bytes = checkpoint.quantised_weights(stage, self._config.quantization)
            plain = checkpoint.weights(stage) + tower - quantised
            sizes.append(plain * self._weight_size + their_bytes)
        return max(sizes)

    @property
    def step_bytes(self) -> int:
        return STEP_BYTES if self._config.device == "cuda" else 0

    def spare_bytes(self, tp: int, pp: int) -> float:
        """What the weights and the steps leave for a cache. It is negative if they do not fit."""
        return self._room - self.weight_bytes(tp, pp) - self.step_bytes

    def cache_tokens(self, tp: int, pp: int) -> int:
        """In rows of the longest length. With windows or states, shorter rows add up to fewer."""
        config = self._config
        left = self.spare_bytes(tp, pp)
        if config.tuning.kv_cache_gib:
            wanted = config.tuning.kv_cache_gib * GIB
            left = wanted if wanted <= left else 0
        if left <= 0:
            return 0
        stages = [self._checkpoint.cache_specs(stage) for stage in _stages(tp, pp)]
        plan = SlabPlan(stages, self._kv_entry_bytes)
        slabs = int(left) // max(1, *map(plan.slab_bytes, stages))
        pooler = self._checkpoint.pooler
        groups = without_windows(plan.groups) if pooler and pooler.whole_prompts else plan.groups
        return tokens_held(groups, slabs, block_size=1, longest=self._max_model_len)

    def layouts(self, tokens: int = 0) -> str:
        """The smallest few whose cache holds a row of this length."""
        least = max(tokens, USEFUL_TOKENS)
        return self._checkpoint.name_layouts(lambda tp, pp: self.cache_tokens(tp, pp) >= least)

    def require_weights(self) -> None:
        tp = self._config.tp
        pp = self._config.pp
        processes = self._config.replicas
        weights = self.weight_bytes(tp, pp)
        draft = reserved_in_words(self._config)
        each = weights + self._config.reserved_bytes
        if self._config.device == "cpu" and each * processes >= self._total:
            raise EngineError(
                f"The model does not fit: the weights of {processes} processes take "
                f"{gib(weights * processes)}, and this job has {gib(self._total)} here. Lower dp, "
                f"or ask for more memory.{draft}"
            )
        if self._config.device == "cuda" and weights >= self._room:
            raise EngineError(
                f"The model does not fit: its weights take {gib(weights)} of a GPU at tp={tp} "
                f"pp={pp}. The GPU has {gib(self._total)}, of which {gib(self._free)} is free and "
                f"engine.memory_fraction allows {gib(self._allowed)}. These would fit: "
                f"{self.layouts() or 'none'}.{draft}"
            )

    def _kv_entry_bytes(self, heads: Heads) -> int:
        """Of one token in one layer. A latent cache has no separate values."""
        parts = 1 if heads.latent else 2
        return parts * heads.kv * heads.dim * self._cache_size

    @functools.cached_property
    def _max_model_len(self) -> int:
        return self._checkpoint.context_length(self._config.max_model_len)

    @functools.cached_property
    def _tower(self) -> int:
        vision = self._checkpoint.vision_in_use(self._config.images)
        return empty_tower(vision).num_parameters() if vision else 0


def _stages(tp: int, pp: int) -> list[ParallelConfig]:
    """The first tensor rank of each."""
    return [ParallelConfig(tp, pp, rank) for rank in range(0, tp * pp, tp)]


Fit = MemoryEstimate  # its first released name
