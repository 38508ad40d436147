"""lm-evaluation-harness on its Transformers back end, in float32, with a task of local files."""

import json
import sys
import time
from pathlib import Path

import lm_eval
from lm_eval.models.huggingface import HFLM


def main(model: str, folder: str, batch_size: str, result: str) -> None:
    task = {
        "task": "choices",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {s: f"{folder}/{s}.jsonl" for s in ("train", "test")}},
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": 5,
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    peer = HFLM(model, dtype="float32", device="cpu", batch_size=int(batch_size))
    loglikelihood, seconds = peer.loglikelihood, []

    def timed(requests: list[object]) -> object:
        start = time.perf_counter()
        answers = loglikelihood(requests)
        seconds.append(time.perf_counter() - start)
        return answers

    peer.loglikelihood = timed
    found = lm_eval.simple_evaluate(peer, tasks=[task], log_samples=True)
    samples = sorted(found["samples"]["choices"], key=lambda sample: sample["doc_id"])
    figures = {
        "seconds": sum(seconds),
        "accuracy": found["results"]["choices"]["acc,none"],
        "logprobs": [[value for value, _ in sample["filtered_resps"]] for sample in samples],
    }
    Path(result).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
