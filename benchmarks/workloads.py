"""Four jobs made from GSM8K, and the least work that each can take."""

import argparse
import json
import os
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.models.sharding import ParallelConfig
from engine.models.spec import Spec

Row = dict[str, Any]
NAMES = ("plain", "fewshot", "grouped", "passk")
EXAMPLE_POOL = 256


def read_gsm8k(folder: Path | None, split: str) -> list[Row]:
    """From `<folder>/<split>*.jsonl`, or else from the Hub."""
    if folder is None:
        from datasets import load_dataset

        return list(load_dataset("openai/gsm8k", "main", split=split))
    paths = sorted(folder.glob(f"{split}*.jsonl"))
    if not paths:
        raise SystemExit(f"{folder} has no {split}*.jsonl")
    return [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]


def build(train: list[Row], test: list[Row], rows: int) -> dict[str, list[Row]]:
    """Each row's `prefix` is the part of its prompt that other rows share."""

    def ask(index: int, examples: list[Row], **settings: float) -> Row:
        item = test[index % len(test)]
        prefix = "".join(
            "Question: {question}\nAnswer: {answer}\n\n".format_map(example) for example in examples
        )
        return {
            "prefix": prefix,
            "prompt": prefix + "Question: {question}\nAnswer:".format_map(item),
            "max_tokens": len(item["answer"]) // 3,  # about the length of the real answer
            "n": 1,
            "temperature": 0.0,
            **settings,
        }

    chance = random.Random(0)
    rubrics = [chance.sample(train[:EXAMPLE_POOL], 4) for _ in range(max(1, rows // 8))]
    grouped = [ask(i, rubrics[i % len(rubrics)], max_tokens=8) for i in range(rows)]
    chance.shuffle(grouped)
    return {
        "plain": [ask(i, []) for i in range(rows)],
        "fewshot": [ask(i, train[:8]) for i in range(rows)],
        "grouped": grouped,
        "passk": [ask(i, train[:2], n=8, temperature=0.8) for i in range(len(rubrics))],
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gsm8k", type=Path, help="a folder of train*.jsonl and test*.jsonl")
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)


def from_arguments(args: argparse.Namespace) -> dict[str, list[Row]]:
    jobs = build(read_gsm8k(args.gsm8k, "train"), read_gsm8k(args.gsm8k, "test"), args.rows)
    return {name: jobs[name] for name in args.workloads}


def print_table(columns: dict[str, dict[str, str]]) -> None:
    """In Markdown. Each workload's column has a cell for some of the labels."""
    print("| |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for label in dict.fromkeys(label for column in columns.values() for label in column):
        print("|", label, "|", " | ".join(c.get(label, "") for c in columns.values()), "|")


@dataclass(frozen=True)
class LeastWork:
    prompt_tokens: int
    completion_tokens: int
    operations: int


def distinct_positions(prompts: list[list[int]]) -> list[int]:
    """Those of the tokens to compute, if every common prefix is computed once."""
    positions: list[int] = []
    previous: list[int] = []
    for prompt in sorted(prompts):
        positions += range(len(os.path.commonprefix([previous, prompt])), len(prompt))
        previous = prompt
    return positions


def least_work(rows: list[Row], prompts: list[list[int]], spec: Spec) -> LeastWork:
    """With every common prefix computed once, and the last layer finished only for logits."""
    positions = distinct_positions(prompts)
    decoded = [
        position
        for row, prompt in zip(rows, prompts, strict=True)
        for position in [*range(len(prompt), len(prompt) + row["max_tokens"] - 1)] * row["n"]
    ]
    last_layer = spec.weights_in(spec.layers - 1, ParallelConfig())
    rest = sum(last_layer.get(module, 0) for module in ("attention_out", "gate", "up", "down"))
    multiply_adds = (
        len(positions + decoded) * (spec.layers * spec.layer_weights - rest)
        + (len(rows) + len(decoded)) * (rest + spec.hidden_size * spec.vocab_size)
        + sum(position + 1 for position in positions + decoded) * spec.key_weights * spec.layers
    )
    generated = sum(row["max_tokens"] * row["n"] for row in rows)
    return LeastWork(len(positions), generated, round(2 * multiply_adds))
