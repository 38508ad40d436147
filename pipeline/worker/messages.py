"""What a launcher and its workers tell each other. A worker touches neither input nor output.

The launcher sends Start, and the worker answers Ready. From then on the worker sends RequestWork,
gets Shards of rows, and returns each as a part in an Update. The worker's end is `replica.py`.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine import Engine, EngineConfig, Loaded, Numerics

if TYPE_CHECKING:  # workers are started before the launcher has imported Arrow
    from pipeline.prepare.job import Job
    from pipeline.sources.source import Rows

LoadEngine = Callable[[EngineConfig], Engine]


@dataclass(frozen=True)
class Start:
    job: "Job"
    engine: EngineConfig
    load_engine: LoadEngine
    worker: dict[str, object]  # recorded in each part


@dataclass(frozen=True)
class Shard:
    index: int
    span: range  # of row indexes
    rows: "Rows"
    checkpoints: list[bytes]
    trials: list[range]  # if it is suspected of killing workers: its rows, to run group by group


@dataclass(frozen=True)
class Shards:
    """The answer to RequestWork."""

    shards: list[Shard]


@dataclass(frozen=True)
class Found:
    """The answer to Lookup."""

    results: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Content:
    """The answer to Read."""

    data: bytes | str  # or why there is none


@dataclass(frozen=True)
class Save:
    """Asks for an Update with checkpoints."""


@dataclass(frozen=True)
class Drop:
    """Another launch has committed this shard."""

    shard: int


@dataclass(frozen=True)
class EndJob:
    """The worker forgets its rows, answers JobEnded, and waits for the next Start."""


Command = Start | Shards | Found | Content | Save | Drop | EndJob


@dataclass(frozen=True)
class Heartbeat:
    progress: int  # moves with each step and each row prepared
    phase: str = "loading"  # or downloading, compiling, generating


@dataclass(frozen=True)
class Ready:
    numerics: Numerics
    cache_tokens: int
    cache_bytes: int = 0
    weight_bytes: int = 0
    rank: int = 0

    @classmethod
    def of(cls, loaded: Loaded, rank: int = 0) -> "Ready":
        limits = loaded.limits
        return cls(
            loaded.numerics,
            cache_tokens=limits.cache_tokens,
            cache_bytes=limits.num_slabs * limits.slab_bytes,
            weight_bytes=limits.weight_bytes,
            rank=rank,
        )


@dataclass(frozen=True)
class RequestWork:
    """Answered by Shards, once there are any."""

    rows: int


@dataclass(frozen=True)
class Lookup:
    hashes: list[str]


@dataclass(frozen=True)
class Read:
    """A file that a row names."""

    path: Path


@dataclass(frozen=True)
class Trying:
    """These rows are all that the worker runs."""

    rows: range


@dataclass
class WorkerStats:
    """A worker's totals so far."""

    rows: int = 0  # in its parts
    finish_reasons: Counter[str] = field(default_factory=Counter)
    running_rows: int = 0  # that the engine has begun and not finished
    open_tokens: int = 0  # completion tokens, resumed ones too, of rows that are not finished
    rows_awaiting_part: int = 0  # finished, in shards that are not
    open_failures: Counter[str] = field(default_factory=Counter)  # of those, by error code
    first_error: str | None = None
    unfinished_rows: dict[int, str] = field(default_factory=dict)  # why their environment failed
    only_unfinished_rows: bool = False  # nothing else is left of its shards
    prompt_tokens: int = 0
    computed_prompt_tokens: int = 0
    completion_tokens: int = 0
    resumed_tokens: int = 0
    reused_samples: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    weight_bytes: int = 0
    peak_cache_bytes: int = 0
    peak_memory_bytes: int = 0


@dataclass(frozen=True)
class Update:
    stats: WorkerStats
    parts: dict[int, bytes]  # by shard
    checkpoints: dict[int, bytes] | None  # in answer to Save, those that have grown


@dataclass(frozen=True)
class JobEnded:
    """Nothing that follows is of the last job."""


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Failed:
    """Something that no restart would mend."""

    reason: str


@dataclass(frozen=True)
class Died:
    cause: str
    rank: int = 0


@dataclass(frozen=True)
class Exited:
    """How the engine's process ended. The node that it ran on turns this into Died."""

    status: int


Question = RequestWork | Lookup | Read
Event = Heartbeat | Ready | Question | Trying | Update | JobEnded | Notice | Failed | Died
