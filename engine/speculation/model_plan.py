"""A draft model's settings, and its part of the device's memory."""

from dataclasses import replace
from typing import NamedTuple

from engine.config import EngineConfig
from engine.execution import memory
from engine.execution.memory_estimate import MemoryEstimate
from engine.loading.base_checkpoint import BaseCheckpoint
from engine.loading.checkpoint import Checkpoint
from engine.machine import GIB

# Drafts pay only while few rows run, so the draft model needs room for only a few.
CACHE_SHARE = 1 / 8
LEAST_CACHE_BYTES = GIB / 16
MOST_SEQUENCES = {"cpu": 8, "cuda": 128}
MOST_BATCHED_TOKENS = 2048


class DraftPlan(NamedTuple):
    target: EngineConfig  # which now reserves the draft model's memory
    draft: EngineConfig
    weight_bytes: int
    cache_tokens: int


def plan_draft_model(
    config: EngineConfig, target: BaseCheckpoint, draft: Checkpoint, total: float
) -> DraftPlan:
    """`total` is the memory of one GPU, or of the host."""
    own = _draft_config(config, target, draft)
    estimate = MemoryEstimate(draft, own, total)
    weight_bytes = estimate.weight_bytes(tp=1, pp=1)
    beside_cache = weight_bytes + estimate.step_bytes

    if config.tuning.kv_cache_gib:  # all of which is the target's
        shared = config.tuning.kv_cache_gib * GIB
    else:
        spare = MemoryEstimate(target, config, total).spare_bytes(config.tp, config.pp)
        shared = spare - beside_cache
    cache_bytes = max(CACHE_SHARE * shared, LEAST_CACHE_BYTES)

    own = replace(own, tuning=replace(own.tuning, kv_cache_gib=cache_bytes / GIB))
    return DraftPlan(
        target=replace(config, reserved_bytes=int(beside_cache + cache_bytes)),
        draft=own,
        weight_bytes=weight_bytes,
        cache_tokens=MemoryEstimate(draft, own, total).cache_tokens(tp=1, pp=1),
    )


def _draft_config(config: EngineConfig, target: BaseCheckpoint, draft: Checkpoint) -> EngineConfig:
    """It runs whole beside rank 0, whatever `tp` and `pp` are."""
    tuning = replace(
        config.tuning,
        max_num_seqs=min(memory.sequences(config), MOST_SEQUENCES[config.device]),
        max_num_batched_tokens=min(memory.batched_tokens(config), MOST_BATCHED_TOKENS),
        model_impl="native",
        speculation="off",
    )
    return EngineConfig(
        model=draft.name,
        revision=draft.commit,
        model_config=draft.model_config,
        device=config.device,
        dtype=config.dtype,
        max_model_len=min(target.context_length(config.max_model_len), draft.context_length(None)),
        tuning=tuning,
        replicas=config.replicas,
        graphs=config.graphs,
        random_weights=config.random_weights,
        quantization=_quantization(config, draft),
        kv_cache_dtype=config.kv_cache_dtype,
        images=False,
    )


def _quantization(config: EngineConfig, draft: Checkpoint) -> str | None:
    """Rounding a draft model changes no result. On a CPU, int8 takes a third off its time."""
    if draft.scheme(None):  # it is quantised already
        return None
    return "int8" if config.device == "cpu" else config.quantization
