"""What `pipeline.plan` says of memory."""

from typing import NamedTuple

from engine import (
    GIB,
    BaseCheckpoint,
    EngineConfig,
    MemoryEstimate,
    gib,
    plan_draft_model,
    usable_memory,
)
from pipeline.config.schema import Config
from pipeline.model.draft import DraftFiles


class MemoryForecast(NamedTuple):
    lines: list[str]
    problem: str | None  # if it does not fit


def forecast_memory(
    config: Config,
    checkpoint: BaseCheckpoint,
    longest: int,
    images: bool,
    draft: DraftFiles | None = None,
) -> MemoryForecast:
    """`longest` is the most tokens that a row needs."""
    gpu = _gpu_memory(config)
    total = gpu or usable_memory()
    tp, pp = config.tp, config.pp
    dp = 1 if config.dp == "auto" else config.dp
    processes = 1 if gpu else dp * tp * pp  # that share `total`
    engine = EngineConfig(
        config.model,
        device="cuda" if gpu else "cpu",
        dtype=config.dtype,
        max_model_len=config.max_model_len,
        tuning=config.engine,
        replicas=processes,
        tp=tp,
        pp=pp,
        adapter=config.adapter,
        quantization=config.quantization,
        kv_cache_dtype=config.kv_cache_dtype,
        images=images,
    )
    draft_plan = plan_draft_model(engine, checkpoint, draft.checkpoint, total) if draft else None
    estimate = MemoryEstimate(checkpoint, draft_plan.target if draft_plan else engine, total)
    weights = estimate.weight_bytes(tp, pp)
    held = estimate.cache_tokens(tp, pp)
    where = "each GPU" if gpu else f"each of {processes} processes on this host"
    lines = [
        f"Memory at tp={tp} pp={pp}, for {where} of {gib(total)}: {weights:,} bytes "
        f"({gib(weights)}) of weights, and a cache of {held:,} tokens. The longest row needs "
        f"{longest:,}."
    ]
    if draft_plan:
        lines.append(
            f"The draft model adds {gib(draft_plan.weight_bytes)} of weights, and a cache of "
            f"{draft_plan.cache_tokens:,} tokens."
        )
    if not gpu:
        lines.append("To plan for GPUs from here, set plan.memory_gib to the memory of one.")
    if held >= max(1, longest):
        return MemoryForecast([*lines, "It fits."], None)
    problem = "It does not fit."
    if gpu and (layouts := estimate.layouts(longest)):
        problem += f" These layouts do: {layouts}."
    return MemoryForecast(lines, problem)


def _gpu_memory(config: Config) -> float | None:
    if config.plan.memory_gib:
        return config.plan.memory_gib * GIB
    if config.device == "cpu":
        return None
    import torch

    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else None
