"""Finds a model's files, in a folder or on the Hub."""

import json
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from engine.errors import EngineError


def fetch(name: str, revision: str | None, patterns: list[str]) -> tuple[Path, str | None]:
    """The folder that holds these files of a model, and its commit if it is on the Hub.

    Unless `revision` is a commit, the first pattern names a file that must exist.
    """
    if (folder := Path(name).expanduser()).is_dir():
        return folder.absolute(), None
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or folder.exists():
        raise EngineError(f"There is no model folder at {folder.absolute()}.")
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import disable_progress_bars

    large = patterns[0].endswith((".safetensors", ".bin"))
    try:
        with nullcontext() if large else disable_progress_bars():
            if not re.fullmatch("[0-9a-f]{40}", revision or ""):
                # A file's own commit: a mirror's record of the branch can name one that it lacks.
                revision = Path(hf_hub_download(name, patterns[0], revision=revision)).parent.name
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except GatedRepoError:
        raise EngineError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, and then run "
            "`hf auth login` or set HF_TOKEN."
        ) from None
    except (OSError, ValueError) as error:
        raise EngineError(
            f"{name} is not a folder, and fetching it from the Hub failed. Check its spelling "
            f"and revision; a private model needs `hf auth login`. The Hub said: {error}"
        ) from None
    return folder, folder.name


def weight_files(name: str, folder: Path, commit: str | None, kinds: tuple[str, ...]) -> list[Path]:
    """The first of these files that there is, or the shards that its index names."""
    for kind in kinds:
        shards = set(read_json(folder / f"{kind}.index.json").get("weight_map", {}).values())
        names = sorted(shards) or [kind]
        if commit and not all((folder / file).exists() for file in names):
            fetch(name, commit, names)
        missing = [file for file in names if not (folder / file).is_file()]
        if not missing:
            return [folder / file for file in names]
        if shards:
            raise EngineError(f"{name} has no {missing[0]}, which its index names.")
    raise EngineError(f"{name} has no weights: no {' or '.join(kinds)}.")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise EngineError(f"{path} is not valid JSON: {error}") from None
