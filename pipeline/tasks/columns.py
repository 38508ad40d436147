"""The output's columns. They are declared before the first row, so every part has the same."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pipeline.config import Config
from pipeline.sources import Columns

TOP_LOGPROB = pa.struct({"token_id": pa.int32(), "token": pa.string(), "logprob": pa.float64()})
INDEXES = {"row_index": pa.int64(), "sample_index": pa.int32()}
RESULTS = {
    "completion": pa.string(),
    "token_ids": pa.list_(pa.int32()),
    "finish_reason": pa.string(),
    "stop_reason": pa.string(),
    "prompt_tokens": pa.int32(),
    "completion_tokens": pa.int32(),
    "truncated_tokens": pa.int32(),
    "logprob": pa.float64(),
    "token_logprobs": pa.list_(pa.float64()),
    "top_logprobs": pa.list_(pa.list_(TOP_LOGPROB)),
    "error_code": pa.string(),
    "error": pa.string(),
    "request_hash": pa.string(),
}
SMALL_BYTES = 2**31 - 1  # a reader that joins more text than this needs 64-bit offsets
# Some are held for scoring tasks, so that an input column has one name under every task.
RESERVED = {*INDEXES, *RESULTS, "is_greedy", "choice", "choice_index"}
RESERVED |= {"choice_logprobs", "choice_token_counts"}


@dataclass(frozen=True)
class OutputColumns:
    schema: pa.Schema
    carried: dict[str, str]  # name in the output -> name in the input

    @classmethod
    def declare(cls, config: Config, inputs: Columns, most_bytes: int) -> "OutputColumns":
        names = inputs.schema.names
        keep = names if config.keep_columns is None else config.keep_columns
        stored = {inputs.find(name, "keep_columns") for name in keep if names}
        stored -= {inputs.find(name, "drop_columns") for name in config.drop_columns if names}
        carried: dict[str, str] = {}
        for name in filter(stored.__contains__, names):
            new = name
            # In any letter case, since SQL would take Completion for completion.
            while new.casefold() in RESERVED or (new != name and new in {*names, *carried}):
                new = f"input_{new}"
            carried[new] = name

        results, sampling = dict(RESULTS), config.sampling
        if "logprobs" not in sampling.from_columns:
            if not sampling.logprobs:
                del results["top_logprobs"]
            if sampling.logprobs is None:
                del results["token_logprobs"]
        types = {new: inputs.schema.field(name).type for new, name in carried.items()}
        types = INDEXES | types | results
        if most_bytes > SMALL_BYTES:
            types = {n: pa.large_string() if t == pa.string() else t for n, t in types.items()}
        return cls(pa.schema(types), carried)

    def table(self, records: list[dict[str, Any]], inputs: pa.Table, first_row: int) -> pa.Table:
        """Each record, beside its row of `inputs`."""
        rows = pa.array([record["row_index"] - first_row for record in records], pa.int64())
        arrays = [
            inputs[self.carried[field.name]].take(rows)
            if field.name in self.carried
            else pa.array([record.get(field.name) for record in records], field.type)
            for field in self.schema
        ]
        return pa.table(arrays, schema=self.schema)
