"""Success means that the input as hashed is all in the output, as it is on disk then."""

import os
import shutil
import time

import pandas as pd
import pytest

import pipeline
from pipeline.base.errors import JobError
from pipeline.base.fingerprints import Fingerprints
from pipeline.config.schema import Config
from pipeline.launch.supervisor import Supervisor
from pipeline.prepare.preparation import Preparation
from pipeline.sources.opening import open_source
from pipeline.sources.watch import DataWatch
from pipeline.store.disk import Disk
from tests.support.doubles import Script


def rewrite_unseen(path):
    """Other content, with the same size and mtime."""
    before = path.stat()
    time.sleep(0.02)  # the file system's clock moves in ticks
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def append(path):
    with path.open("a") as file:
        file.write('{"prompt": "late"}\n')


def after(monkeypatch, owner, method, change, times=1):
    original, calls = getattr(owner, method), iter(range(times))

    def changing(*arguments):
        result = original(*arguments)
        if next(calls, None) is not None:
            change()
        return result

    monkeypatch.setattr(owner, method, changing)


@pytest.fixture
def data(jsonl, tmp_path):
    (tmp_path / "data").mkdir()
    return jsonl(["aa", "bb", "cc"], "data/a.jsonl")


@pytest.fixture
def job(data, tmp_path):
    return {"data": data.parent, "output": tmp_path / "out", "engine": Script()}


def watch_of(data, output):
    watch = DataWatch(open_source(Config(data=str(data))), output)
    return watch, watch.fingerprint(Fingerprints({}))


def add_file(path):
    shutil.copy(path, path.with_name("b.jsonl"))


@pytest.mark.parametrize("change", [append, rewrite_unseen, add_file, os.remove])
def test_data_that_changes_between_the_scan_and_the_hash(tiny, data, job, monkeypatch, change):
    after(monkeypatch, Preparation, "_scan", lambda: change(data))
    preparation = Preparation(Config(model=str(tiny), data=str(job["data"])), Disk(job["output"]))
    with pytest.raises(JobError, match="changed while it was being read: .*[ab].jsonl was"):
        preparation.build_job("cpu", None)
    assert not job["output"].exists()


@pytest.mark.parametrize("change", [append, rewrite_unseen, os.remove])
def test_data_that_changes_under_a_read(data, tmp_path, change):
    watch, _ = watch_of(data, tmp_path / "out")
    with pytest.raises(JobError, match="changed during the run: .*a.jsonl was"), watch.reading():
        change(data)
        raise JobError("Not valid JSON.")


@pytest.mark.parametrize("change", [append, rewrite_unseen, add_file, os.remove])
def test_data_that_changes_after_the_last_read(data, tmp_path, change):
    watch, _ = watch_of(data.parent, tmp_path / "out")
    change(data)
    with pytest.raises(JobError, match="changed during the run"):
        watch.require_same_content()


def test_there_is_no_success_until_the_data_is_restored(run, job, data, monkeypatch):
    after(monkeypatch, Supervisor, "run", lambda: add_file(data))
    with pytest.raises(JobError, match="b.jsonl was added"):
        run(**job)
    assert not (job["output"] / "_SUCCESS").exists()
    data.with_name("b.jsonl").unlink()
    assert (run(**job) / "_SUCCESS").exists()
    rewrite_unseen(data)
    with pytest.raises(JobError, match="data has other content"):
        run(**job)


def test_a_chmod_a_link_and_the_output_under_a_glob_change_nothing(run, tmp_path, monkeypatch):
    pd.DataFrame({"prompt": ["a", "b"]}).to_parquet(data := tmp_path / "a.parquet")
    after(
        monkeypatch,
        Preparation,
        "build_job",
        lambda: (data.chmod(0o400), os.link(data, f"{data}~")),
    )
    output = run(data=f"'{tmp_path}/**/*.parquet'", engine=Script())
    assert pipeline.load(output).prompt.tolist() == ["a", "b"] and (output / "_SUCCESS").exists()


def test_a_partition_is_part_of_the_fingerprint(tmp_path):
    pd.DataFrame({"prompt": ["a"], "lang": ["en"]}).to_parquet(tmp_path, partition_cols=["lang"])
    _, before = watch_of(tmp_path, tmp_path / "out")
    (tmp_path / "lang=en").rename(tmp_path / "lang=de")
    assert watch_of(tmp_path, tmp_path / "out")[1] != before


def test_parts_that_are_lost_during_the_run_are_computed_again(run, job, monkeypatch):
    def damage():
        deleted, flipped, replaced = sorted(job["output"].glob("part-*"))
        shutil.copy(deleted, replaced)
        deleted.unlink()
        content = bytearray(flipped.read_bytes())
        content[30] ^= 1
        flipped.write_bytes(content)

    after(monkeypatch, Supervisor, "run", damage)
    output = run("prompt.chat=false", "sampling.max_tokens=3", **job)
    assert pipeline.load(output).completion.tolist() == ["<s>aa", "<s>bb", "<s>cc"]
    assert (output / "_SUCCESS").exists()


def test_parts_that_keep_being_lost_end_the_launch(run, job, monkeypatch):
    after(monkeypatch, Supervisor, "run", (job["output"] / "part-000001.parquet").unlink, times=2)
    with pytest.raises(JobError, match="keep being deleted or damaged"):
        run(**job)
    assert not (job["output"] / "_SUCCESS").exists()
    (for_peers,) = job["output"].glob("_run/*/failed-checks")
    assert "keep being deleted or damaged" in for_peers.read_text()


@pytest.mark.parametrize("moment", ["_turn", "run"])
def test_an_output_folder_that_is_removed(run, job, monkeypatch, moment):
    after(monkeypatch, Supervisor, moment, lambda: shutil.rmtree(job["output"]))
    with pytest.raises(JobError, match="was removed or moved during the run"):
        run(**job)
    assert not job["output"].exists()


@pytest.mark.parametrize(
    ("name", "owner"), [("model.safetensors", "model"), ("chat_template.jinja", "tokenizer")]
)
def test_a_worker_that_loads_other_files_gets_no_rows(run, job, copy, monkeypatch, name, owner):
    after(monkeypatch, Preparation, "build_job", lambda: rewrite_unseen(copy / name))
    with pytest.raises(JobError, match=f"files of the {owner} changed during the run"):
        run(**job, model=copy)
    assert not list(job["output"].glob("part-*"))


def test_a_template_file_is_read_once(run, job, tmp_path, monkeypatch):
    (template := tmp_path / "t.jinja").write_text("A{{ prompt }}")
    after(monkeypatch, Preparation, "_scan", lambda: template.write_text("B{{ prompt }}"))
    keys = [f"prompt.template_file={template}", "prompt.chat=false", "sampling.max_tokens=3"]
    assert pipeline.load(run(*keys, **job)).completion.tolist() == ["<s>Aa", "<s>Ab", "<s>Ac"]
    with pytest.raises(JobError, match="prompt.template has other content"):
        run(*keys, **job)
