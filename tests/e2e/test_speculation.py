"""`engine.speculation` in whole jobs."""

import logging
import re

import pyarrow.parquet as pq
import pytest

from engine import Engine, EngineError
from engine.speculation.costs import Costs
from pipeline import LLM, plan
from pipeline.base.errors import JobError
from pipeline.config import overrides
from tests.support.doubles import Script
from tests.support.draft_models import save_confident, save_relative
from tests.support.jobs import no_weights, summary
from tests.support.pooled import save_pooled
from tests.support.stopping import KilledAt, StopsAt
from tests.support.tiny import byte_tokenizer, save_model, sentencepiece_tokenizer

JOB = ["sampling.temperature=1", "sampling.n=2", "sampling.max_tokens=60", "sampling.logprobs=2"]
JOB += ["sampling.ignore_eos=true", "sampling.stop=[a]", "engine.max_num_seqs=3", "limit=6"]
OFF = "engine.speculation=off"
CACHE = re.compile(r"a cache of ([\d,]+) tokens")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_confident(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def draft(target, tmp_path_factory):
    return save_relative(target, tmp_path_factory.mktemp("draft") / "model", padding=45)


def untimed(config):
    """A tiny draft model costs as much as its target, so by the clock it would soon rest."""
    engine = Engine.load(config)
    engine._speculator._costs = Costs()
    return engine


def test_killed_and_resumed_with_any_drafts_a_job_equals_one_without(
    run, stop, target, draft, capsys
):
    job = [*JOB, f"model={target}"]
    expected = run(*job, OFF)
    assert summary(expected)["drafted_tokens"] == 0 and "Speculation" not in capsys.readouterr().out

    output = stop(*job, "engine.speculation=ngram", engine=StopsAt(30))
    assert summary(output)["drafted_tokens"] > 0
    job += [f"output={output}", f"engine.speculation={draft}"]
    with pytest.raises(JobError, match="killed"):
        run(*job, "checkpoint.seconds=0.01", "launcher.max_restarts=0", engine=KilledAt(20))
    assert pq.read_table(run(*job, engine=untimed)) == pq.read_table(expected)

    totals = summary(output)
    assert totals["resumed_tokens"] and 0 < totals["accepted_tokens"] <= totals["drafted_tokens"]
    line = "Speculation: {accepted_tokens:,} of {drafted_tokens:,} draft tokens".format(**totals)
    assert line in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp=2", "tp=2", "pp=2"])
def test_a_draft_model_serves_every_layout(run, target, draft, layout):
    job = [*JOB, f"model={target}", layout]
    output = run(*job, f"engine.speculation={draft}", engine=untimed)
    assert summary(output)["accepted_tokens"] > 0
    assert pq.read_table(output) == pq.read_table(run(*job, OFF))


def test_it_is_no_part_of_a_jobs_identity_and_yaml_may_say_off(file, tmp_path):
    file("experiment/plain.yaml", "# @package _global_\nengine:\n  speculation: off\n")
    config = overrides.parse(["model=m", "experiment=plain"], str(tmp_path))
    assert config.engine.speculation == "off"
    assert config.output_folder() == overrides.parse(["model=m"]).output_folder()


@pytest.mark.slow
def test_an_llm_keeps_its_draft_model_until_a_call_changes_the_key(run, target, draft, tmp_path):
    with LLM(target, device="cpu", engine={"speculation": draft}, max_tokens=60) as llm:
        (loaded,) = llm._session._pool.live
        drafted = llm.generate(["Why?"], output=tmp_path / "on")
        assert llm._session._pool.live == [loaded] and summary(tmp_path / "on")["drafted_tokens"]
        plain = llm.generate(["Why?"], output=tmp_path / "off", engine={"speculation": False})
        assert plain.equals(drafted) and not summary(tmp_path / "off")["drafted_tokens"]


def test_what_cannot_speculate_is_refused_before_weights_load(run, tiny, copy, tmp_path):
    def refusal(speculation, **keys):
        with pytest.raises((JobError, EngineError), match="engine.speculation") as caught:
            run(f"engine.speculation={speculation}", engine=no_weights, **keys)
        return str(caught.value)

    assert "There is no model folder" in refusal(tmp_path / "absent")
    assert "cannot be a URL" in refusal("https://127.0.0.1/draft")
    hybrid = save_model(tmp_path / "hybrid", "qwen3_5_text")
    assert "has a recurrent state" in refusal("ngram", model=hybrid)
    assert "model_impl=eager" in refusal(tiny, **{"engine.model_impl": "eager"})
    save_pooled(tmp_path / "bert", "bert")
    assert "generates no tokens" in refusal(tiny, model=tmp_path / "bert", task="embed")
    sentencepiece_tokenizer().save_pretrained(copy)
    assert "has another vocabulary" in refusal(copy)
    for path in copy.glob("tokenizer*"):
        path.unlink()
    assert "needs a tokenizer of its own" in refusal(copy)


def test_plan_counts_a_draft_model_whose_added_tokens_differ(tiny, copy, tmp_path, capsys):
    def cache_tokens(*keys):
        job = [f"model={tiny}", f"output={tmp_path}/out", "plan.memory_gib=8", *keys]
        assert plan.main(job) == 0
        return [int(n.replace(",", "")) for n in CACHE.findall(capsys.readouterr().out)]

    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(copy)
    (alone,) = cache_tokens()
    beside, drafts = cache_tokens(f"engine.speculation={copy}")
    assert beside + drafts < alone and beside == pytest.approx(7 * drafts, rel=0.01)


def advice(caplog, word):
    lines = [line for line in caplog.messages if word in line]
    caplog.clear()
    return lines


def test_a_task_that_generates_nothing_says_that_drafts_have_no_effect(run, caplog):
    caplog.set_level(logging.INFO, "pipeline")
    run("engine.speculation=ngram", task="score", limit=1)
    assert advice(caplog, "speculation") == [
        "engine.speculation=ngram has no effect, since task=score generates no tokens."
    ]


def test_only_a_new_run_with_no_dtype_hears_that_bfloat16_is_faster(run, caplog, monkeypatch):
    def hints(*keys, is_faster=True):
        monkeypatch.setattr("pipeline.model.advice.bfloat16_is_much_faster", lambda: is_faster)
        output = run(*keys, limit=2, engine=Script())
        return output, len(advice(caplog, "dtype=bfloat16"))

    monkeypatch.setattr("pipeline.model.advice.has_amx", lambda: False)
    caplog.set_level(logging.INFO, "pipeline")
    output, count = hints("dp=2")
    assert count == 1
    (output / "part-000000.parquet").unlink()
    for keys in (f"output={output}", "dtype=float32", "quantization=int8"):
        assert hints(keys)[1] == 0
    assert hints(is_faster=False)[1] == 0


@pytest.mark.parametrize(("dtype", "count"), [("auto", 1), ("bfloat16", 1), ("float32", 0)])
def test_a_new_run_hears_of_amx(run, caplog, monkeypatch, dtype, count):
    monkeypatch.setattr("pipeline.model.advice.has_amx", lambda: True)
    caplog.set_level(logging.INFO, "pipeline")
    run(f"dtype={dtype}", limit=2, engine=Script())
    assert len(advice(caplog, "dtype=bfloat16 engine.kernels=amx")) == count
