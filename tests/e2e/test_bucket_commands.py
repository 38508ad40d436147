"""Every command, and the Python interface, on runs that live in a bucket."""

import functools
import json
import re
import shlex
import signal
import threading
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pandas as pd
import pytest

import pipeline
from pipeline import LLM, JobError, doctor, export, plan, report, slurm, status
from pipeline import eval as eval_command
from pipeline import run as run_command
from pipeline.base import signals
from pipeline.base.errors import Stopped
from pipeline.cli.exits import STOPPED
from tests.support.doubles import Script
from tests.support.jobs import no_weights, says
from tests.support.s3 import KEY_ID, SECRET, LoopbackServer

ROWS = [{"prompt": f"row {index}", "answer": index % 2} for index in range(4)]
WRITES = {"put", "put_if_absent", "delete", "multipart"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(run, tmp_path, monkeypatch):
    """A URL that is taken for a path leaves a folder behind."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(signals, "listen", lambda: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    yield
    assert not [*(tmp_path / "here").iterdir()]


@pytest.fixture
def twins(run, jsonl, s3):
    """One job, on a disk and in a bucket."""
    job = {"data": jsonl(ROWS), "engine": says("1")}
    return run(**job), str(run(output=f"{s3.url}/a run", **job))


def printed(command, capsys, *words):
    capsys.readouterr()
    assert command.main([str(word) for word in words]) == 0
    return capsys.readouterr().out


def test_looking_gives_what_a_disk_gives_and_writes_nothing(twins, s3, capsys, tmp_path):
    folder, url = twins
    s3.requests.clear()
    pd.testing.assert_frame_equal(pipeline.load(url), pipeline.load(folder))
    assert pipeline.load(Path(url), ["prompt"], [("answer", "=", 1)]).prompt.tolist() == [
        "row 1",
        "row 3",
    ]
    assert printed(status, capsys, url, "--verify") == printed(status, capsys, folder)
    found = json.loads(printed(eval_command, capsys, folder, url, "eval.grader=number", "--json"))
    assert [each["metrics"]["accuracy"]["value"] for each in found["runs"]] == [0.5, 0.5]
    assert found["comparisons"][0]["second"] == url
    printed(report, capsys, url, folder, "--output", tmp_path / "new/page.html")
    assert "row 3" in (tmp_path / "new/page.html").read_text()
    assert not WRITES & s3.counts.keys()

    assert printed(report, capsys, url).strip() == f"{url}/_run/report.html"
    assert b"row 3" in s3.storage("a run").read("_run/report.html")
    assert status.main([f"{s3.url}/absent"]) == 1
    assert f"There is no run in {s3.url}/absent" in capsys.readouterr().err


def test_runs_on_streamed_and_local_rows_are_compared(run, jsonl, s3, capsys, caplog, tmp_path):
    local = run(data=jsonl(ROWS), engine=says("1"))
    streamed = run(data=s3.upload(jsonl(ROWS), "rows.jsonl"), engine=says("0"))
    (comparison,) = pipeline.evaluate(local, streamed, grader="number").comparisons
    assert (comparison.rows, comparison.better, comparison.worse) == (4, 2, 2)
    printed(report, capsys, local, streamed, "--output", tmp_path / "page.html")
    for text in (caplog.text, (tmp_path / "page.html").read_text()):
        assert "may or may not have the same data" in text
        assert "have different data" not in text


def test_every_format_is_exported_from_and_to_a_bucket(twins, s3, capsys, tmp_path):
    folder, url = twins
    for name in ("a.parquet", "a.jsonl", "a.jsonl.gz", "a.csv"):
        options = ["--where", "answer == 1"]
        printed(export, capsys, folder, tmp_path / name, *options)
        printed(export, capsys, url, tmp_path / f"down/{name}", *options)
        printed(export, capsys, url, f"{s3.url}/up/{name}", *options)
        expected = (tmp_path / name).read_bytes()
        assert (tmp_path / f"down/{name}").read_bytes() == s3.storage("up").read(name) == expected
    assert pd.read_csv(tmp_path / "a.csv").row_index.tolist() == [1, 3]

    before = s3.storage("up").read("a.csv")
    refused = {
        "At row 3": [f"{s3.url}/up/a.csv", "--where", "1 / (3 - row_index)"],
        "for a part": [f"{url}/all.parquet"],
        "must end in": ["s3://a.csv"],
    }
    for reason, arguments in refused.items():
        assert export.main([url, *arguments]) == 1
        assert reason in capsys.readouterr().err
    assert s3.storage("up").read("a.csv") == before


def test_an_export_never_replaces_the_input(run, jsonl, s3, capsys):
    data = s3.upload(jsonl(ROWS), "in/rows.jsonl")
    for name in (data, f"{s3.url}/in", f"{s3.url}/in/*.jsonl"):
        assert export.main([str(run(data=name, engine=Script())), data]) == 1
        assert "is this run's input" in capsys.readouterr().err


def test_reuse_and_chaining(twins, run, jsonl, s3):
    folder, url = twins
    again = run(data=jsonl(ROWS[::-1], "other.jsonl"), reuse=f"[{url}]", engine=says("2"))
    assert pipeline.load(again).completion.tolist() == ["1"] * 4

    job = {"prompt.template": "{{ completion }}!", "engine": Script()}
    chained = run(data=url, output=f"{s3.url}/next", **job)
    pd.testing.assert_frame_equal(pipeline.load(chained), pipeline.load(run(data=folder, **job)))


def test_a_sweep_and_globs(tiny, jsonl, s3, capsys):
    job = [f"model={tiny}", f"data={jsonl(ROWS)}", "task=score", "device=cpu"]
    job += ["-m", "limit=2,3", f"output={s3.url}/all"]
    assert f"Output: {s3.url}/all/" in printed(plan, capsys, *job)
    assert not s3.storage().names()
    assert "against limit=2" in printed(run_command, capsys, *job)

    s3.storage("all").put("notes/a.txt", b"no run")
    for pattern in ("all/*", "a?l/*-rows-*"):
        rows = pipeline.load(f"{s3.url}/{pattern}")
        assert rows.limit.value_counts().to_dict() == {2: 2, 3: 3}
    urls = list(rows.run.unique())
    pd.testing.assert_frame_equal(pipeline.load(urls), rows)
    assert len(pipeline.evaluate(f"{s3.url}/all/*").comparisons) == 1
    with pytest.raises(JobError, match="matches no run"):
        pipeline.load(f"{s3.url}/*")


def test_the_commands_in_messages_work(run, jsonl, s3, capsys):
    job = {"data": jsonl(ROWS), "output": f"{s3.url}/a run"}
    run("eval.grader=number", "eval.answer_column=absent", engine=says("1"), **job)
    command = re.search("`python -m pipeline.eval (.*?)`", capsys.readouterr().out)[1]
    words = [*shlex.split(command), "eval.answer_column=answer"]
    assert "50.0%" in printed(eval_command, capsys, *words)

    with pytest.raises(JobError, match="holds a different job") as caught:
        run("limit=2", engine=no_weights, **job)
    reuse = re.search(r"reuse=\[.*?\]", str(caught.value))[0]
    reused = run("limit=2", reuse, data=job["data"], engine=says("2"))
    assert pipeline.load(reused).completion.tolist() == ["1", "1"]


def test_rows_in_memory_find_their_run_from_any_machine(tiny, s3, tmp_path, monkeypatch):
    job = {"device": "cpu", "output_root": f"{s3.url}/all", "sampling": {"max_tokens": 3}}
    first = pipeline.run_job(model=tiny, data=ROWS, **job)
    assert first.complete and str(first.path.parent) == f"{s3.url}/all"

    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "elsewhere"))
    with LLM(tiny, **job) as llm:
        s3.requests.clear()
        pd.testing.assert_frame_equal(llm.generate(ROWS), first.load())
        assert not [each for each in s3.requests if each.kind in WRITES and "part-" in each.key]
        assert s3.storage("all").names() == [first.path.name]
        for rows in (first, first.path):
            scored = llm.score(rows, output=first.path.parent / "scored", reuse=first)
            assert scored.input_completion.tolist() == first.load().completion.tolist()


def test_slurm_sees_progress_and_counts_idle_runs(twins, s3, monkeypatch):
    url = s3.storage("a run").root
    assert slurm._progress([url]) == (True, 4, 0)
    assert slurm._progress([url, url.parent / "not begun"]) == (False, 4, 0)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv(slurm.CHAIN, "7")
    assert [slurm._count_idle_runs(url, idle) for idle in (True, True, False)] == [1, 2, 0]


@pytest.mark.parametrize("outage", [False, True])
def test_slurm_queues_a_job_again_at_its_time_limit(tiny, s3, monkeypatch, outage):
    released = threading.Event()

    class Tasks:
        received = {signal.SIGUSR1}

        def run(self, step):
            s3.fault = lambda request: None if not outage or released.wait() else "503"
            return STOPPED

    queued = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv(slurm.CHAIN, "7")
    monkeypatch.setattr(slurm, "Tasks", Tasks)
    monkeypatch.setattr(slurm, "BUCKET_SECONDS", 0.2 if outage else 60)
    monkeypatch.setattr(slurm, "plan_step", lambda *_: None)
    monkeypatch.setattr(slurm, "_describe_job", lambda: {"Restarts": "0", "JobState": "RUNNING"})
    monkeypatch.setattr(slurm, "_queue_again", lambda job, script, words: queued.append(words))
    arguments = [f"model={tiny}", f"output={s3.url}/a"]
    with pytest.raises(Stopped, match="the time limit"):
        slurm.run_batch("run.sbatch", arguments)
    released.set()
    assert queued == [arguments]
    assert s3.storage("a").read("_run/idle-7") == (None if outage else b"1")


def test_doctor_tries_the_bucket(s3, capsys):
    text = printed(doctor, capsys, s3.url)
    assert "conditional puts work" in text and s3.endpoint in text
    s3.ignores_conditions = True
    text += printed(doctor, capsys, s3.url)
    assert "cannot hold a run" in text
    assert SECRET not in text and KEY_ID not in text


def test_no_secret_is_shown_or_stored(tiny, jsonl, s3, tmp_path, capsys, caplog):
    files = functools.partial(SimpleHTTPRequestHandler, directory=jsonl(ROWS).parent)
    with LoopbackServer(files) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
        job = [f"model={tiny}", "device=cpu", "sampling.max_tokens=2", f"output_root={s3.url}/all"]
        for command, signature in ((plan, "hush1"), (run_command, "hush2"), (run_command, "hush3")):
            assert command.main([*job, f"data={server.endpoint}/rows.jsonl?sig={signature}"]) == 0
        assert run_command.main([*job, f"data={server.endpoint}/absent.jsonl?sig=hush4"]) == 1
    (name,) = s3.storage("all").names()
    assert report.main([f"{s3.url}/all/{name}"]) == 0

    stored = [path for path in s3.download("all", tmp_path / "all").rglob("*") if path.is_file()]
    assert {".html", ".json", ".log"} <= {path.suffix for path in stored}
    texts = [path.read_text(errors="replace") for path in stored]
    everything = "".join([name, *texts, *capsys.readouterr(), caplog.text])
    assert "rows.jsonl" in everything
    assert not [secret for secret in ("hush", SECRET, KEY_ID) if secret in everything]
