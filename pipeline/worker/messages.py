"""What a launcher and its workers tell each other. A worker touches neither input nor output."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from engine import Engine, EngineConfig, Numerics
from pipeline.job import Job
from pipeline.sources import Rows

LoadEngine = Callable[[EngineConfig], Engine]


@dataclass(frozen=True)
class Start:
    """The launcher's first message. Each later one is a list of units, in answer to Hungry."""

    job: Job
    engine: EngineConfig
    load_engine: LoadEngine
    worker: dict[str, object]  # recorded in each part


@dataclass(frozen=True)
class Unit:
    index: int
    first_row: int
    rows: Rows


@dataclass(frozen=True)
class Ready:
    numerics: Numerics
    cache_tokens: int


@dataclass(frozen=True)
class Hungry:
    rows: int


@dataclass
class Tally:
    """A worker's totals so far."""

    steps: int = 0
    rows: int = 0
    prompt_tokens: int = 0
    computed_prompt_tokens: int = 0
    completion_tokens: int = 0
    preemptions: int = 0
    weight_bytes: int = 0
    peak_cache_bytes: int = 0
    peak_memory_bytes: int = 0
    finish_reasons: Counter[str] = field(default_factory=Counter)
    failed_rows: Counter[str] = field(default_factory=Counter)  # by error code
    first_error: str | None = None


@dataclass(frozen=True)
class Part:
    unit: int
    data: bytes


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Failed:
    reason: str


Report = Ready | Hungry | Tally | Part | Notice | Failed
