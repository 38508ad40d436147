"""The output's columns. They are declared before the first row, so every part has the same."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.errors import JobError
from pipeline.base.tables import take_rows
from pipeline.config.schema import Config
from pipeline.parsing.typed_json import TypedJson
from pipeline.sources.source import Columns
from pipeline.store.view import seen_name

TOP_LOGPROB = pa.struct({"token_id": pa.int32(), "token": pa.string(), "logprob": pa.float64()})
INDEXES = {"row_index": pa.int64(), "sample_index": pa.int32()}
RESULTS = {
    "rendered_prompt": pa.string(),
    "completion": pa.string(),
    "token_ids": pa.list_(pa.int32()),
    "finish_reason": pa.string(),
    "stop_reason": pa.string(),
    "prompt_tokens": pa.int32(),
    "completion_tokens": pa.int32(),
    "truncated_tokens": pa.int32(),
    "logprob": pa.float64(),
    "tokens": pa.list_(pa.string()),
    "token_logprobs": pa.list_(pa.float64()),
    "top_logprobs": pa.list_(pa.list_(TOP_LOGPROB)),
    "is_greedy": pa.bool_(),
    "choice": pa.string(),
    "choice_index": pa.int32(),
    "choice_logprobs": pa.list_(pa.float64()),
    "choice_token_counts": pa.list_(pa.int32()),
    "reasoning": pa.string(),
    "content": pa.string(),
    "tool_calls": pa.list_(pa.struct({"name": pa.string(), "arguments": pa.string()})),
    "json": pa.null(),  # each run's schema gives it a type
    "completions": pa.list_(pa.string()),
    "conversation": pa.string(),
    "embedding": pa.list_(pa.float32()),
    "scores": pa.list_(pa.float32()),
    "predicted_label": pa.string(),
    "error_code": pa.string(),
    "error": pa.string(),
    "request_hash": pa.string(),
}
SMALL_BYTES = 2**31 - 1  # a reader that joins more text than this needs 64-bit offsets
# A run has these only if it asks, and only then do they push an input column's name aside.
ASKED_FOR: dict[str, Callable[[Config], bool]] = {
    "rendered_prompt": lambda config: config.prompt.store,
    "reasoning": lambda config: config.splits_answers,
    "content": lambda config: config.splits_answers,
    "tool_calls": lambda config: "tool_calls" in config.parse,
    "json": lambda config: "json" in config.parse,
    "completions": lambda config: config.prompt.has_turns,
    "conversation": lambda config: config.prompt.has_turns,
    "embedding": lambda config: config.task.name == "embed",
    "scores": lambda config: config.task.name == "classify",
    "predicted_label": lambda config: config.task.name == "classify",
}
# Under every task, so that an input column has one name in all.
RESERVED = {*INDEXES, *RESULTS} - {*ASKED_FOR, "tokens"}


@dataclass(frozen=True)
class OutputColumns:
    schema: pa.Schema
    carried: dict[str, str]  # name in the output -> name in the input

    @classmethod
    def declare(
        cls, config: Config, inputs: Columns, most_bytes: int, batch: bool
    ) -> "OutputColumns":
        names = inputs.schema.names
        usual = [name for name in names if name not in inputs.details]
        keep = usual if config.keep_columns is None else config.keep_columns
        stored = {inputs.find(name, "keep_columns") for name in keep if names}
        stored -= {inputs.find(name, "drop_columns") for name in config.drop_columns if names}
        if batch:
            stored |= {"custom_id", "url"}  # the export needs them
        if batch and config.task.name == "embed":
            stored |= {"body"}  # for its encoding_format
        results = _results(config, batch and config.task.name == "generate")
        reserved = {*RESERVED, *results}
        if config.output_column:
            own = (*INDEXES, *results)
            reserved |= {seen_name(config.output_column, name).casefold() for name in own}
        carried: dict[str, str] = {}
        for name in filter(stored.__contains__, names):
            new = name
            # In any letter case, since SQL would take Completion for completion.
            while new.casefold() in reserved or (new != name and new in {*names, *carried}):
                new = f"input_{new}"
            carried[new] = name
            _require_storable(inputs.schema.field(name))

        types = {new: inputs.schema.field(name).type for new, name in carried.items()}
        types = INDEXES | types | results
        if most_bytes > SMALL_BYTES:
            types = {n: pa.large_string() if t == pa.string() else t for n, t in types.items()}
        return cls(pa.schema(types), carried)

    def table(self, records: list[dict[str, Any]], inputs: pa.Table, first_row: int) -> pa.Table:
        """The records, in order, each beside its row of `inputs`."""
        offsets = [record["row_index"] - first_row for record in records]
        if offsets != list(range(len(inputs))):
            inputs = take_rows(inputs, offsets)
        arrays = [
            inputs[self.carried[field.name]]
            if field.name in self.carried
            else pa.array([record.get(field.name) for record in records], field.type)
            for field in self.schema
        ]
        return pa.table(arrays, schema=self.schema)


def _results(config: Config, batch: bool) -> dict[str, pa.DataType]:
    task = config.task.name
    logprobs = config.sampling.logprobs
    per_row = batch or "logprobs" in config.sampling.from_columns
    present = {name: task == "choose" for name in RESULTS if name.startswith("choice")}
    present |= {"is_greedy": task == "score", "tokens": batch}
    present |= {"token_logprobs": per_row or logprobs is not None}
    present |= {"top_logprobs": per_row or bool(logprobs)}
    present |= {name: asks(config) for name, asks in ASKED_FOR.items()}
    types = {name: kind for name, kind in RESULTS.items() if present.get(name, True)}
    if "json" in types:
        types["json"] = TypedJson(str(config.sampling.json_schema)).type
    return types


def _require_storable(field: pa.Field) -> None:
    try:
        pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([field])).close()
    except pa.ArrowException as error:
        raise JobError(
            f"Parquet cannot hold the column {field.name!r}; name it in drop_columns. {error}"
        ) from None
