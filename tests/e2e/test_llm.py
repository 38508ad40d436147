"""A model that stays loaded: `pipeline.LLM`, and sweeps."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import pandas as pd
import psutil
import pytest

import pipeline
from pipeline import LLM, JobError
from pipeline.run import main
from tests.support.doubles import ForkedProcess
from tests.support.tiny import save_tiny

PROMPTS = ["one", "two and three", "four"]
SAMPLED = {"temperature": 0.8, "n": 2, "max_tokens": 6}
ENDLESS = {"max_tokens": 200, "ignore_eos": True, "temperature": 1.0, "n": 2000}


@pytest.fixture(scope="module", autouse=True)
def quick_workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.launch.worker.Process", ForkedProcess)
        yield


@pytest.fixture(scope="module")
def llm(tiny, quick_workers):
    with LLM(tiny, device="cpu", dp=2, max_tokens=4) as llm:
        yield llm


def pids(llm):
    return [worker.describe()["pid"] for worker in llm._session._pool.live]


def summary(output):
    return json.loads((output / "_run/summary.json").read_text())


def test_a_call_has_a_runs_columns_and_bits(llm, tiny, jsonl, tmp_path):
    before = pids(llm)
    llm.generate(["another job first"])
    run = pipeline.run_job(
        model=tiny, data=jsonl(PROMPTS), device="cpu", sampling=SAMPLED, output=tmp_path / "run"
    )
    pd.testing.assert_frame_equal(llm.generate(PROMPTS, **SAMPLED), run.load())
    assert pids(llm) == before


def test_every_kind_of_rows_gives_the_same_tokens(llm, jsonl):
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    kinds = [chats, [{"prompt": p} for p in PROMPTS], pd.DataFrame({"prompt": PROMPTS})]
    expected = llm.generate(PROMPTS)
    assert set(expected.completion_tokens) == {4}
    for rows in *kinds, jsonl(PROMPTS):
        assert list(llm.generate(rows).logprob) == list(expected.logprob)
    assert llm.generate([]).empty


def test_scoring_and_choosing(llm):
    plain = {"chat": False, "target_delimiter": ""}
    chosen = llm.choose(["x"], prompt=plain | {"choices": ["y", "z"]})
    rows = [{"prompt": "x", "answer": answer} for answer in "yz"]
    scored = llm.score(rows, prompt=plain | {"continuation_column": "answer"})
    assert list(scored.logprob) == list(chosen.choice_logprobs[0])


def test_its_keys_go_to_the_tasks_that_use_them(llm, tiny):
    choices = {"choices": ["y", "z"]}
    with LLM(tiny, device="cpu", prompt=choices, **SAMPLED) as both:
        pd.testing.assert_frame_equal(both.generate(PROMPTS), llm.generate(PROMPTS, **SAMPLED))
        pd.testing.assert_frame_equal(both.choose(["x"]), llm.choose(["x"], prompt=choices))
        with pytest.raises(JobError, match="temperature needs task=generate"):
            both.choose(["x"], temperature=0.8)


@pytest.mark.parametrize("task", ["generate", "choose"])
def test_so_do_the_keys_of_its_recipe(llm, tiny, file, tmp_path, task):
    choices = {"choices": ["y", "z"]}
    recipe = {"task": {"name": task}, "sampling": SAMPLED, "prompt": choices}
    file("conf/experiment/mine.yaml", f"# @package _global_\n{json.dumps(recipe)}")
    with LLM(tiny, device="cpu", experiment="mine", config_dir=str(tmp_path / "conf")) as both:
        pd.testing.assert_frame_equal(both.generate(PROMPTS), llm.generate(PROMPTS, **SAMPLED))
        assert both.choose(["x"]).logprob[0] == llm.choose(["x"], prompt=choices).logprob[0]
        with pytest.raises(JobError, match="needs task=generate"):
            both.score(["x"], experiment="samples")


def test_a_call_with_an_output_is_a_run_with_totals_of_its_own(llm, tmp_path):
    llm.generate(PROMPTS)
    rows = llm.generate(["a"], output=tmp_path / "kept", prompt={"chat": False})
    pd.testing.assert_frame_equal(pipeline.load(tmp_path / "kept"), rows)
    totals = summary(tmp_path / "kept")
    assert (totals["completion_tokens"], totals["computed_prompt_tokens"]) == (4, 2)


def test_a_call_with_an_output_root_is_kept_there(llm, tmp_path):
    rows = llm.generate(PROMPTS, output_root=tmp_path)
    (manifest,) = tmp_path.glob("*/_run/manifest.json")
    pd.testing.assert_frame_equal(pipeline.load(manifest.parents[1]), rows)


def test_a_mistake_leaves_it_usable(llm):
    before = pids(llm)
    with pytest.raises(JobError, match="temperatur"):
        llm.generate(PROMPTS, temperatur=1)
    with pytest.raises(JobError, match="remove the key data"):
        llm.generate(PROMPTS, data="other.jsonl")
    with pytest.raises(JobError, match="in a list"):
        llm.generate("Why is the sky blue?")
    with pytest.raises(JobError, match="Row 1 cannot be stored"):
        llm.generate(["a", {"prompt": object()}])
    assert len(llm.generate(PROMPTS)) == 3
    assert pids(llm) == before


def test_ctrl_c_leaves_it_usable_and_no_token_strays_into_the_next_call(llm):
    before = pids(llm)
    expected = llm.generate(PROMPTS, **SAMPLED)

    def interrupt_once_rows_run():
        while not any(worker.stats.running_rows for worker in llm._session._pool.live):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_once_rows_run, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, **ENDLESS)
    pd.testing.assert_frame_equal(llm.generate(PROMPTS, **SAMPLED), expected)
    assert pids(llm) == before


def test_a_worker_that_died_between_calls_is_replaced(llm):
    expected = llm.generate(PROMPTS)
    dead, other = pids(llm)
    os.kill(dead, signal.SIGKILL)
    llm._session._pool.live[0].join(10)
    pd.testing.assert_frame_equal(llm.generate(PROMPTS), expected)
    assert dead not in pids(llm) and other in pids(llm)


def test_closing_ends_the_workers_of_a_split_model(tiny):
    with LLM(tiny, device="cpu", pp=2) as llm:
        first = llm.generate(PROMPTS, **SAMPLED)
        pd.testing.assert_frame_equal(llm.generate(PROMPTS, **SAMPLED), first)
        (worker,) = pids(llm)
    assert not psutil.pid_exists(worker)
    with pytest.raises(JobError, match="closed"):
        llm.generate(PROMPTS)


def test_a_killed_program_leaves_no_process(tiny):
    script = "import sys, pipeline; llm = pipeline.LLM(sys.argv[1], device='cpu'); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-uc", script, str(tiny)], **pipes) as program:
        assert program.stdout.readline() == b"\n"
        family = program.children(recursive=True)
        program.kill()
    assert len(family) == 2
    _, left = psutil.wait_procs(family, timeout=20)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_a_sweep_loads_each_model_once(tiny, jsonl, tmp_path, stop):
    other = save_tiny(tmp_path / "other")
    keys = [f"model={tiny},{other}", "sampling.max_tokens=2,3", f"data={jsonl(PROMPTS)}"]
    assert main(["-m", *keys, "device=cpu", f"output_root={tmp_path}/runs"]) == 0
    workers = {}
    for output in (tmp_path / "runs").iterdir():
        (worker,) = summary(output)["workers"]
        workers.setdefault(output.name.split("-")[0], set()).add(worker["pid"])
    assert sorted(map(len, workers.values())) == [1, 1]
    assert len(set.union(*workers.values())) == 2
