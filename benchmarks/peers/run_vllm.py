"""vLLM's CPU build: eager, prefix caching, and float32 unless a last argument names a dtype."""

import sys

from vllm import LLM, SamplingParams

from benchmarks.peers.harness import Generate, Rows, measure


def load(model: str) -> Generate:
    dtype = sys.argv[-1] or "float32"
    llm = LLM(model, dtype=dtype, enforce_eager=True, enable_prefix_caching=True)

    def generate(rows: Rows) -> int:
        keys = ("max_tokens", "n", "temperature")
        settings = [SamplingParams(ignore_eos=True, **{k: row[k] for k in keys}) for row in rows]
        results = llm.generate([row["prompt"] for row in rows], settings, use_tqdm=False)
        return sum(len(sample.token_ids) for result in results for sample in result.outputs)

    return generate


if __name__ == "__main__":
    measure(load)
