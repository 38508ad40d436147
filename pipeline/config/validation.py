"""From a tree of values to a Config, or to a message that says which key to mend."""

import functools
import json
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pipeline.base.errors import JobError
from pipeline.base.json_text import is_unicode
from pipeline.base.paths import local_path
from pipeline.config.keys import unknown_key
from pipeline.config.schema import DEFAULTS, SCHEMA, Config, flatten
from pipeline.config.sections import Eval, Sampling

TASK_KEYS = {
    "prompt.continuation_column": ("score", "classify"),
    "prompt.rolling": ("score",),
    "prompt.choices": ("choose",),
    "prompt.choices_column": ("choose",),
    "prompt.target_delimiter": ("score", "choose", "classify"),
    "prompt.turns_column": ("generate",),
    "prompt.environment": ("generate",),
    "prompt.prefill": ("generate", "choose"),
    "parse": ("generate",),
    "prompt.max_turns": ("generate",),
    "prompt.pair_column": ("classify",),
    "pooling.type": ("embed",),
    "pooling.normalize": ("embed",),
    "pooling.dimensions": ("embed",),
    "pooling.prompt_name": ("embed",),
    "prompt.images": ("generate", "score", "choose"),
    "sampling.logprobs": ("generate", "score", "choose"),
}
FOR_ANY_TASK = ("sampling.logprobs", "sampling.max_tokens", "sampling.seed")
SPECULATION_WORDS = {"false": "off", "none": "off", "true": "auto", "on": "auto"}


@functools.cache
def _adapter(section: type) -> TypeAdapter[Any]:
    return TypeAdapter(section)


def describe(error: ValidationError, prefix: str = "") -> str:
    """The first problem, in terms of keys."""
    problem = error.errors()[0]
    path = prefix + ".".join(map(str, problem["loc"]))
    if problem["type"] == "value_error":  # from a __post_init__, which names the field first
        return f"{path.rstrip('.')}.{problem['ctx']['error']}"
    key = next((key for key in DEFAULTS if f"{path}.".startswith(f"{key}.")), path)
    # A union reports once for each of its members.
    rules = [e["msg"] for e in error.errors() if e["input"] is problem["input"]][:2]
    rule = " or ".join(dict.fromkeys(r.removeprefix("Input should be ") for r in rules))
    return f"{key} must be {rule}, not {problem['input']!r}"


def validate(tree: dict[str, Any]) -> Config:
    sections = {key.partition(".")[0] for key in DEFAULTS}
    for key, value in flatten(tree).items():
        if key not in DEFAULTS and key not in sections:
            raise unknown_key(key)
        if not is_unicode(json.dumps(value, ensure_ascii=False, default=str)):
            raise JobError(f"{key} has bytes that are not UTF-8.")
    try:
        config = _adapter(Config).validate_python(_with_speculation_named(tree))
    except ValidationError as error:
        raise JobError(describe(error)) from None
    if not config.model:
        raise JobError("Name a model, as in model=HuggingFaceTB/SmolLM2-135M-Instruct.")
    if config.output_column is not None and not config.output_column.isidentifier():
        raise JobError("output_column must be a name that a template can use, such as my_answer.")
    _require_task(config)
    if "json" in config.parse and not config.sampling.json_schema:
        raise JobError("parse=[json] needs sampling.json_schema, which gives the column its type.")
    if config.engine.kernels == "amx" and config.dtype != "bfloat16":  # before a run keeps it
        raise JobError("engine.kernels=amx needs dtype=bfloat16, which AMX multiplies in.")
    _check_turns(config)
    return _with_files_read(config)


def validate_eval(keys: dict[str, Any]) -> Eval:
    """The section `eval` alone."""
    for name in keys:
        if f"eval.{name}" not in DEFAULTS:
            raise unknown_key(f"eval.{name}")
    try:
        return _adapter(Eval).validate_python(keys)
    except ValidationError as error:
        raise JobError(describe(error, "eval.")) from None


def stored_sampling(config: dict[str, Any]) -> Sampling:
    """From the keys in a run's manifest, which were valid when it began."""
    return _adapter(Sampling).validate_python(config["sampling"])


def _with_speculation_named(tree: dict[str, Any]) -> dict[str, Any]:
    """YAML reads a bare `off` as false, and nobody means a draft model by these words."""
    engine = tree.get("engine")
    if not isinstance(engine, dict):
        return tree
    mode = SPECULATION_WORDS.get(str(engine.get("speculation", "")).lower())
    return tree | {"engine": engine | {"speculation": mode}} if mode else tree


def _with_files_read(config: Config) -> Config:
    """A JSON schema and a chat template can each be given as text or as a file."""
    schema = config.sampling.json_schema
    if schema and not schema.lstrip().startswith("{"):
        text = _read(SCHEMA, schema, "a JSON object")
        config = replace(config, sampling=replace(config.sampling, json_schema=text))
    template = config.prompt.chat_template
    # A bare word names one of the tokenizer's own templates.
    if template and "{" not in template and not template.isidentifier():
        text = _read("prompt.chat_template", template, "a Jinja template")
        config = replace(config, prompt=replace(config.prompt, chat_template=text))
    return config


def _read(key: str, path: str, otherwise: str) -> str:
    try:
        return local_path(path, key).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise JobError(f"{key} is neither {otherwise} nor a file: {error}") from None


def _check_turns(config: Config) -> None:
    prompt = config.prompt
    if prompt.max_turns != DEFAULTS["prompt.max_turns"] and not prompt.has_turns:
        raise JobError("prompt.max_turns needs prompt.turns_column or prompt.environment.")
    if config.environment != Config.environment and not prompt.environment:
        raise JobError("The environment keys need prompt.environment=module:function.")
    if config.reuse and prompt.has_turns:
        raise JobError("reuse cannot go with turns or an environment. Remove it.")
    if prompt.chat_template_kwargs.get("continue_final_message") and prompt.has_turns:
        raise JobError("continue_final_message cannot go with turns or an environment. Remove it.")
    if config.fewshot.n and prompt.turns_column:
        raise JobError("fewshot.n cannot go with prompt.turns_column. Remove one.")


def tasks_that_use(key: str) -> tuple[str, ...] | None:
    """None if every task does."""
    if key.startswith(("sampling.", "environment.")) and key not in FOR_ANY_TASK:
        return ("generate",)
    return TASK_KEYS.get(key)


def _require_task(config: Config) -> None:
    """A key that the task would ignore is most likely a sign of the wrong task."""
    for key in config.settings():
        tasks = tasks_that_use(key)
        if tasks and config.task.name not in tasks:
            raise JobError(f"{key} needs task={tasks[0]}, but task={config.task.name}.")
