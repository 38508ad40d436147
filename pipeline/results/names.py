"""Short names that tell runs apart."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.base.locations import Location
from pipeline.store.contents import Contents, differences

LONGEST_NAME = 60
PATH_KEYS = ("model", "tokenizer", "adapter", "data", "fewshot.data", "prompt.template_file")


def run_names(runs: Sequence[Contents]) -> list[str]:
    """By the settings that differ, if those are few and tell them apart, or else by folder."""
    settings = [
        [f"{key}={value}" for value in _shortened(key, values)]
        for key, values in differences(runs).items()
    ]
    names = [" ".join(own) for own in zip(*settings, strict=True)]
    readable = all(len(name) <= LONGEST_NAME and name.isprintable() for name in names)
    if readable and len(set(names)) == len(runs):
        return names
    return distinct_names([run.storage.root for run in runs])


def distinct_names(folders: Sequence[Location]) -> list[str]:
    """The shortest ends of their paths that tell them apart."""
    places = [folder.resolve() if isinstance(folder, Path) else folder for folder in folders]
    return _distinct_ends([str(place) for place in places])


def _shortened(key: str, values: list[Any]) -> list[str]:
    texts = ["null" if value is None else str(value) for value in values]
    return _distinct_ends(texts) if key in PATH_KEYS else texts


def _distinct_ends(names: list[str]) -> list[str]:
    # Not by pathlib, which would take a slash from a URL.
    paths = [tuple(name.rstrip("/").split("/")) for name in names]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return ["/".join(path[-depth:]) for path in paths]
