"""What the schema says of a key: whether it exists, and whether it holds text."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args, get_origin

from pipeline.base.errors import JobError, closest
from pipeline.config.kinds import Text
from pipeline.config.schema import DEFAULTS, FREE_FORM, SCHEMA, Config

GROUPS = {"task", "launcher", "experiment"}  # Hydra's config groups
# What other tools call our keys.
ALIASES = {
    "data_parallel_size": "dp",
    "num_gpus": "dp",
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "lora": "adapter",
    "num_fewshot": "fewshot.n",
    "guided_json": SCHEMA,
    "guided_regex": "sampling.regex",
    "data": "data",  # and not fewshot.data
    "split": "split",
    "n": "sampling.n",
    "peft": "adapter",
    "max_new_tokens": "sampling.max_tokens",
    "max_tokens": "sampling.max_tokens",
    "num_return_sequences": "sampling.n",
    "do_sample": "sampling.temperature",
    "stop_strings": "sampling.stop",
    "gpu_memory_utilization": "engine.memory_fraction",
    "enable_prefix_caching": "engine.prefix_cache",
    "speculative_config": "engine.speculation",
    "speculative_model": "engine.speculation",
    "assistant_model": "engine.speculation",
    "batch_size": "engine.max_num_seqs",
    "torch_dtype": "dtype",
    "filter": "where",
    "dataset": "data",
    "input": "data",
    "output_dir": "output",
    "sep": "csv.delimiter",
    "header": "csv.header_line",
    "skiprows": "csv.header_line",
}


class TextKey(NamedTuple):
    kind: Text
    is_list: bool


def _text_keys(section: Any, prefix: str = "") -> dict[str, TextKey]:
    found: dict[str, TextKey] = {}
    for field in dataclasses.fields(section):
        key = prefix + field.name
        parts = list(_parts_of(field.type))
        if dataclasses.is_dataclass(field.type):
            found |= _text_keys(field.type, f"{key}.")
        elif str in parts and dict not in parts:
            kind = next((part for part in parts if isinstance(part, Text)), Text.NAME)
            found[key] = TextKey(kind, is_list=tuple in parts)
    return found


def _parts_of(annotation: Any) -> Iterator[Any]:
    """For `tuple[Prose, ...]`, these include `tuple`, `str` and `Text.PROSE`."""
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation):
        yield from _parts_of(argument)


TEXT_KEYS = _text_keys(Config)


def require_known_keys(arguments: list[str]) -> None:
    for argument in arguments:
        if "=" not in argument:
            raise JobError(f"{argument!r} is not KEY=VALUE. Quote a value that has spaces.")
        key = argument.partition("=")[0].lstrip("+")
        is_section = any(known.startswith(f"{key}.") for known in DEFAULTS)
        is_free = key.startswith(("hydra.", f"{FREE_FORM}."))
        if not (key in DEFAULTS or key in GROUPS or is_section or is_free):
            raise unknown_key(key)


def unknown_key(key: str) -> JobError:
    last = key.rpartition(".")[2]
    by_last_name = {known.rpartition(".")[2]: known for known in DEFAULTS} | ALIASES
    meant = by_last_name.get(last) or by_last_name.get(closest(last, by_last_name) or "")
    meant = meant or closest(key, DEFAULTS)
    hint = f"Did you mean {meant}?" if meant else "`--cfg job` lists the keys."
    return JobError(f"Unknown key {key}. {hint}")
