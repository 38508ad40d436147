"""Whether a launch asks for the job that its output already holds."""

from typing import Any

from pipeline.base.errors import JobError
from pipeline.base.fingerprints import is_by_etag
from pipeline.base.locations import Location
from pipeline.config.schema import DEFAULTS, Config
from pipeline.store.manifest import Manifest

# These keys only say where something is. Its fingerprint is compared instead, so it may move.
LOCATIONS = {
    "model": ("model", "revision"),
    "tokenizer": ("tokenizer", "model", "revision"),
    "adapter": ("adapter",),
    "fewshot": ("fewshot.data", "data", "data_revision"),
    "data": ("data", "data_revision"),
    "prompt.template": ("prompt.template", "prompt.template_file"),
}


def require_same_job(
    config: Config, fingerprints: dict[str, Any], manifest: Manifest, output: Location
) -> None:
    """Only the fingerprints that are given are compared."""
    changes = _changed_settings(config, manifest)
    for name, fingerprint in fingerprints.items():
        if fingerprint != manifest.fingerprints.get(name):
            changes.append(_other_content(name, fingerprint, manifest))
    if not changes:
        return
    advice = "Undo the difference to resume it, or choose another output"
    if not config.prompt.has_turns:
        advice += f"; reuse=[{output}] then copies the results that still apply"
    raise JobError(
        f"{output} holds a different job: {'; '.join(changes)}. Nothing was changed. {advice}."
    )


def pinned_commits(config: Config, manifest: Manifest) -> dict[str, str]:
    """The commits that the run began with, for whatever is still named in the same way."""
    now = config.settings()
    return {
        name: commit
        for name, commit in manifest.commits.items()
        if all(now.get(key) == manifest.settings.get(key) for key in LOCATIONS[name])
    }


def _changed_settings(config: Config, manifest: Manifest) -> list[str]:
    old = DEFAULTS | manifest.settings
    new = DEFAULTS | config.settings()
    located = {key for keys in LOCATIONS.values() for key in keys}
    changes = [
        f"{key} was {old[key]!r} and is now {new.get(key)!r}"
        for key in old
        if key not in located and old[key] != new.get(key)
    ]
    model_impl = config.engine.model_impl
    if model_impl not in ("auto", manifest.model_impl):
        changes.append(f"engine.model_impl was {manifest.model_impl} and is now {model_impl}")
    return changes


def _other_content(name: str, fingerprint: Any, manifest: Manifest) -> str:
    was_streamed = name == "data" and is_by_etag(manifest.fingerprints[name])
    if was_streamed and not is_by_etag(fingerprint):
        before = manifest.settings["data"]
        return f"data was streamed from {before}, and a copy cannot be checked against its ETags"
    return f"{name} has other content than before"
