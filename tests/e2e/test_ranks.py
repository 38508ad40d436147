"""Tensor and pipeline parallelism, with real processes."""

import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

import pipeline
from engine import Engine, EngineError, Request, SamplingParams
from engine.models.sharding import ParallelConfig
from pipeline.status import status
from pipeline.store.contents import Contents
from tests.support.doubles import PagedExecutor, limits
from tests.support.engines import load
from tests.support.jobs import no_weights, summary
from tests.support.model_files import save_adapter, to_bin
from tests.support.stopping import with_fixed_steps
from tests.support.tiny import largest_error, load_reference, save_model

JOB = ["sampling.temperature=1", "sampling.logprobs=0", "sampling.n=2", "engine.kv_cache_gib=0.01"]
JOB += ["engine.max_num_batched_tokens=23", "launcher.max_restarts=0"]
PROMPTS = [[*range(10, 10 + length)] for length in (1, 7, 8, 9, 60, 61)]
MANY = pytest.mark.slow


@pytest.fixture
def data(jsonl):
    return jsonl([{"prompt": prompt} for prompt in PROMPTS])


def assert_matches(output, reference):
    rows = pipeline.load(output)
    assert len(rows) == 2 * len(PROMPTS)
    for row in rows.itertuples():
        answer = row.token_ids.tolist(), row.token_logprobs.tolist()
        assert largest_error(reference, PROMPTS[row.row_index], *answer) < 1e-4


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama biases", {"tp": 2}),
        ("gpt_bigcode", {"tp": 2}),
        pytest.param("gpt_bigcode", {"tp": 8}, marks=MANY),
        pytest.param("gemma3_text", {"tp": 2, "pp": 2}, marks=MANY),
        pytest.param("phi3", {"dp": 2, "tp": 2}, marks=MANY),
        pytest.param("glm", {"tp": 4}, marks=MANY),
        pytest.param("gpt2", {"tp": 2, "pp": 2}, marks=MANY),
        pytest.param("qwen3_moe", {"tp": 4}, marks=MANY),
        pytest.param("mixtral", {"tp": 2}, marks=MANY),
    ],
    ids=str,
)
def test_tensor_ranks_match_transformers_and_keep_their_bits(run, tmp_path, data, name, layout):
    model = save_model(tmp_path / "model", name, num_attention_heads=max(4, layout["tp"]))
    output = run(*JOB, model=model, data=data, **layout)
    assert_matches(output, load_reference(model))
    assert status(Contents.at(output))["numerics"][0]["tp"] == layout["tp"]
    tuning = "engine.max_num_seqs=3", "engine.max_num_batched_tokens=5"
    other = run(*JOB, *tuning, model=model, data=data, tp=layout["tp"])
    assert pq.read_table(other) == pq.read_table(output)


@pytest.mark.parametrize(
    ("name", "pp"),
    [
        ("qwen3_5_text", 3),
        pytest.param("gemma4_text small", 2, marks=MANY),
        pytest.param("gpt_oss", 2, marks=MANY),
    ],
)
def test_stages_with_different_caches_share_prefixes_and_change_no_bit(
    run, tmp_path, jsonl, name, pp
):
    rows = [{"prompt": [*range(10, 110), *prompt[::-1]]} for prompt in PROMPTS]
    job = [*JOB, f"model={save_model(tmp_path / 'model', name)}", f"data={jsonl(rows)}"]
    job.append("sampling.max_tokens=20")
    staged, whole = run(*job, pp=pp), run(*job, "engine.prefix_cache=false")
    assert pq.read_table(staged) == pq.read_table(whole)
    assert summary(staged)["computed_prompt_tokens"] < 0.5 * sum(len(r["prompt"]) for r in rows)


@pytest.mark.parametrize(("name", "pp"), [("gpt2", 2), pytest.param("qwen3", 3, marks=MANY)])
def test_stages_change_no_bit(run, tmp_path, data, name, pp):
    model = save_model(tmp_path / "model", name, num_hidden_layers=5)
    job = [*JOB, f"model={model}", f"data={data}", "sampling.frequency_penalty=0.3"]
    staged, whole = run(*job, "engine.kv_cache_gib=0.0002", pp=pp), run(*job)
    assert pq.read_table(staged) == pq.read_table(whole)
    assert (
        summary(staged)["workers"][0]["weight_bytes"] < summary(whole)["workers"][0]["weight_bytes"]
    )


def test_each_rank_merges_its_slice_of_an_adapter_into_its_slice_of_a_bin(
    run, copy, tmp_path, data
):
    reference = save_adapter(copy, tmp_path / "adapter")
    output = run(*JOB, model=to_bin(copy, 2), adapter=tmp_path / "adapter", data=data, tp=2)
    assert_matches(output, reference)


def test_ranks_score_as_one_process_does(run, data):
    job = ["task=choose", "prompt.choices=[yes,no]", "engine.max_num_batched_tokens=23"]
    whole, split = (
        pipeline.load(run(*job, data=data, **keys)) for keys in ({}, {"tp": 2, "pp": 2})
    )
    assert abs(whole.logprob - split.logprob).max() < 1e-4 and whole.choice.equals(split.choice)


def test_every_stage_has_a_step_to_work_on():
    engine = Engine(PagedExecutor(limits(stages=4, steps_in_flight=4)))
    for index in range(16):
        engine.add(Request(index, [index], SamplingParams(max_tokens=30)))
    sizes = [(len(engine.step()), len(engine._in_flight)) for _ in range(60)]
    assert set(sizes[20:]) == {(4, 3)}


def test_layers_divide_unevenly_and_weights_are_counted(tiny):
    engine = load(tiny)
    spec = engine.executor.forward.model.spec
    assert ParallelConfig().weights(spec) * 4 == pytest.approx(engine.limits.weight_bytes, rel=0.05)
    spec = type("Spec", (), {"layers": 7, "last_cut": 6})
    assert [ParallelConfig(1, 3, rank).layers(spec) for rank in (2, 1, 0)] == [
        range(3),
        range(3, 5),
        range(5, 7),
    ]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"tp": 3}, "divide the model's 4 attention heads. These can: tp=2 pp=1, tp=1 pp=2"),
        ({"pp": 4}, "only 2 layers. These can: tp=4 pp=1, tp=2 pp=2."),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_those_that_can(run, layout, message):
    with pytest.raises(EngineError, match=message):
        run(engine=no_weights, **layout)


@dataclass
class LosesARank:
    """Once, in the middle of a job, signals the other rank's engine."""

    marker: Path
    number: int

    def __call__(self, config):
        engine = Engine.load(with_fixed_steps(config))
        submit = engine.executor.submit

        def counted(step):
            if engine.stats.steps == 9 and not self.marker.exists():
                peers = psutil.Process(os.getppid()).parent().children()
                (other,) = [p for p in peers if p.pid != os.getppid() and p.status() != "zombie"]
                self.marker.write_text(str(other.pid))
                other.children()[0].send_signal(self.number)
            return submit(step)

        engine.executor.submit = counted
        return engine


@pytest.mark.parametrize(
    ("layout", "number", "cause"),
    [
        ("tp=2", signal.SIGKILL, "was killed by SIGKILL"),
        pytest.param("pp=2", signal.SIGKILL, "was killed by SIGKILL", marks=MANY),
        pytest.param("tp=2", signal.SIGSTOP, "hung: it has not answered", marks=MANY),
    ],
)
def test_a_dead_rank_ends_its_replica_and_is_named(
    run, tmp_path, data, caplog, layout, number, cause
):
    job, marker = [*JOB, layout, f"data={data}", "launcher.max_restarts=1"], tmp_path / "marker"
    if number == signal.SIGSTOP:
        job.append("launcher.stall_seconds=6")
    output = run(*job, engine=LosesARank(marker, number))
    assert "lost its rank 1" in caplog.text
    assert f"pid {marker.read_text()}), which {cause}" in caplog.text
    assert pq.read_table(output) == pq.read_table(run(*job))
    assert not any(psutil.pid_exists(worker["pid"]) for worker in summary(output)["workers"])


def on_reference_kernels(config):
    return Engine.load(replace(config, tuning=replace(config.tuning, kernels="reference")))


def test_ranks_with_different_kernels_are_refused(run, data):
    with pytest.raises(pipeline.JobError, match="ranks need the same kernels"):
        run(*JOB, data=data, tp=2, engine=on_reference_kernels)
