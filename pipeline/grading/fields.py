"""Finds what `eval.*` keys name among a run's columns, and notes which columns must be read."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from pipeline.base.errors import JobError
from pipeline.config.schema import Task
from pipeline.grading.thoughts import Thoughts
from pipeline.prompts.expressions import Expression
from pipeline.sources.source import match_column
from pipeline.store.manifest import Manifest
from pipeline.store.view import seen_names

Record = dict[str, Any]
Field = Callable[[Record], Any]


class Fields:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.task: str = manifest.config["task"]["name"]
        self.stored: list[str] = manifest.output_schema.names
        self.wanted = {"row_index", "sample_index", "finish_reason", "error_code"}
        # Each maps a name to the stored column. They differ where an input's name is a result's.
        self._by_own_name = {seen: name for name, seen in seen_names(manifest).items()}
        self._by_own_name |= {name: name for name in self.stored}
        self._by_input_name = {name: new for new, name in manifest.carried.items()}

    def read(self, *columns: str) -> None:
        self.wanted.update(columns)

    def graded(self, source: str | None) -> Field:
        """What `eval.column` names, or else the completion. An unfinished thought is no answer."""
        if not source:
            self.require_completion("Give eval.column, as in eval.column=predicted_label.")
        source = source or "completion"
        field = self.result(source, "eval.column")
        if self._by_own_name.get(source) != "completion":
            return field
        thoughts = Thoughts(self._manifest)
        self.read(*thoughts.columns)
        return lambda record: "" if thoughts.is_unfinished(record) else field(record)

    def require_completion(self, advice: str) -> None:
        if Task(self._manifest.config["task"]["name"]).pools:
            raise JobError(f"task={self.task} gives no completion to grade. {advice}")

    def result(self, source: str, key: str) -> Field:
        """`source` is a column or an expression. Of two that share a name, the run's own wins."""
        return self._field(source, key, self._by_input_name | self._by_own_name)

    def input(self, source: str, key: str) -> Field:
        """The same, but the input's column wins."""
        return self._field(source, key, self._by_own_name | self._by_input_name)

    def choices(self) -> Field:
        """The row's choices, or None where the run has not stored them."""
        prompt = self._manifest.config["prompt"]
        if prompt["choices"]:
            return lambda _: prompt["choices"]
        column = match_column(prompt["choices_column"] or "choices", list(self._by_input_name))
        return self.input(column, "prompt.choices_column") if column else lambda _: None

    def earlier_indexes(self) -> list[str]:
        """In a chain, the columns with each earlier stage's `row_index`."""
        schema = self._manifest.output_schema
        named = [name for name in self._manifest.carried if name.endswith("_row_index")]
        found = [name for name in named if pa.types.is_integer(schema.field(name).type)]
        self.read(*found)
        return found

    def _field(self, source: str, key: str, stored_as: dict[str, str]) -> Field:
        expression = Expression(source, key, list(stored_as))
        columns = {name: stored_as[name] for name in expression.names.values()}
        self.read(*columns.values())
        return lambda record: expression({name: record[own] for name, own in columns.items()})
