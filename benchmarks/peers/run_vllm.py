"""vLLM's CPU build: float32, eager, prefix caching."""

from vllm import LLM, SamplingParams

from benchmarks.peers.harness import Generate, Rows, measure


def load(model: str) -> Generate:
    llm = LLM(model, dtype="float32", enforce_eager=True, enable_prefix_caching=True)

    def generate(rows: Rows) -> int:
        keys = ("max_tokens", "n", "temperature")
        settings = [SamplingParams(ignore_eos=True, **{k: row[k] for k in keys}) for row in rows]
        results = llm.generate([row["prompt"] for row in rows], settings, use_tqdm=False)
        return sum(len(sample.token_ids) for result in results for sample in result.outputs)

    return generate


if __name__ == "__main__":
    measure(load)
