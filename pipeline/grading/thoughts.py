"""Tells a completion that is all reasoning, where the prompt has the marker that began it."""

from typing import Any

from pipeline.parsing.reasoning import MARKERS
from pipeline.store.manifest import Manifest

GRAMMARS = {"json_schema", "regex"}


class Thoughts:
    def __init__(self, manifest: Manifest) -> None:
        self._can_reason = not _grammar_binds_all(manifest.settings)
        self._is_parsed = bool({"reasoning", "tool_calls"} & {*manifest.settings.get("parse", ())})
        self._opened = manifest.opens_thought
        self.columns = ["content"] if self._is_parsed else ["completion"]

    def is_unfinished(self, record: dict[str, Any]) -> bool:
        if not self._can_reason:
            return False
        if self._is_parsed:  # the parser saw this row's own prompt
            return record["content"] is None
        return self._opened and not any(each.end in record["completion"] for each in MARKERS)


def _grammar_binds_all(settings: dict[str, Any]) -> bool:
    """Then the completion is the answer from its first token, whatever the prompt has opened."""
    given = {key.removeprefix("sampling.") for key in settings}
    given.update(settings.get("sampling.from_columns", ()))
    return bool(given & GRAMMARS) and not given & {"grammar_after_reasoning", "thinking_budget"}
