"""Drafts through the Triton kernels, and through graphs."""

from dataclasses import replace

from engine import EngineConfig, Request, SamplingParams, Tuning
from engine.execution.runner import Runner
from tests.interpreted.test_engine import RecordingCuda
from tests.support.drafters import assert_drafts_change_nothing
from tests.support.engines import load
from tests.support.tiny import save_tiny


def test_drafts_in_graphs_give_the_bits_of_eager_steps_without(tmp_path, monkeypatch, unproved):
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    model = save_tiny(tmp_path, "qwen3", head_dim=16, num_key_value_heads=1, **window)
    # A step with more decodes and drafts than slots does not fit its graph.
    tuning = Tuning("triton", kv_cache_gib=0.001, max_num_batched_tokens=16, max_num_seqs=6)
    monkeypatch.setattr("engine.execution.graphs.capture_sizes", lambda most: [8, most])
    cuda = RecordingCuda(monkeypatch)
    runner = Runner(EngineConfig(str(model), tuning=tuning, steps_in_flight=2), cuda)
    for cache in runner.forward.memory.caches:
        cache.fill_(float("nan"))
    verified = []

    def submit(step):
        replays = len(cuda.replayed)
        wait = Runner.submit(runner, step)
        if step.draft_chunks:
            verified.append("graph" if len(cuda.replayed) > replays else "eager")
        return wait

    runner.submit = submit
    params = SamplingParams(max_tokens=12, temperature=1, logprobs=1)
    jobs = [
        # Long enough for its draft tokens to read their keys together, and across a segment's end.
        Request(0, [*range(10, 70)], params),
        Request(1, [9], replace(params, max_tokens=6, frequency_penalty=1)),
    ]
    assert_drafts_change_nothing(load(model, kernels="triton"), jobs, runner)
    assert set(verified) == {"graph", "eager"}
