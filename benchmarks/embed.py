"""Embeds texts of mixed length, against sentence-transformers: `python -m benchmarks.embed`."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

import pipeline
from benchmarks import peers, workloads
from engine import EngineConfig, open_checkpoint

KINDS = 4  # of text, from each problem


def texts_of(problems: list[workloads.Row], count: int) -> list[str]:
    """In turn a question's last sentence, a question, a first step, and a whole worked problem."""

    def text(index: int) -> str:
        problem = problems[index // KINDS % len(problems)]
        question, answer = problem["question"], problem["answer"]
        kinds = question.split(". ")[-1], question, answer.split("\n")[0], f"{question}\n{answer}"
        return kinds[index % KINDS]

    return [text(index) for index in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--gsm8k", type=Path, help="a folder of test*.jsonl")
    parser.add_argument("--rows", type=int, default=5000)
    args = parser.parse_args()

    texts = texts_of(workloads.read_gsm8k(args.gsm8k, "test"), args.rows)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "texts.jsonl")
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        output = Path(folder, "run")
        run = pipeline.run_job(
            model=args.model, data=data, output=output, task="embed", device="cpu"
        )
        rows = run.load()
        seconds = json.loads(Path(run, "_run/summary.json").read_text())["generate_seconds"]
        model = open_checkpoint(EngineConfig(args.model, task="embed")).folder
        peer = peers.run_sentence_transformers(model, data)

    lengths = rows.prompt_tokens
    difference = np.abs(np.stack(rows.embedding) - peer["embeddings"]).max()
    print(f"{len(rows):,} texts of {lengths.min()} to {lengths.max()} tokens: {lengths.sum():,}")
    print(f"Arriero: {len(rows) / seconds:.1f} texts/s")
    print(f"Peer, in batches of {peer['batch_size']}: {len(rows) / peer['seconds']:.1f} texts/s")
    print(f"Ratio: {peer['seconds'] / seconds:.2f}. Largest difference: {difference:.1e}")


if __name__ == "__main__":
    main()
