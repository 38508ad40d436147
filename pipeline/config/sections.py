"""The keys within each section, such as `prompt.*`, and the rules that join them."""

import csv
import dataclasses
import datetime
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from engine import SamplingParams
from pipeline.base.errors import suggest
from pipeline.config.kinds import JsonText, Positive, Prose, Seconds, Verbatim
from pipeline.config.logit_bias import biases_in

GRADER_NAMES = ("number", "math", "exact", "choice", "regex", "perplexity", "mean")
FUNCTION = re.compile(r"\w+(\.\w+)*:\w+")
OF_THE_JOB = ("from_columns", "defaults")  # the sampling keys that no row can have
GRAMMARS = ("json_schema", "regex")
TAB = {"tab": "\t", "\\t": "\t"}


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

    @property
    def grammar_binds_all(self) -> bool:
        """Whether the completion is the answer from its first token, whatever the prompt opens."""
        may_reason_first = self.may_set("grammar_after_reasoning", "thinking_budget")
        return self.may_set(*GRAMMARS) and not may_reason_first

    def may_set(self, *names: str) -> bool:
        """Whether any of these settings is given, or comes from a column."""
        return any(
            name in self.from_columns or getattr(self, name) != getattr(Sampling, name)
            for name in names
        )

    def _check_grammar(self) -> None:
        grammars = [name for name in GRAMMARS if getattr(self, name) is not None]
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
