"""A job's keys, with their defaults and allowed values. docs/reference.md explains them."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from engine import Pooling, Tuning
from pipeline.base.locations import Location, location
from pipeline.base.redaction import redacted_keys
from pipeline.config.kinds import Positive, Verbatim
from pipeline.config.output_folder import default_folder
from pipeline.config.sections import (
    Checkpointing,
    Csv,
    Environment,
    Eval,
    Fewshot,
    Launcher,
    Plan,
    Prompt,
    Sampling,
    Task,
)

FREE_FORM = "prompt.chat_template_kwargs"
SCHEMA = "sampling.json_schema"
LOGIT_BIAS = "sampling.logit_bias"
Parsers = Annotated[
    tuple[Literal["reasoning", "tool_calls", "json"], ...],
    BeforeValidator(lambda v: [v] if isinstance(v, str) else v),
    AfterValidator(lambda v: tuple(sorted(set(v)))),
]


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
