"""Runs in a bucket on a real server: spot machines, outages, and copies to and from a disk."""

import json
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from pipeline.base import signals
from pipeline.base.errors import JobError, Stopped
from pipeline.launch import dispatcher, supervisor, write_buffer
from pipeline.prepare.job import Input
from pipeline.store.contents import Contents
from tests.support.doubles import Script
from tests.support.jobs import no_weights
from tests.support.processes import wait_until
from tests.support.s3 import KEY_ID, SECRET
from tests.support.stopping import StopsAt

ROOT = Path(__file__).parents[2]
ECHO = ["prompt.chat=false", "sampling.max_tokens=2", "checkpoint.unit_rows=200"]


def records(output):
    return list(Contents.at(output).records())


def summary(output):
    return Contents.at(output).launches.latest()


def test_three_machines_that_are_killed_at_random(run, s3, tiny, jsonl, tmp_path):
    keys = ["sampling.temperature=1", "sampling.max_tokens=40", "sampling.ignore_eos=true"]
    keys += ["sampling.logprobs=1", "checkpoint.unit_rows=4", "checkpoint.seconds=0.3"]
    data = jsonl([f"row {number}" for number in range(120)])
    expected = records(run(*keys, data=data))
    keys += ["engine.max_num_seqs=4", "device=cpu", "model=model", "data=rows.jsonl"]
    s3.fail_at_random(0.05)
    s3.latency = 0.01
    machines = []

    def start():
        home = tmp_path / f"machine{len(machines)}"
        shutil.copytree(tiny, home / "model")
        shutil.copy(data, home)
        command = [sys.executable, "-m", "tests.support.spot_machine", *keys, f"output={s3.url}"]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        machines.append(subprocess.Popen(command, cwd=home, env=environment))
        return machines[-1]

    def checkpoints():
        return sum(request.kind == "put" and "/spills/" in request.key for request in s3.requests)

    chance = random.Random(0)
    try:
        live = [start() for _ in range(3)]
        for _ in range(3):
            goal = checkpoints() + chance.randrange(3, 12)
            while checkpoints() < goal:
                assert [machine.poll() for machine in live] == [None] * 3
                time.sleep(0.05)
            live.pop(0).kill()
            live.append(start())
        assert [machine.wait(600) for machine in live] == [0, 0, 0]
    finally:
        for machine in machines:
            machine.kill()
            machine.wait()
    finished = Contents.at(s3.url, verify=True)
    assert finished.succeeded and records(s3.url) == expected
    assert sum(launch["resumed_tokens"] for launch in finished.launches.all()) > 0
    assert not finished.checkpoints.shards()


@pytest.fixture
def outage(s3, monkeypatch):
    """It begins as the first shard is read. `meanwhile(shards read)` runs on another thread."""
    monkeypatch.setattr(supervisor, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(dispatcher, "LEASE_PATIENCE_SECONDS", 0.2)
    shards = []
    read = Input.read
    checks = []

    def begin(meanwhile):
        def read_in_outage(rows, shard):
            if not shards:
                s3.down = True
                checks.append(threads.submit(meanwhile, shards))
            shards.append(shard)
            return read(rows, shard)

        monkeypatch.setattr(Input, "read", read_in_outage)

    with ThreadPoolExecutor() as threads:
        yield begin
    s3.down = False
    assert [check.result() for check in checks] == [None]


def test_the_engine_goes_on_through_an_outage(run, s3, jsonl, outage):
    def meanwhile(shards):
        try:
            wait_until(lambda: len(shards) == 20)
        finally:
            s3.down = False

    outage(meanwhile)
    output = run(*ECHO, data=jsonl(["a"] * 4000), output=s3.url, engine=Script())
    assert [row["completion"] for row in records(output)] == ["<s>a"] * 4000
    assert summary(output)["completion_tokens"] == 2 * 4000
    assert not s3.storage(Contents.at(output).home).names("claims")


def test_a_full_buffer_holds_back_the_input(run, s3, jsonl, outage, monkeypatch):
    monkeypatch.setattr(write_buffer, "MOST_BYTES", 1)
    refusals = []
    is_full = write_buffer.WriteBuffer.is_full.fget

    def noted(buffer):
        refusals.append(is_full(buffer))
        return refusals[-1]

    def meanwhile(shards):
        try:
            wait_until(lambda: sum(refusals) > 200)
            assert len(shards) < 80
        finally:
            s3.down = False

    monkeypatch.setattr(write_buffer.WriteBuffer, "is_full", property(noted))
    outage(meanwhile)
    # A worker may have asked for three windows before its first part arrives: 73 of these shards.
    keys = [*ECHO[:2], "checkpoint.unit_rows=50"]
    output = run(*keys, data=jsonl(["a"] * 4000), output=s3.url, engine=Script())
    assert Contents.at(output).succeeded


@pytest.mark.parametrize("patience", [0, 3], ids=["long outage", "short outage"])
def test_a_signal_in_an_outage_says_what_is_unsaved(
    run, stop, s3, jsonl, outage, monkeypatch, caplog, patience
):
    def meanwhile(shards):
        wait_until(lambda: len(shards) == 20)
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(supervisor, "SAVE_SECONDS", 0.5)
    monkeypatch.setattr("pipeline.store.buckets.retries.PATIENCE_AFTER_SIGNAL", patience)
    outage(meanwhile)
    signals.listen()
    with pytest.raises(Stopped):
        run(*ECHO, data=jsonl(["a"] * 4000), output=s3.url, engine=Script())
    signals.listen()
    assert "finished rows and the latest checkpoints" in caplog.text
    assert "summary and log have not been saved" in caplog.text


def test_a_run_resumes_after_a_copy_to_a_bucket_and_back(run, stop, s3, tmp_path):
    keys = ["sampling.temperature=1", "engine.max_num_seqs=4"]
    expected = pq.read_table(run(*keys))
    url = s3.upload(stop(*keys, engine=StopsAt(10)), "copy")
    on_disk = Contents.at(url)
    with pytest.raises(Stopped):
        run(*keys, output=url, engine=StopsAt(10))
    signals.listen()
    assert summary(url)["resumed_tokens"] and Contents.at(url).rows_done > on_disk.rows_done > 0
    output = run(*keys, output=s3.download("copy", tmp_path / "back"))
    assert summary(output)["resumed_tokens"] and pq.read_table(output) == expected
    assert run(*keys, output=s3.upload(output, "finished"), engine=no_weights)


@pytest.mark.parametrize("number", [1, 2])
def test_every_stored_format_resumes_in_a_bucket(run, s3, tmp_path, number):
    with tarfile.open(ROOT / f"tests/fixtures/format-{number}.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    job = json.loads((tmp_path / "keys.json").read_text())
    url = s3.upload(tmp_path / "interrupted", "copy")
    saved = Contents.at(url).saved_tokens()
    run(*job, model=tmp_path / "model", data=tmp_path / "rows.jsonl", output=url)
    assert summary(url)["resumed_tokens"] == saved > 0
    tokens = [[row["token_ids"] for row in records(run)] for run in (url, tmp_path / "finished")]
    assert tokens[0] == tokens[1]


def test_requests_damage_and_the_log(run, s3, jsonl, tmp_path, caplog):
    caplog.set_level(logging.INFO, "pipeline")
    job = {"data": jsonl(["a"] * 40), "output": s3.url, "engine": Script()}
    run("checkpoint.unit_rows=1", **job)
    on_parts = [request.kind for request in s3.requests if "/part-" in request.key]
    assert sorted(on_parts) == ["get"] * 80 + ["put_if_absent"] * 40
    s3.requests.clear()
    assert Contents.at(s3.url).succeeded
    assert len(s3.requests) == 4
    expected = records(s3.url)

    s3.storage().put("part-000003.parquet", b"PAR1")
    s3.storage().remove("part-000007.parquet")
    run(**job)
    assert records(s3.url) == expected and summary(s3.url)["workers"][0]["rows"] == 2
    copy = s3.download(".", tmp_path / "copy")
    assert ["100%, 40/40" in log.read_text() for log in copy.glob("_run/logs/*")] == [True, True]
    stored = b"".join(file.read_bytes() for file in copy.rglob("*") if file.is_file())
    assert SECRET.encode() not in stored and KEY_ID.encode() not in stored


def test_a_server_that_ignores_conditions_gets_no_run(run, s3):
    s3.ignores_conditions = True
    with pytest.raises(JobError, match="If-None-Match"):
        run(output=s3.url, engine=no_weights)
    assert s3.storage().names() == []
