"""Tells a completion that is all reasoning, where the prompt has the marker that began it."""

from typing import Any

from pipeline.config.validation import stored_sampling
from pipeline.parsing.reasoning import MARKERS
from pipeline.store.manifest import Manifest


class Thoughts:
    def __init__(self, manifest: Manifest) -> None:
        self._can_reason = not stored_sampling(manifest.config).grammar_binds_all
        results = set(manifest.output_schema.names) - manifest.carried.keys()
        self._is_parsed = "content" in results
        self._opened = manifest.opens_thought
        self.columns = ["content"] if self._is_parsed else ["completion"]

    def is_unfinished(self, record: dict[str, Any]) -> bool:
        if not self._can_reason:
            return False
        if self._is_parsed:  # the parser saw this row's own prompt
            return record["content"] is None
        return self._opened and not any(each.end in record["completion"] for each in MARKERS)
