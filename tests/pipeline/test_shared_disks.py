"""The store on imitations of BeeGFS, AFS, NFS and SMB, and its drafts as readers meet them."""

import errno
import os
import stat
from pathlib import Path

import datasets
import duckdb
import pandas as pd
import polars as pl
import pytest

import pipeline
from pipeline import doctor, report
from pipeline.store.disk import Disk
from tests.support.doubles import Script
from tests.support.launches import Launch


def failure(code):
    return OSError(code, os.strerror(code))


def within_a_folder(move):
    def refusing(source, target):
        if Path(source).parent != Path(target).parent:
            raise failure(errno.EXDEV)
        move(source, target)

    return refusing


def done_but_denied(move, code):
    def denying(source, target):
        move(source, target)
        raise failure(code)

    return denying


def stale(operation, times):
    left = iter(range(times))

    def failing(*arguments):
        if next(left, None) is not None:
            raise failure(errno.ESTALE)
        return operation(*arguments)

    return failing


def test_a_run_on_a_disk_with_every_quirk(run, jsonl, monkeypatch):
    def sync_only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise failure(errno.EINVAL)

    monkeypatch.setattr(os, "link", within_a_folder(done_but_denied(os.link, errno.EEXIST)))
    monkeypatch.setattr(os, "replace", within_a_folder(done_but_denied(os.replace, errno.ENOENT)))
    monkeypatch.setattr(os, "fsync", sync_only_files)
    job = {"data": jsonl(["12", "34", "56"]), "engine": Script(seconds_per_step=0.02)}
    output = run("prompt.chat=false", "sampling.max_tokens=3", "checkpoint.seconds=0.01", **job)
    assert pipeline.load(output).completion.tolist() == ["<s>12", "<s>34", "<s>56"]
    assert report.main([str(output)]) == 0
    assert doctor._try_to_publish(output) == "hard links work"
    assert not [*output.rglob(".*")]


def test_doctor_says_when_a_run_could_not_start(tmp_path, monkeypatch):
    def refuse(*_):
        raise failure(errno.EPERM)

    monkeypatch.setattr(os, "link", refuse)
    assert doctor._try_to_publish(tmp_path).startswith("cannot hold a run")


@pytest.mark.parametrize("code", [errno.EEXIST, errno.EIO, errno.ETIMEDOUT, errno.ESTALE])
def test_what_is_on_disk_says_who_won(tmp_path, monkeypatch, code):
    monkeypatch.setattr(os, "link", done_but_denied(os.link, code))
    disk = Disk(tmp_path)
    assert [disk.publish("name", data) for data in (b"first", b"second")] == [True, False]
    assert disk.read("name") == b"first"


def test_a_link_or_sync_that_really_fails_is_an_error(tmp_path, monkeypatch):
    def fail(*_):
        raise failure(errno.EINVAL)

    for name in ("link", "fsync"):
        monkeypatch.setattr(os, name, fail)
        with pytest.raises(OSError, match="Invalid argument"):
            Disk(tmp_path).publish("name", b"")
        monkeypatch.undo()
    assert not os.listdir(tmp_path)


@pytest.fixture
def launches(tmp_path):
    return [Launch(Disk(tmp_path)) for _ in range(2)]


@pytest.mark.parametrize("times", [1, 100])
@pytest.mark.parametrize("operation", ["read_bytes", "exists", "unlink"])
def test_a_stale_lease_neither_ends_a_launch_nor_changes_hands(
    launches, monkeypatch, operation, times
):
    first, second = launches
    assert first.takes(0)
    monkeypatch.setattr(Path, operation, stale(getattr(Path, operation), times))
    assert not second.takes(0)
    assert second.takes(1)


def test_a_launch_never_waits_for_its_own_lease(launches, monkeypatch):
    first, second = launches
    with monkeypatch.context() as patch:  # the link is denied, and cannot be seen at once either
        patch.setattr(os, "link", done_but_denied(os.link, errno.EEXIST))
        patch.setattr(Path, "read_bytes", stale(Path.read_bytes, 100))
        assert not first.takes(0)
    assert first.takes(0)
    assert not second.takes(0)


def test_leftovers_are_no_launches_and_hold_no_lease(launches, tmp_path):
    first, second = launches
    assert second.takes(0)
    card = next(tmp_path.glob("_run/*/owners/*"))
    for name in (".0123.tmp", ".nfs0001"):
        card.with_name(name).write_bytes(card.read_bytes())
    card.with_name("0123").write_bytes(b"")
    next(tmp_path.glob("_run/*/claims/0.0")).write_bytes(b"\xff\x00")
    assert first.takes(0)
    assert first.peers.workers == 2


def test_every_reader_passes_over_a_draft(run, jsonl, tmp_path, monkeypatch):
    output = run(data=jsonl(["a", "b", "c"]), engine=Script())
    monkeypatch.setattr(Disk, "link", lambda *_: None)  # as if killed before the link
    monkeypatch.setattr(Disk, "remove", lambda *_: None)
    Disk(output).publish("part-000003.parquet", b"PAR1, and no more")
    assert len([*output.glob(".*")]) == 1
    parts = f"{output}/*.parquet"
    cache = tmp_path / "cache"
    found = [
        pipeline.load(output),
        pd.read_parquet(output),
        pl.read_parquet(parts),
        duckdb.read_parquet(parts).fetchall(),
        datasets.load_dataset("parquet", data_files=parts, split="train", cache_dir=cache),
    ]
    assert [len(rows) for rows in found] == [3] * 5
