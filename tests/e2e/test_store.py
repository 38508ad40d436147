"""Resuming, identity and damage."""

import errno
import io
import json
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.base.errors import JobError
from pipeline.launch.launcher import launch
from pipeline.launch.process import cause_of_death
from pipeline.store import manifest
from pipeline.store.contents import Contents
from pipeline.store.disk import Disk
from pipeline.store.parts import KEY, DamagedPart, read_footer
from pipeline.store.peers import SENIORS
from tests.support.damage import flip, snapshot
from tests.support.doubles import Script, ScriptForTwo
from tests.support.jobs import no_weights, summary
from tests.support.tiny import edit_json


@pytest.fixture
def job(tiny, jsonl, tmp_path):
    model, data = shutil.copytree(tiny, tmp_path / "model"), jsonl([f"row {i}" for i in range(6)])
    return {"model": model, "data": data, "output": tmp_path / "out", "engine": Script()}


def test_a_finished_run_generates_nothing_more(run, job, tmp_path):
    table = pq.read_table(run(**job))
    moved = {"data": job["data"].rename(tmp_path / "moved.jsonl"), "engine": no_weights}
    output = run("dp=2", "engine.max_num_seqs=3", "checkpoint.unit_rows=5", **job | moved)
    assert pq.read_table(output) == table
    assert (summary(output)["complete"], summary(output)["completion_tokens"]) == (True, 0)


def swap_rows(path):
    first, second, *rest = path.read_text().splitlines(keepends=True)
    path.write_text("".join([second, first, *rest]))


def lengthen(path):
    path.write_text(path.read_text() + "x")


def add_to_glob(path):
    shutil.copy(path, path.with_stem("rows2"))
    return [f"data={path.parent}/rows*.jsonl"]


CHANGES = {
    "sampling.seed was 0 and is now 1": lambda job: ["sampling.seed=1"],
    "sampling.stop was": lambda job: ["sampling.stop=x"],
    "dtype was": lambda job: ["dtype=float16"],
    "prompt.template has": lambda job: ["prompt.template={{ prompt }}!"],
    "model has": lambda job: flip(job["model"] / "model.safetensors"),
    "tokenizer has": lambda job: lengthen(job["model"] / "chat_template.jinja"),
    "data has": lambda job: flip(job["data"], -4),
    "data has other": lambda job: swap_rows(job["data"]),
    "data has other content": lambda job: add_to_glob(job["data"]),
    "sampling.temperature was": lambda job: ["sampling.temperature=1"],
    "sampling.max_tokens was 8": lambda job: ["sampling.max_tokens=9"],
}


@pytest.mark.parametrize("named", CHANGES)
def test_a_changed_job_is_refused_and_nothing_is_touched(run, job, named):
    (run(**job) / "part-000002.parquet").unlink()
    before, arguments = snapshot(job["output"]), CHANGES[named](job) or []
    with pytest.raises(JobError, match=f"different job: {named}"):
        run(*arguments, **job)
    assert snapshot(job["output"]) == before


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-8]),
    "another shard": lambda path: shutil.copy(path.with_name("part-000000.parquet"), path),
    "flipped": lambda path: flip(path, 30),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_part_is_computed_again_alone(run, job, damage, caplog):
    table = pq.read_table(run(**job))
    DAMAGE[damage](job["output"] / "part-000003.parquet")
    output = run(f"checkpoint.verify={damage == 'flipped'}", **job)
    assert pq.read_table(output) == table
    assert summary(output)["workers"][0]["rows"] == 1
    assert "part-000003.parquet is computed again" in caplog.text
    assert any(output.rglob("*.damaged")) == (damage != "deleted")


def test_the_cards_of_a_killed_fleet_do_not_keep_a_finished_run_from_being_mended(run, job):
    table = pq.read_table(run(**job))
    (owners,) = job["output"].glob("_run/*/owners")
    for number in range(SENIORS):
        (owners / f"{number:020}").write_text(json.dumps({"machine": "elsewhere", "workers": []}))
    DAMAGE["cut"](job["output"] / "part-000003.parquet")
    assert pq.read_table(run(**job)) == table


def test_a_part_with_no_checksum_of_its_own_must_have_the_right_types(run, job):
    path = run(**job) / "part-000000.parquet"
    table = pq.read_table(path)
    footer = {KEY: pq.read_metadata(path).metadata[KEY]}
    for kind, damaged in ((pa.string(), []), (pa.binary(), [0])):
        schema = table.schema.set(2, table.field(2).with_type(kind))
        with pq.ParquetWriter(path, schema) as file:
            file.write_table(table.cast(schema))
            file.add_key_value_metadata(footer)
        assert list(Contents.at(job["output"]).damaged) == damaged


def test_no_flipped_bit_of_a_part_changes_what_is_read(run, job):
    sound = Contents.at(run(**job))
    path = job["output"] / "part-000000.parquet"
    data = path.read_bytes()
    table = pq.read_table(path)
    chance = random.Random(0)
    for at in chance.sample(range(len(data)), 600):
        flipped = bytearray(data)
        flipped[at] ^= 1 << chance.randrange(8)
        try:
            footer = read_footer(io.BytesIO(flipped), sound.manifest, 0, verify=True)
        except DamagedPart:
            continue
        assert footer == sound.parts[0]
        assert pq.read_table(io.BytesIO(flipped)) == table

    path.write_bytes(data.replace(b'"scripted"', b'"scriptee"'))  # no page covers the footer
    with pytest.raises(JobError, match="part-000000.parquet is damaged"):
        list(sound.records())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.unlink(), "no _run/manifest.json"),
        (lambda path: path.write_bytes(path.read_bytes()[:99]), "is damaged"),
        (lambda path: edit_json(path, cuts=None), "is damaged"),
        (lambda path: edit_json(path, format_version=99), "has format 99"),
    ],
)
def test_a_bad_manifest_never_causes_deletion(run, job, change, message):
    change(run(**job) / "_run/manifest.json")
    before = snapshot(job["output"])
    with pytest.raises(JobError, match=message):
        run(**job)
    assert snapshot(job["output"]) == before


def test_each_part_records_its_numerics_and_worker(run, job, caplog):
    part = run(**job) / "part-000000.parquet"
    footer = json.loads(pq.read_metadata(part).metadata[b"arriero"])
    assert (footer["numerics"]["kernels"], footer["worker"]["device"]) == ("scripted", "cpu")
    part.unlink()
    del job["engine"]
    assert not summary(run(**job))["reproducible"]
    assert "other numerics" in caplog.text


def test_a_disk_without_hard_links_is_refused(run, job, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(JobError, match="hard links"):
        run(**job | {"engine": no_weights})


def test_two_launches_share_one_run(run, job, jsonl, monkeypatch):
    # Hydra is not for threads.
    configs = []
    monkeypatch.setattr("tests.conftest.launch", lambda config, _: configs.append(config))
    run(
        "prompt.chat=false",
        "sampling.max_tokens=4",
        **job | {"data": jsonl([f"{i:03}" for i in range(200)])},
    )
    engine = ScriptForTwo(seconds_per_step=0.1, output=job["output"])
    with ThreadPoolExecutor() as pool:
        list(pool.map(launch, configs * 2, [engine] * 2))
    assert pipeline.load(job["output"]).completion.tolist() == [f"<s>{i:03}" for i in range(200)]
    footers = [
        pq.read_metadata(part).metadata[b"arriero"] for part in job["output"].glob("*.parquet")
    ]
    assert len({json.loads(footer)["worker"]["pid"] for footer in footers}) == 2


def test_a_death_by_any_signal_is_described():
    assert cause_of_death(-signal.SIGSEGV, False) == "was killed by SIGSEGV"
    real_time = signal.SIGRTMIN + 3
    assert cause_of_death(-real_time, False) == f"was killed by signal {real_time}"


def test_publishing_never_overwrites(tmp_path):
    disk = Disk(tmp_path)
    assert [disk.publish("name", data) for data in (b"first", b"second")] == [True, False]
    assert snapshot(tmp_path) == {tmp_path / "name": b"first"}


def test_shards_are_capped_by_rows_and_bytes(monkeypatch):
    assert manifest.cut_shards([], None) == ([0, 0], 0)
    assert manifest.cut_shards([1] * 7, None) == (list(range(8)), 7)
    assert manifest.cut_shards([1] * 7, 3) == ([0, 3, 6, 7], 7)
    assert len(manifest.cut_shards([1] * 10**6, None)[0]) == 1001
    monkeypatch.setattr(manifest, "SHARD_BYTES", 10)
    assert manifest.cut_shards([99, 4, 4, 4, 99, 1], 100) == ([0, 1, 3, 4, 5, 6], 211)
