"""All that scheduling and execution share."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from engine.config import Limits, Numerics
from engine.request import Request, TopLogprobs


class Draw(NamedTuple):
    """An order to sample the token that follows a chunk."""

    chunk: int
    seat: int  # where the token stays on the device for a later step
    request: Request
    stream: int
    position: int  # in the completion
    tokens: "array[int]"  # prompt and completion; up to date when the request is penalised


@dataclass
class Step:
    """One forward pass. Chunk i computes `counts[i]` tokens from position `starts[i]` on.

    It borrows the scheduler's arrays, so it is valid only during `submit`.
    """

    tokens: "array[int]" = field(default_factory=lambda: array("i"))  # ~seat, if on the device
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    block_tables: "list[array[int]]" = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)


class Sampled(NamedTuple):
    """One entry for each of a step's draws."""

    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs | None]


class Executor(Protocol):
    limits: Limits
    numerics: Numerics

    def submit(self, step: Step) -> Callable[[], Sampled]:
        """Starts a step and returns a function that waits for it. Steps run in order."""
