"""Every key, with its default and its allowed values. docs/reference.md explains them."""

import csv
import dataclasses
import datetime
import enum
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from engine import Pooling, SamplingParams, Tuning
from pipeline.base.errors import suggest
from pipeline.base.locations import Location, location
from pipeline.base.redaction import redacted_keys
from pipeline.config.logit_bias import biases_in
from pipeline.config.output_folder import default_folder


class Text(enum.Enum):
    """How the text of a key is read from a command line."""

    NAME = enum.auto()  # the default. It may refer to other keys, as in output=runs/${dp}
    PROSE = enum.auto()  # it refers to no key, and \n is a newline
    VERBATIM = enum.auto()  # exactly as typed


Prose = Annotated[str, Text.PROSE]
Verbatim = Annotated[str, Text.VERBATIM]
Positive = Annotated[int, Field(ge=1, strict=True)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
FREE_FORM = "prompt.chat_template_kwargs"
SCHEMA = "sampling.json_schema"
LOGIT_BIAS = "sampling.logit_bias"
GRADER_NAMES = ("number", "math", "exact", "choice", "regex", "perplexity", "mean")
FUNCTION = re.compile(r"\w+(\.\w+)*:\w+")
OF_THE_JOB = ("from_columns", "defaults")  # the sampling keys that no row can have
TAB = {"tab": "\t", "\\t": "\t"}
JsonText = Annotated[
    Verbatim | None, BeforeValidator(lambda v: json.dumps(v) if isinstance(v, dict) else v)
]
Parsers = Annotated[
    tuple[Literal["reasoning", "tool_calls", "json"], ...],
    BeforeValidator(lambda v: [v] if isinstance(v, str) else v),
    AfterValidator(lambda v: tuple(sorted(set(v)))),
]


@dataclass(frozen=True)
class Csv:
    delimiter: Annotated[Verbatim | None, BeforeValidator(lambda v: TAB.get(str(v), v))] = None
    header_line: Annotated[int, Field(ge=0, le=10**9)] | None = None
    quotes: bool = True
    skip_spaces: bool | None = None
    checks: bool = True

    def __post_init__(self) -> None:
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"delimiter must be one character, or tab, not {self.delimiter!r}")

    @property
    def quoting(self) -> int:
        return csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE


@dataclass(frozen=True)
class Prompt:
    column: str | None = None
    template: Prose | None = None
    template_file: str | None = None
    system: Prose | None = None
    system_column: str | None = "auto"
    tools_column: str | None = "auto"
    chat: bool | Literal["auto"] = "auto"
    chat_template: Prose | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    date: str = "2024-07-26"  # the one that Llama 3's templates print when they have no clock
    add_special_tokens: bool | None = None
    special_tokens: Literal["parse", "text"] = "parse"
    truncate: Literal["error", "left", "right"] = "error"
    truncate_column: str | None = None
    max_tokens: Positive | None = None
    images: str | None = None
    continuation_column: str | None = None
    choices_column: str | None = None
    choices: tuple[Prose, ...] = ()
    target_delimiter: Prose | None = None
    rolling: bool = False
    store: bool = False
    turns_column: str | None = None
    environment: str | None = None
    max_turns: Annotated[int, Field(ge=1, le=32_768, strict=True)] = 16
    prefill: Prose | None = None
    pair_column: str | None = None

    def __post_init__(self) -> None:
        sources = ("column", "template", "template_file", "turns_column")
        given = [key for key in sources if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"{given[0]} and prompt.{given[1]} both give the prompt; keep one")
        if self.choices and self.choices_column:
            raise ValueError("choices and prompt.choices_column both give the choices; keep one")
        if self.environment is not None and not FUNCTION.fullmatch(self.environment):
            raise ValueError(f"environment must be module:function, not {self.environment!r}")
        if self.prefill is not None and self.has_turns:
            raise ValueError("prefill cannot go with prompt.turns_column or prompt.environment")
        if self.pair_column and (self.continuation_column or self.truncate_column):
            other = "continuation_column" if self.continuation_column else "truncate_column"
            raise ValueError(f"pair_column cannot go with prompt.{other}")
        if self.pair_column and self.special_tokens == "text":
            raise ValueError("pair_column cannot go with prompt.special_tokens=text")
        if self.truncate_column and self.truncate == "error":
            raise ValueError("truncate_column needs prompt.truncate=left or right")
        try:
            datetime.datetime.fromisoformat(self.date)
        except ValueError:
            raise ValueError(f"date must be written as 2025-12-31, not {self.date!r}") from None
        if self.rolling and self.truncate != "error":
            raise ValueError("rolling scores every token, so it needs prompt.truncate=error")
        if self.rolling and self.continuation_column:
            raise ValueError(
                "rolling scores whole texts, so it cannot go with prompt.continuation_column"
            )

    @property
    def has_turns(self) -> bool:
        return bool(self.turns_column or self.environment)


@dataclass(frozen=True)
class Sampling(SamplingParams):
    """The engine's settings, and those that need a tokenizer or a row."""

    seed: int = 0
    stop: tuple[Prose, ...] = ()
    ignore_eos: bool = False
    json_schema: JsonText = None
    regex: Verbatim | None = None
    from_columns: tuple[str, ...] = ()
    # As JSON text, where the engine has pairs.
    logit_bias: JsonText = field(default=None, kw_only=True)  # type: ignore[assignment]
    thinking_budget: Annotated[int, Field(ge=0, le=2**31)] | None = None
    grammar_after_reasoning: bool = False
    defaults: Literal["model"] | None = None

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise ValueError("stop has an empty string, which would end every completion at once")
        self._check_grammar()
        settings = [f.name for f in dataclasses.fields(self) if f.name not in OF_THE_JOB]
        for name in self.from_columns:
            if name not in settings:
                hint = suggest(name, settings)
                raise ValueError(f"from_columns has {name}, which is no sampling setting.{hint}")
        # A rule that joins two settings waits for the row that supplies one of them.
        lenient = {"temperature": self.temperature or 1, "max_tokens": None}
        self.params(**{name: value for name, value in lenient.items() if name in self.from_columns})

    @property
    def has_grammar(self) -> bool:
        return bool(self.json_schema or self.regex)

    @property
    def reasons_first(self) -> bool:
        """Whether a guide follows the reasoning, and any grammar binds only what comes after it."""
        after = self.grammar_after_reasoning and self.has_grammar
        return after or self.thinking_budget is not None

    def _check_grammar(self) -> None:
        grammars = [name for name in ("json_schema", "regex") if getattr(self, name) is not None]
        if not grammars:
            return
        grammar, *conflicts = grammars
        conflicts += [name for name in ("ignore_eos", "min_tokens") if getattr(self, name)]
        if conflicts:
            raise ValueError(f"{grammar} cannot go with sampling.{conflicts[0]}")
        if not getattr(self, grammar):
            raise ValueError(f"{grammar} is empty")

    def params(self, **changes: Any) -> SamplingParams:
        names = (f.name for f in dataclasses.fields(SamplingParams))
        values = {name: getattr(self, name) for name in names}
        values["logit_bias"] = biases_in(self.logit_bias)
        return SamplingParams(**values | changes)


@dataclass(frozen=True)
class Environment:
    processes: Positive = 32
    timeout_seconds: Seconds = 600
    retries: Annotated[int, Field(ge=0)] = 2


@dataclass(frozen=True)
class Fewshot:
    n: Annotated[int, Field(ge=0, le=10_000)] = 0
    data: str | None = None
    split: str | None = None
    subset: str | None = None
    match: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    answer_template: Prose | None = None


@dataclass(frozen=True)
class Eval:
    grader: str | None = None
    answer_column: Verbatim | None = None
    column: Verbatim | None = None
    pattern: Verbatim | None = None
    by: Verbatim | None = None
    k: Annotated[tuple[Positive, ...], BeforeValidator(lambda v: [v] if type(v) is int else v)] = ()
    grade_cut_off: bool = False

    def __post_init__(self) -> None:
        if self.grader not in (None, *GRADER_NAMES) and not self.is_function:
            names = ", ".join(GRADER_NAMES)
            raise ValueError(f"grader must be {names} or module:function, not {self.grader!r}")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"pattern is no regular expression: {error}") from None

    @property
    def is_given(self) -> bool:
        return self != Eval()

    @property
    def is_function(self) -> bool:
        return bool(FUNCTION.fullmatch(self.grader or ""))


@dataclass(frozen=True)
class Checkpointing:
    seconds: Seconds = 30
    unit_rows: Positive | None = None
    verify: bool = False


@dataclass(frozen=True)
class Task:
    name: Literal["generate", "score", "choose", "embed", "classify"] = "generate"

    @property
    def pools(self) -> bool:
        return self.name in ("embed", "classify")


@dataclass(frozen=True)
class Launcher:
    name: Literal["local", "ray"] = "local"
    address: str = "auto"
    wait_seconds: Seconds = 120
    stall_seconds: Seconds = 300
    max_restarts: Annotated[int, Field(ge=0)] = 5

    def __post_init__(self) -> None:
        if self.address != "auto" and self.name != "ray":
            raise ValueError("address needs launcher=ray")


@dataclass(frozen=True)
class Plan:
    memory_gib: Annotated[float, Field(gt=0, le=1e6)] | None = None


@dataclass(frozen=True)
class Config:
    legacy: ClassVar[bool] = False  # no key: see legacy.py

    model: str = ""
    revision: str | None = None
    tokenizer: str | None = None
    adapter: str | None = None
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    quantization: Literal["fp8", "int8", "weights_only"] | None = None
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    trust_remote_code: bool = False
    max_model_len: Annotated[int, Field(ge=2)] | None = None
    data: str | None = None
    split: str | None = None
    subset: str | None = None
    data_revision: str | None = None
    limit: Annotated[int, Field(ge=0)] | None = None
    where: Verbatim | None = None
    encoding: str = "utf-8"
    keep_columns: tuple[str, ...] | None = None
    drop_columns: tuple[str, ...] = ()
    output_column: str | None = None
    parse: Parsers = field(default=(), kw_only=True)
    output: str | None = None
    output_root: str = "outputs"
    dp: Positive | Literal["auto"] = "auto"
    tp: Positive = 1
    pp: Positive = 1
    device: Literal["auto", "cuda", "cpu"] = "auto"
    gpu_ids: tuple[Annotated[int, Field(ge=0)], ...] | None = None
    max_error_rate: Annotated[float, Field(ge=0, le=1)] = 0.1
    skip_rows: tuple[Annotated[int, Field(ge=0, strict=True)], ...] = ()
    reuse: tuple[str, ...] = ()
    download: bool = False
    csv: Csv = Csv()
    plan: Plan = Plan()
    task: Task = Task()
    launcher: Launcher = Launcher()
    prompt: Prompt = Prompt()
    fewshot: Fewshot = Fewshot()
    sampling: Sampling = Sampling()
    environment: Environment = Environment()
    pooling: Pooling = Pooling()
    eval: Eval = Eval()
    engine: Tuning = Tuning()
    checkpoint: Checkpointing = Checkpointing()

    @property
    def splits_answers(self) -> bool:
        return "reasoning" in self.parse or "tool_calls" in self.parse

    def settings(self) -> dict[str, Any]:
        """The keys that change results and differ from their defaults. Leaving defaults out keeps
        hashes and manifests valid when a later release adds a key. No URL keeps its secrets."""
        return redacted_keys(self._settings_as_given())

    def output_folder(self) -> Location:
        if self.output:
            return _absolute(location(self.output, "output"))
        root = _absolute(location(self.output_root, "output_root"))
        return default_folder(root, self._settings_as_given())

    def _settings_as_given(self) -> dict[str, Any]:
        values = flatten(json.loads(json.dumps(dataclasses.asdict(self))))
        return {
            key: value
            for key, value in values.items()
            if key.partition(".")[0] not in NO_EFFECT_ON_RESULTS and value != DEFAULTS[key]
        }


def _absolute(place: Location) -> Location:
    return place.absolute() if isinstance(place, Path) else place


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key not in (FREE_FORM, SCHEMA, LOGIT_BIAS):
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


DEFAULTS = flatten(json.loads(json.dumps(dataclasses.asdict(Config()))))
NO_EFFECT_ON_RESULTS = {
    *("output", "output_root", "dp", "device", "gpu_ids", "launcher", "engine", "checkpoint"),
    *("max_error_rate", "trust_remote_code", "reuse", "tp", "pp", "plan", "download", "eval"),
    "environment",
    "skip_rows",  # it is the way on for a run that has begun
}
