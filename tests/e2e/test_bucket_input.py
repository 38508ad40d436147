"""Data in a bucket is read where it lies, as it was when its run began."""

import json
import random
import sys
import tracemalloc

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import pipeline
from pipeline.base.errors import JobError
from pipeline.base.locations import location
from pipeline.config.schema import Config
from pipeline.launch.supervisor import Supervisor
from pipeline.prepare.forecast.forecast import forecast
from pipeline.sources import remote_files
from pipeline.sources.opening import open_source
from pipeline.store.opening import open_storage
from tests.support.clouds import MockCloud
from tests.support.doubles import Script
from tests.support.jobs import begin_in_format_1, no_weights
from tests.support.sources import ROWS, WRITERS, read, scanned

MIB = 1 << 20


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


def write_corpus(path, groups, rows=64, blob_bytes=20_000, seed=0):
    """Short prompts, beside a column that does not compress."""
    chance = random.Random(seed)
    count = groups * rows
    table = pa.table(
        {
            "prompt": [f"row {index} of {seed}" for index in range(count)],
            "blob": [chance.randbytes(blob_bytes) for _ in range(count)],
        }
    )
    pq.write_table(table, path, row_group_size=rows, write_batch_size=16)
    return path


def put_prompts(s3, name, word, count=4):
    lines = "".join(json.dumps({"prompt": f"{word} {index}"}) + "\n" for index in range(count))
    s3.storage().put(name, lines.encode())


def forget_a_part(output):
    (output / "part-000001.parquet").unlink()


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "saved"])
def test_every_format_gives_the_table_that_it_gives_on_a_disk(s3, tmp_path, cache, name):
    WRITERS[name](tmp_path / name)
    remote = read(s3.upload(tmp_path / name, name))
    assert remote.values == ROWS
    assert remote.table.equals(read(tmp_path / name).table)
    assert not cache.exists()


def test_folders_and_globs_find_what_they_find_on_a_disk(s3, tmp_path, caplog):
    root = tmp_path / "rows.parquet"
    rows = {"prompt": list("abcd"), "lang": ["en", "d e%", "en", "fr"], "year": [1, 2, 2, 1]}
    pd.DataFrame(rows).to_parquet(root, partition_cols=["lang", "year"])
    for folder in ("_temporary", ".hidden", "out"):
        (root / folder / "_run").mkdir(parents=True)
        pd.DataFrame({"prompt": [folder]}).to_parquet(root / folder / "x.parquet")
    (root / "out/_run/manifest.json").write_text("{}")
    (root / "_SUCCESS").touch()
    pd.DataFrame({"prompt": ["plain"]}).to_parquet(root / "a[1].parquet")
    url = s3.upload(root, root.name)

    for end in ("", "/", "/lang=*", "/lang=e?/*/*.parquet", "/**/*.parquet", "/a[1].parquet"):
        assert read(url + end).table.equals(read(f"{root}{end}").table), end
    caplog.clear()
    assert len(read(url).values) == 5
    assert "not data files: _SUCCESS, _temporary, out" in caplog.text
    for end in ("/absent.csv", "/absent/*.csv"):
        with pytest.raises(JobError, match="matches no file"):
            read(url + end)


def test_a_job_gives_the_same_results_and_hashes(s3, run, tmp_path):
    rows = pd.DataFrame({"prompt": list("abcdef"), "lang": ["en", "de"] * 3})
    rows.assign(Max_Tokens=range(1, 7)).to_parquet(tmp_path / "rows", partition_cols=["lang"])
    keys = ["sampling.temperature=1", "sampling.from_columns=[max_tokens]"]
    local = pq.read_table(run(*keys, data=tmp_path / "rows"))
    assert pq.read_table(run(*keys, data=s3.upload(tmp_path / "rows", "rows"))).equals(local)
    assert local["request_hash"].null_count == 0


def test_a_run_in_a_bucket_is_the_input_of_a_later_stage(s3, run, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\nbroken\n{"prompt": "b"}\n')
    keys = {"engine": Script(), "max_error_rate": 1}
    first = run(data=tmp_path / "rows.jsonl", output_column="answer", **keys)
    url = s3.upload(first, "first")
    stage = ["prompt.template='{{ answer }}?'", "keep_columns=[prompt]"]
    local = pq.read_table(run(*stage, data=first, **keys))
    assert pq.read_table(run(*stage, data=url, **keys)).equals(local)
    assert local["error_code"].to_pylist() == [None, "upstream_error", None]

    s3.storage().remove("first/_SUCCESS")
    with pytest.raises(JobError, match="is incomplete"):
        read(url)


def test_a_run_may_lie_in_the_folder_of_its_data(s3, run):
    put_prompts(s3, "rows/a.jsonl", "row")
    job = {"data": f"{s3.url}/rows", "output": f"{s3.url}/rows/out", "engine": Script()}
    rows = pipeline.load(run(**job))
    s3.storage().remove("rows/out/part-000001.parquet")
    assert pipeline.load(run(**job)).equals(rows)
    assert read(job["output"]).table["prompt"].to_pylist() == rows.prompt.tolist()
    assert len(read(job["data"]).values) == 4


def test_a_column_that_is_neither_used_nor_stored_is_not_fetched(s3, run, tmp_path):
    corpus = write_corpus(tmp_path / "a.parquet", groups=4)
    output = run("drop_columns=[blob]", data=s3.upload(corpus, "a.parquet"), engine=Script())
    assert len(pipeline.load(output)) == 256
    assert s3.bytes_read < corpus.stat().st_size / 10  # a row group's blobs are a quarter


def test_plan_reads_under_a_hundredth_for_one_row(s3, tiny, tmp_path):
    corpus = write_corpus(tmp_path / "a.parquet", groups=40)
    url = s3.upload(corpus, "a.parquet")
    lines = list(forecast(Config(model=str(tiny), data=url, limit=1, device="cpu")))
    assert any("row 0 of 0" in line for line in lines)
    assert s3.bytes_read < corpus.stat().st_size / 100


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_later_launch_reads_only_the_files_of_its_shards(s3, run, tmp_path, suffix):
    (tmp_path / "rows").mkdir()
    for number in range(4):
        rows = pd.DataFrame({"prompt": [f"{number} {index}" for index in range(3)]})
        path = tmp_path / f"rows/{number}.{suffix}"
        rows.to_parquet(path) if suffix == "parquet" else rows.to_json(path, orient="records")
    job = {"data": s3.upload(tmp_path / "rows", "rows"), "engine": Script()}
    output = run("checkpoint.unit_rows=3", **job)
    whole = pq.read_table(output)
    (output / "part-000002.parquet").unlink()
    s3.requests.clear()
    assert pq.read_table(run("checkpoint.unit_rows=3", output=output, **job)).equals(whole)
    fetched = {request.key.rpartition("/")[2] for request in s3.requests if request.kind == "get"}
    assert fetched == {f"2.{suffix}"}


def test_row_groups_between_two_reads_are_not_fetched(s3, tmp_path):
    corpus = write_corpus(tmp_path / "a.parquet", groups=8)
    source, count, columns = scanned(s3.upload(corpus, "a.parquet"))
    for start in (0, count - 1):
        rows = source.read(start, start + 1, columns, ["prompt"])
        assert rows.values == [{"prompt": f"row {start} of 0"}]
    assert s3.bytes_read < corpus.stat().st_size * 3 / 8


def test_a_file_with_none_of_the_wanted_columns_keeps_its_rows(s3, tmp_path):
    (tmp_path / "rows").mkdir()
    pq.write_table(pa.table({"prompt": ["a", "b"]}), tmp_path / "rows/a.parquet")
    pq.write_table(pa.table({"prompt": ["c"], "max_tokens": [3]}), tmp_path / "rows/b.parquet")
    source = open_source(Config(data=s3.upload(tmp_path / "rows", "rows")))
    assert [row for _, row in source.scan(None, ["max_tokens"])] == [{}, {}, {"max_tokens": 3}]


def test_a_text_that_a_dictionary_holds_once_counts_in_every_row(s3, tmp_path):
    pq.write_table(pa.table({"prompt": ["long " * 2000] * 1000}), tmp_path / "a.parquet")
    source = open_source(Config(data=s3.upload(tmp_path / "a.parquet", "a.parquet")))
    assert sum(size for size, _ in source.scan(None, ())) == pytest.approx(10_000_000, rel=0.01)


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.JSONL.GZ"])
def test_refusals_and_broken_connections_change_no_row(s3, tmp_path, monkeypatch, name):
    monkeypatch.setattr("pipeline.store.buckets.retries.sleep", lambda seconds: None)
    monkeypatch.setattr(remote_files, "FIRST_BLOCK_BYTES", 512)
    WRITERS[name](tmp_path / name)
    url = s3.upload(tmp_path / name, name)
    s3.fail_at_random(0.6, faults=("503", "cut", "dropped"))
    assert read(url).values == ROWS
    assert {"503", "cut"} <= {request.fault for request in s3.requests}


@pytest.mark.parametrize("name", ["a.parquet", "a.txt"])
def test_memory_and_disk_do_not_grow_with_the_corpus(s3, tmp_path, cache, monkeypatch, name):
    monkeypatch.setattr(remote_files, "LARGEST_BLOCK_BYTES", MIB)
    monkeypatch.setattr("tempfile.tempdir", str(cache))  # which is not there
    if name == "a.txt":
        (tmp_path / name).write_text(("a" * 20_000 + "\n") * 64 * 40)
    else:
        write_corpus(tmp_path / name, groups=40)
    url = s3.upload(tmp_path / name, name)
    before = pa.total_allocated_bytes()
    most_in_arrow = 0
    tracemalloc.start()
    try:
        source, count, columns = scanned(url)
        for start in range(0, count, 32):
            assert len(source.read(start, start + 32, columns, ()).table) == 32
            most_in_arrow = max(most_in_arrow, pa.total_allocated_bytes() - before)
        most_in_python = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert s3.bytes_read > 48 * MIB
    assert most_in_python + most_in_arrow < 16 * MIB
    assert not cache.exists()


def test_what_footers_cannot_show_stops_the_job_when_it_is_read(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.sources.tables.MAX_ROW", 1000)
    pq.write_table(pa.table({"prompt": ["short", "long" * 1000]}), tmp_path / "a.parquet")
    url = s3.upload(tmp_path / "a.parquet", "a.parquet")
    assert read(url, limit=1).values == [{"prompt": "short"}]
    with pytest.raises(JobError, match="Row 1 of the data is a row of more than"):
        read(url)


def replace_when_workers_start(monkeypatch, replace):
    supervise = Supervisor.run
    monkeypatch.setattr(Supervisor, "run", lambda self: (replace(), supervise(self)))


def test_a_replaced_object_stops_the_job_until_it_is_restored(s3, run, tmp_path, monkeypatch):
    put_prompts(s3, "a.jsonl", "old")
    job = {"data": f"{s3.url}/a.jsonl", "output": tmp_path / "out"}
    with monkeypatch.context() as patch:
        replace_when_workers_start(patch, lambda: put_prompts(s3, "a.jsonl", "new"))
        with pytest.raises(JobError, match=r"a\.jsonl was replaced or removed"):
            run(**job, engine=Script())
    with pytest.raises(JobError, match=r"a\.jsonl was replaced or removed"):
        run(**job, engine=no_weights)
    put_prompts(s3, "a.jsonl", "old")
    assert pipeline.load(run(**job, engine=Script())).prompt.str.startswith("old").all()


def test_a_replaced_parquet_file_is_not_called_damaged(s3, tmp_path):
    url = s3.upload(write_corpus(tmp_path / "a.parquet", groups=2), "a.parquet")
    source, count, columns = scanned(url)
    source.read(0, 1, columns, ())
    s3.upload(write_corpus(tmp_path / "a.parquet", groups=2, seed=1), "a.parquet")
    with pytest.raises(JobError, match="^The data changed"):
        source.read(1, count, columns, ())


def test_a_bucket_with_versions_gives_the_one_that_was_pinned(s3, run, monkeypatch, caplog):
    s3.keep_versions()
    put_prompts(s3, "rows/a.jsonl", "old")
    job = {"data": f"{s3.url}/rows", "engine": Script()}
    with monkeypatch.context() as patch:
        replace_when_workers_start(patch, lambda: put_prompts(s3, "rows/a.jsonl", "new"))
        output = run(**job)
    rows = pipeline.load(output)
    assert rows.prompt.tolist() == [f"old {index}" for index in range(4)]

    forget_a_part(output)
    s3.storage().remove("rows/a.jsonl")
    put_prompts(s3, "rows/b.jsonl", "late")
    assert pipeline.load(run(**job, output=output)).equals(rows)
    assert "the version that it began with" in caplog.text
    assert f"came after the run began: {s3.url}/rows/b.jsonl" in caplog.text


def test_a_run_that_began_with_a_hash_keeps_that_rule(s3, run, tmp_path, cache):
    (tmp_path / "a.txt").write_text("some\nrows\n")
    output = run(data=tmp_path / "a.txt", engine=Script())
    rows = pipeline.load(output)
    url = s3.upload(tmp_path / "a.txt", "a.txt")
    old = begin_in_format_1(output, tmp_path / "old")
    assert pipeline.load(run(data=url, output=old, engine=Script())).equals(rows)
    assert not cache.exists()

    s3.storage().put("a.txt", b"more\nrows\n")
    with pytest.raises(JobError, match="data has other content"):
        run(data=url, output=output, engine=no_weights)
    streamed = run(data=url, engine=Script())
    with pytest.raises(JobError, match="a copy cannot be checked against its ETags"):
        run(data=tmp_path / "a.txt", output=streamed, engine=no_weights)


def test_staged_data_runs_and_resumes_with_no_network(s3, run, tiny, monkeypatch, caplog):
    put_prompts(s3, "rows/a.jsonl", "old")
    url = f"{s3.url}/rows"
    list(forecast(Config(model=str(tiny), data=url, download=True, device="cpu")))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "unknown-here")  # which fails sooner than no network
    output = run(data=url, engine=Script())
    assert "an earlier copy" in caplog.text
    forget_a_part(output)
    s3.requests.clear()
    assert len(pipeline.load(run(data=url, output=output, engine=Script()))) == 4
    assert not s3.requests


@pytest.mark.buckets
@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_mocks_of_the_other_clouds(tmp_path, monkeypatch, scheme):
    WRITERS["a.parquet"](tmp_path / "a.parquet")
    with MockCloud(scheme, monkeypatch) as cloud:
        storage = open_storage(location(cloud.url, "url"))
        for number in range(4):  # more than a page of the listing
            storage.put(f"{number}.parquet", (tmp_path / "a.parquet").read_bytes())
        source, count, columns = scanned(f"{cloud.url}/*.parquet")
        assert source.read(0, count, columns, ["id", "prompt"]).values == ROWS * 4
        storage.put("0.parquet", (tmp_path / "a.parquet").read_bytes()[::-1])
        with pytest.raises(JobError, match="was replaced"):
            source.read(0, 1, columns, ())


def test_a_skipped_csv_still_decides_how_a_column_is_spelled(s3, run):
    s3.storage().put("rows/a.csv", b"Prompt,id\none,1\n")
    s3.storage().put("rows/b.csv", b"prompt,id\ntwo,2\n")
    job = {"data": f"{s3.url}/rows", "engine": Script()}
    output = run(**job)
    forget_a_part(output)
    assert pipeline.load(run(**job, output=output)).Prompt.tolist() == ["one", "two"]


class StandInForS3fs(MemoryFileSystem):
    protocol = "s3"
    store = {}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("s3://"))


@pytest.mark.parametrize("why", ["no obstore", "settings of fsspec", "access denied"])
def test_a_job_that_worked_through_s3fs_still_does(s3, monkeypatch, why):
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "s3", StandInForS3fs)
    put_prompts(s3, "a.jsonl", "streamed", count=1)
    url = f"{s3.url}/a.jsonl"
    StandInForS3fs().pipe(url, b'{"prompt": "downloaded"}')
    assert read(url).values == [{"prompt": "streamed 0"}]
    if why == "no obstore":
        monkeypatch.setitem(sys.modules, "obstore", None)
        monkeypatch.setenv("AWS_REGION", "another")  # or the client so far would be used
    elif why == "settings of fsspec":
        monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})
    else:
        s3.fault = lambda request: "denied"
    assert read(url).values == [{"prompt": "downloaded"}]


def test_a_url_that_only_s3fs_understands_still_works(s3, monkeypatch):
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "s3", StandInForS3fs)
    url = "s3://arn:aws:s3:us-east-1:000000000000:accesspoint/rows/a.jsonl"
    StandInForS3fs().pipe(url, b'{"prompt": "downloaded"}')
    assert read(url).values == [{"prompt": "downloaded"}]
    assert not s3.requests
