"""Multiple choice against lm-evaluation-harness, and the cost of a schema:
`python -m benchmarks.evals`."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
import pandas as pd

import pipeline
from benchmarks import peers, workloads
from engine import Checkpoint

TEMPLATE = (
    "{% for s in shots %}{{ s.question }} {{ s.choices[s.answer] }}\n\n{% endfor %}{{ question }}"
)


def closed(**properties: Any) -> dict[str, Any]:
    extra = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties, **extra}


SCHEMA = closed(
    name={"type": "string", "maxLength": 20},
    animal=closed(kind={"enum": ["cat", "dog", "bird"]}, tame={"type": "boolean"}),
    ages={
        "type": "array",
        "items": {"type": "integer", "minimum": 0, "maximum": 99},
        "maxItems": 2,
    },
)


def write_choices(items: list[workloads.Row], path: Path) -> None:
    """Each GSM8K question with its result and three wrong ones, under letters."""
    chance = random.Random(0)
    with path.open("w") as file:
        for item in items:
            right = int(item["answer"].rpartition("####")[2].replace(",", ""))
            options = chance.sample([right, right + 1, right + 10, 2 * right + 3], 4)
            lines = [f"{letter}. {option}" for letter, option in zip("ABCD", options, strict=True)]
            question = "\n".join([item["question"], *lines, "Answer:"])
            row = {"question": question, "choices": [*"ABCD"], "answer": options.index(right)}
            print(json.dumps(row), file=file)


def summary(run: pipeline.Run) -> dict[str, Any]:
    return json.loads(Path(run, "_run/summary.json").read_text())


def choices(args: argparse.Namespace, folder: Path) -> None:
    for split, count in (("train", 5), ("test", args.rows or 200)):
        write_choices(workloads.read_gsm8k(args.gsm8k, split)[:count], folder / f"{split}.jsonl")
    run = pipeline.run_job(
        model=args.model,
        task="choose",
        data=folder / "test.jsonl",
        fewshot={"n": 5, "data": folder / "train.jsonl"},
        prompt={"template": TEMPLATE},
        output=folder / "choices",
    )
    rows, seconds = run.load(), summary(run)["generate_seconds"]
    print(f"Arriero: {seconds:.1f} s, accuracy {(rows.choice_index == rows.answer).mean():.3f}")
    for size in args.batch_sizes:
        peer = peers.run_lm_eval(Checkpoint(args.model).folder, folder, size)
        error = abs(np.stack(rows.choice_logprobs) - peer["logprobs"]).max()
        print(
            f"lm-evaluation-harness, batches of {size}: {peer['seconds']:.1f} s, "
            f"{peer['seconds'] / seconds:.1f} times ours; accuracy {peer['accuracy']:.3f}; "
            f"log-likelihoods within {error:.1e} of ours",
            flush=True,
        )


def schema(args: argparse.Namespace, folder: Path) -> None:
    """The run without the schema samples just as many tokens for each row."""
    rows = pd.DataFrame({"prompt": ["Describe a pet in JSON."] * (args.rows or 1000)})
    job = {"model": args.model, "output_root": folder}
    sampling = {"temperature": 1.0, "max_tokens": 96}
    shaped = pipeline.run_job(data=rows, sampling=sampling | {"json_schema": SCHEMA}, **job)
    table = shaped.load()
    stopped = table.completion[table.finish_reason == "stop"]
    validator = jsonschema.Draft202012Validator(SCHEMA)
    valid = sum(validator.is_valid(json.loads(text)) for text in stopped)
    free = pipeline.run_job(
        data=rows.assign(max_tokens=table.completion_tokens),
        sampling=sampling | {"ignore_eos": True, "from_columns": ["max_tokens"]},
        **job,
    )
    ours, plain = (
        s["completion_tokens"] / s["generate_seconds"] for s in map(summary, (shaped, free))
    )
    print(
        f"Of {len(table):,} rows, {len(stopped):,} stop and {valid:,} of those validate. "
        f"{ours:.0f} tokens/s, against {plain:.0f} without the schema: {ours / plain - 1:+.1%}"
    )


def main() -> None:
    parts = {"choices": choices, "schema": schema}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gsm8k", type=Path, help="a folder of train*.jsonl and test*.jsonl")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[1, 4, 16])
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in args.parts:
            parts[part](args, Path(folder))


if __name__ == "__main__":
    main()
