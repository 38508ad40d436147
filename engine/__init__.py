"""A paged-attention engine with continuous batching: tokens in, tokens out.

Each name is imported when it is first used, so that a command starts at once. None of them imports
torch before it is called, so a process can choose its devices first.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.config import EngineConfig, Numerics, Tuning
    from engine.core import Engine
    from engine.errors import CacheTooSmall, EngineError, RankLost, Unsupported
    from engine.execution.memory_estimate import Fit, MemoryEstimate
    from engine.fallback.choice import open_checkpoint
    from engine.grammar import AfterThought, Grammar, GrammarCompiler, Vocabulary
    from engine.loading.adapter import Adapter
    from engine.loading.base_checkpoint import BaseCheckpoint
    from engine.loading.checkpoint import Checkpoint
    from engine.loading.files import generation_config
    from engine.loading.light_transformers import allow_light_transformers, import_transformers
    from engine.machine import (
        GIB,
        allowed_cores,
        bfloat16_is_much_faster,
        describe_kernels,
        explain_unusable_gpu,
        gib,
        has_amx,
        usable_cores,
        usable_memory,
    )
    from engine.models.model_config import ModelConfig
    from engine.models.vision import Vision
    from engine.nvidia import describe_driver
    from engine.pooling import PoolerSpec, Pooling
    from engine.process.client import EngineClient
    from engine.process.lifetime import die_with_parent, peak_memory_bytes
    from engine.process.messages import (
        EngineCrashed,
        EngineExited,
        Loaded,
        RequestFailed,
        StepOutput,
    )
    from engine.process.tokens import SampleTokens, TokenBatch
    from engine.request import Image, Output, Request, SamplingParams
    from engine.speculation.checks import open_draft_model, require_speculation
    from engine.speculation.model_plan import plan_draft_model
    from engine.thoughts import Thought

_HOMES = {
    "EngineConfig": "config",
    "Numerics": "config",
    "Tuning": "config",
    "Engine": "core",
    "CacheTooSmall": "errors",
    "EngineError": "errors",
    "RankLost": "errors",
    "Fit": "execution.memory_estimate",
    "MemoryEstimate": "execution.memory_estimate",
    "GIB": "machine",
    "allowed_cores": "machine",
    "bfloat16_is_much_faster": "machine",
    "describe_kernels": "machine",
    "explain_unusable_gpu": "machine",
    "has_amx": "machine",
    "gib": "machine",
    "usable_cores": "machine",
    "usable_memory": "machine",
    "describe_driver": "nvidia",
    "Adapter": "loading.adapter",
    "Checkpoint": "loading.checkpoint",
    "BaseCheckpoint": "loading.base_checkpoint",
    "open_checkpoint": "fallback.choice",
    "Unsupported": "errors",
    "Grammar": "grammar",
    "GrammarCompiler": "grammar",
    "Vocabulary": "grammar",
    "AfterThought": "grammar",
    "Thought": "thoughts",
    "generation_config": "loading.files",
    "EngineClient": "process.client",
    "die_with_parent": "process.lifetime",
    "peak_memory_bytes": "process.lifetime",
    "EngineCrashed": "process.messages",
    "EngineExited": "process.messages",
    "Loaded": "process.messages",
    "RequestFailed": "process.messages",
    "StepOutput": "process.messages",
    "SampleTokens": "process.tokens",
    "TokenBatch": "process.tokens",
    "Image": "request",
    "Output": "request",
    "Request": "request",
    "SamplingParams": "request",
    "allow_light_transformers": "loading.light_transformers",
    "import_transformers": "loading.light_transformers",
    "ModelConfig": "models.model_config",
    "Vision": "models.vision",
    "PoolerSpec": "pooling",
    "Pooling": "pooling",
    "open_draft_model": "speculation.checks",
    "require_speculation": "speculation.checks",
    "plan_draft_model": "speculation.model_plan",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"engine.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'engine' has no attribute {name!r}")
