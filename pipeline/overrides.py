"""From `KEY=VALUE` arguments to a config, through Hydra.

Hydra's grammar turns `1234e56` into a float and rejects braces, commas and equals signs, so the
values of text keys go around it and arrive as typed.
"""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

import conf
from pipeline.config import DEFAULTS, FREE_FORM, Config, unknown_key, validate
from pipeline.errors import JobError

GROUPS = {"task", "launcher", "experiment"}
NAMES = {  # these may refer to other keys, as in output=runs/${sampling.seed}
    *("model", "revision", "tokenizer", "data", "split", "subset", "data_revision", "encoding"),
    *("output", "output_root", "prompt.column", "prompt.template_file", "prompt.truncate_column"),
    *("adapter", "prompt.images", "launcher.address"),
}
PROSE = {"prompt.template", "prompt.system", "prompt.chat_template", "sampling.stop"}
TEXT_LISTS = {"keep_columns", "drop_columns", "reuse", "sampling.from_columns", "sampling.stop"}


def parse(arguments: list[str], config_dir: str | None = None) -> Config:
    return validate(_resolve(arguments, config_dir))


def as_yaml(arguments: list[str], config_dir: str | None = None) -> str:
    return OmegaConf.to_yaml(_resolve(arguments, config_dir))


def _resolve(arguments: list[str], config_dir: str | None) -> dict[str, Any]:
    overrides, texts = _sort(arguments)
    if config_dir:
        if not Path(config_dir).is_dir():
            raise JobError(f"--config-dir {config_dir} is not a folder.")
        folder = json.dumps(f"file://{Path(config_dir).absolute()}", ensure_ascii=False)
        overrides.append(f"hydra.searchpath=[{folder}]")
    ConfigStore.instance().store("keys", dataclasses.asdict(Config()))
    try:
        with initialize_config_dir(str(conf.FOLDER), version_base="1.3"):
            tree = compose("config", overrides)
        for key, value in texts.items():
            OmegaConf.update(tree, key, value, merge=False)
        return cast(dict[str, Any], OmegaConf.to_container(tree, resolve=True))
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        reason = str(error).partition("Config search path")[0].strip()
        raise JobError(f"The settings cannot be put together: {reason}") from None


def _sort(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Overrides for Hydra, and the values of text keys."""
    overrides, texts = [], {}
    for argument in arguments:
        name, equals, value = argument.partition("=")
        key = name.lstrip("+")
        if not equals:
            raise JobError(f"{argument!r} is not KEY=VALUE. Quote a value that has spaces.")
        if key in NAMES | PROSE | TEXT_LISTS:
            texts[key] = _text_value(key, value)
        elif key in GROUPS:
            overrides.append(f"{key}={value}")
        elif key.startswith("hydra."):
            overrides.append(argument)
        elif key.startswith(f"{FREE_FORM}.") or any(
            f"{k}.".startswith(f"{key}.") for k in DEFAULTS
        ):
            _hydra_value(key, value)
            overrides.append(f"++{key}={value}")
        else:
            raise unknown_key(key)
    return overrides, texts


def _text_value(key: str, typed: str) -> str | list[str] | None:
    if typed == "null":
        return [] if DEFAULTS[key] == [] else None
    clean = _prose if key in PROSE else str
    if key in TEXT_LISTS and typed.startswith("["):
        items = _hydra_value(key, typed)
        if not all(isinstance(item, str) for item in items):
            raise JobError(f'{key} holds text, so quote its items: \'{key}=["007","true"]\'')
        return [clean(item) for item in items]
    # Hydra's users are used to an inner pair of quotes.
    if re.fullmatch(r"""(?s)"(\\.|[^"\\])*"|'(\\.|[^'\\])*'""", typed):
        typed = _hydra_value(key, typed)
    return [clean(typed)] if key in TEXT_LISTS else clean(typed)


def _prose(text: str) -> str:
    r"""Reads \n as a newline and \\n as \n, and shields ${ from interpolation."""
    text = re.sub(r"\\(\\?)n", lambda match: r"\n" if match[1] else "\n", text)
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _hydra_value(key: str, typed: str) -> Any:
    try:
        override = OverridesParser.create().parse_override(f"{key}={typed}")
    except HydraException:
        raise JobError(
            f"Cannot read {key}={typed}. Put quotes around text inside a list, and around the "
            """whole for the shell, as in 'sampling.stop=["</think>","a, b"]'"""
        ) from None
    if override.is_sweep_override():
        raise JobError(f"{key}={typed} gives several values. A list is written {key}=[{typed}].")
    return override.value()
