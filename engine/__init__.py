"""A paged-attention engine with continuous batching: tokens in, tokens out.

Importing this package does not import torch, so a process can choose its devices first.
"""

from engine.config import EngineConfig, Numerics, Tuning
from engine.core import Engine
from engine.errors import CacheTooSmall, EngineError
from engine.models.checkpoint import Checkpoint
from engine.request import Output, Request, SamplingParams

__all__ = [
    "CacheTooSmall",
    "Checkpoint",
    "Engine",
    "EngineConfig",
    "EngineError",
    "Numerics",
    "Output",
    "Request",
    "SamplingParams",
    "Tuning",
]
