"""From `KEY=VALUE` arguments to a config, through Hydra.

Hydra's grammar turns `1234e56` into a float and rejects braces, commas and equals signs, so the
values of text keys go around it and arrive as typed.
"""

import contextlib
import copy
import dataclasses
import datetime
import functools
import io
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.initialize import get_gh_backup, restore_gh_from_backup
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationKeyError, OmegaConfBaseException
from yaml import YAMLError

from pipeline.base.errors import JobError
from pipeline.base.locations import BucketUrl, Location
from pipeline.base.paths import local_path
from pipeline.base.redaction import redacted_keys
from pipeline.config import bundled, recipes
from pipeline.config.keys import GROUPS, TEXT_KEYS, TextKey, require_known_keys, unknown_key
from pipeline.config.kinds import Text
from pipeline.config.model_defaults import model_defaults
from pipeline.config.schema import DEFAULTS, Config, flatten
from pipeline.config.validation import validate

MOST_JOBS = 10_000
FIXED_OUTPUT = re.compile(r"^\+*output=(?!.*\$\{)")  # one that refers to no other key
UNQUOTED_LIST = re.compile(r"""\[([^'"\[\]]+)\]""")
QUOTED = re.compile(r"""(?s)"(\\.|[^"\\])*"|'(\\.|[^'\\])*'""")

# Saves rows that are in memory, given the folder that holds the job's output. The file is `data`.
SaveRows = Callable[[Location], Path]


def parse(arguments: list[str], config_dir: str | None = None) -> Config:
    return validate(_resolve(arguments, config_dir))


def eval_keys(arguments: list[str]) -> dict[str, Any]:
    """The values of `eval.*` arguments, by their names within that section."""
    section = _resolve(arguments, None)["eval"]
    names = (argument.partition("=")[0].partition(".")[2] for argument in arguments)
    return {name: section[name] for name in names}


def as_yaml(arguments: list[str], config_dir: str | None = None) -> str:
    return OmegaConf.to_yaml(redacted_keys(_resolve(arguments, config_dir)))


def sweep(arguments: list[str]) -> list[list[str]]:
    """Every combination of the values that commas, `range` or `choice` give."""
    options = [_variants(argument) for argument in arguments]
    if math.prod(map(len, options)) > MOST_JOBS:
        raise JobError(f"A sweep may have {MOST_JOBS:,} jobs.")
    jobs = [list(job) for job in itertools.product(*options)]
    # One output that is given becomes the folder of them all, unless it tells them apart itself.
    outputs = [each for variants in options if FIXED_OUTPUT.match(variants[0]) for each in variants]
    if len(outputs) != 1:
        return jobs
    return [[FIXED_OUTPUT.sub("output_root=", argument) for argument in job] for job in jobs]


def from_python(
    keys: dict[str, Any], config_dir: str | None = None, save_rows: SaveRows | None = None
) -> Config:
    """Values arrive as they are. Groups go by their names."""
    groups = {key: name for key, name in keys.items() if key in GROUPS and isinstance(name, str)}
    values = flatten({key: value for key, value in keys.items() if key not in groups})
    for key, value in values.items():
        if key not in DEFAULTS:
            raise unknown_key(key)
        takes_a_list = key in TEXT_KEYS and TEXT_KEYS[key].is_list
        if takes_a_list and isinstance(value, str | os.PathLike | BucketUrl):
            value = [value]
        values[key] = _literal(value)
    arguments = [f"{key}={name}" for key, name in groups.items()]
    return validate(_resolve(arguments, config_dir, values, save_rows))


def _variants(argument: str) -> list[str]:
    """In a sweep, `dp=1,2` stands for `dp=1` and `dp=2`. In prose, a comma is only a comma."""
    name, _, typed = argument.partition("=")
    key = name.lstrip("+")
    if not typed:
        return [argument]
    if key not in TEXT_KEYS:
        override = _parsed(key, typed)
        if override.is_sweep_override():
            return [f"{name}={value}" for value in override.sweep_string_iterator()]
    elif TEXT_KEYS[key] == TextKey(Text.NAME, is_list=False) and not typed.startswith(("'", '"')):
        return [f"{name}={value}" for value in typed.split(",")]
    return [argument]


def _literal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_literal(item) for item in value]
    if isinstance(value, os.PathLike):
        return _shielded(os.fspath(value))
    return _shielded(str(value)) if isinstance(value, str | BucketUrl | datetime.date) else value


class _YamlFiles(FileConfigSource):
    """OmegaConf checks interpolations as it loads a file, so templates are shielded before."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        try:
            text = path.read_text("utf-8-sig")
            config = OmegaConf.load(io.StringIO(recipes.shield_jinja(text)))
        except (OSError, UnicodeError, OmegaConfBaseException, YAMLError) as error:
            raise JobError(f"Cannot read {path}: {_reason(error)}") from None
        header = self._get_header_dict(text)
        return ConfigResult(self.provider, f"file://{self.path}", config, header)


@contextlib.contextmanager
def _own_hydra() -> Iterator[None]:
    """A caller may be a Hydra application itself."""
    theirs = get_gh_backup()
    GlobalHydra.instance().clear()
    Plugins.instance()  # registers Hydra's own sources
    sources = SourcesRegistry.instance().types
    their_files = sources["file"]
    sources["file"] = _YamlFiles
    try:
        with initialize_config_dir(str(bundled.CONF), version_base="1.3"):
            yield
    finally:
        sources["file"] = their_files
        restore_gh_from_backup(theirs)


def _compose(*overrides: str, sampling_defaults: bool = True) -> DictConfig:
    defaults = dataclasses.asdict(Config())
    if not sampling_defaults:
        defaults["sampling"] = {}
    ConfigStore.instance().store("keys", defaults)
    with _own_hydra():
        return compose("config", list(overrides))


_compose_once = functools.lru_cache(maxsize=16)(_compose)  # for the many calls to an LLM


def _resolve(
    arguments: list[str],
    config_dir: str | None,
    values: dict[str, Any] | None = None,
    save_rows: SaveRows | None = None,
) -> dict[str, Any]:
    overrides, texts = _separate_texts(arguments)
    texts |= values or {}
    if config_dir:
        path = local_path(config_dir, "--config-dir").absolute()
        if not path.is_dir():
            raise JobError(f"--config-dir {config_dir} is not a folder.")
        folder = json.dumps(f"file://{path}", ensure_ascii=False)
        overrides.append(f"hydra.searchpath=[{folder}]")
    try:
        # A user's own files may have changed since the last call.
        is_bundled = not any("hydra." in override for override in overrides)
        composed: Callable[..., DictConfig] = _compose_once if is_bundled else _compose
        tree = copy.deepcopy(composed(*overrides))
        recipe = {
            key: OmegaConf.select(tree, key, throw_on_resolution_failure=False)
            for key in ("data", *recipes.DATASET_KEYS, "fewshot.split", "fewshot.subset")
        }
        for key, value in texts.items():
            OmegaConf.update(tree, key, value, merge=False, force_add=True)
        if save_rows:
            rows_file = save_rows(_folder_of_runs(tree))
            texts["data"] = _literal(rows_file)
            tree.data = texts["data"]
        if OmegaConf.select(tree, "sampling.defaults") == "model" and tree.model:
            _apply_model_defaults(tree, composed(*overrides, sampling_defaults=False), texts)
        keys = cast(dict[str, Any], OmegaConf.to_container(tree, resolve=True))
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise JobError(f"The settings cannot be put together: {_reason(error)}") from None
    if any(recipe.values()) and isinstance(keys["fewshot"], dict):
        recipes.fit_to_data(keys, recipe, typed=texts)
    return keys


def _folder_of_runs(tree: DictConfig) -> Location:
    """The one that holds the job's output, which is known before its data is."""
    output = str(tree.output) if tree.output else None
    return Config(output=output, output_root=str(tree.output_root)).output_folder().parent


def _apply_model_defaults(tree: DictConfig, given: DictConfig, texts: dict[str, Any]) -> None:
    """A setting that was given stays, even if it equals our own default."""
    names = given.sampling.keys()
    for name, value in model_defaults(tree.model, tree.revision).items():
        if name not in names and f"sampling.{name}" not in texts:
            tree.sampling[name] = value


def _reason(error: BaseException) -> str:
    reason = str(error).partition("Config search path")[0].strip()
    if isinstance(error, GrammarParseError | InterpolationKeyError):
        return f"{reason}\n${{…}} refers to another key. For the text itself, write \\${{…}}."
    if isinstance(error, HydraException) and error.__cause__:
        return f"{reason}: {_reason(error.__cause__)}"
    return reason


def _separate_texts(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Overrides for Hydra, and the values of text keys."""
    require_known_keys(arguments)
    overrides = []
    texts = {}
    for argument in arguments:
        name, _, value = argument.partition("=")
        key = name.lstrip("+")
        if key in TEXT_KEYS:
            texts[key] = _text_value(key, value)
        elif key in GROUPS:
            overrides.append(f"{key}={value}")
        elif key.startswith("hydra."):
            overrides.append(argument)
        else:
            _hydra_value(key, value)  # for its clearer errors
            overrides.append(f"++{key}={value}")
    return overrides, texts


def _text_value(key: str, typed: str) -> str | list[str] | None:
    kind, is_list = TEXT_KEYS[key]
    if typed == "null":
        return [] if DEFAULTS[key] == [] else None
    if kind is Text.VERBATIM:
        return _shielded(typed)
    clean = _prose if kind is Text.PROSE else str
    if is_list and typed.startswith("["):
        return [clean(item) for item in _list_items(key, typed)]
    if QUOTED.fullmatch(typed):  # Hydra's users are used to an inner pair of quotes
        typed = _hydra_value(key, typed)
    return [clean(typed)] if is_list else clean(typed)


def _list_items(key: str, typed: str) -> list[str]:
    # Without Hydra, so that 1.0 and true stay text, and a path or a name needs no quotes.
    if unquoted := UNQUOTED_LIST.fullmatch(typed):
        return [item.strip() for item in unquoted[1].split(",")]
    items = _hydra_value(key, typed)
    if not all(isinstance(item, str) for item in items):
        raise JobError(f'{key} holds text, so quote its items: \'{key}=["007","true"]\'')
    return items


def _prose(text: str) -> str:
    r"""Reads \n as a newline and \\n as \n."""
    return _shielded(re.sub(r"\\(\\?)n", lambda match: r"\n" if match[1] else "\n", text))


def _shielded(text: str) -> str:
    """From interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _parsed(key: str, typed: str) -> Any:
    try:
        return OverridesParser.create().parse_override(f"{key}={typed}")
    except HydraException:
        raise JobError(
            f"Cannot read {key}={typed}. Put quotes around text inside a list, and around the "
            """whole for the shell, as in 'sampling.stop=["</think>","a, b"]'"""
        ) from None


def _hydra_value(key: str, typed: str) -> Any:
    override = _parsed(key, typed)
    if override.is_sweep_override():
        raise JobError(
            f"{key}={typed} gives several values. A list is written {key}=[{typed}], and a sweep "
            "needs -m."
        )
    return override.value()
