"""`pipeline.status` and `pipeline.export`, and awkward values on their way to a reader."""

import datetime
import json
import math
import subprocess
import sys
import threading

import datasets
import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline import export, status
from pipeline.results.json_lines import JsonValues, json_line
from pipeline.store import cards, manifest
from pipeline.store.contents import Contents
from pipeline.tasks import columns
from tests.support.damage import flip, snapshot
from tests.support.doubles import Script


def read_everywhere(output, tmp_path):
    files = f"{output}/*.parquet"
    hub = datasets.load_dataset("parquet", data_files=files, cache_dir=tmp_path)["train"]
    rows = duckdb.sql(f"select * from '{files}' order by row_index").arrow().read_all().to_pylist()
    assert rows == hub.to_list() == pq.read_table(output).to_pylist()
    assert pd.read_parquet(output).row_index.tolist() == [row["row_index"] for row in rows]
    return rows


def test_status_names_errors_and_damage_and_touches_nothing(run, jsonl, capsys):
    output = run(data=jsonl(["a", "", "b", "c"]), engine=Script())
    capsys.readouterr()
    assert status.main([str(output), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["complete"], found["rows_done"], found["rows_total"]) == (True, 4, 4)
    assert (found["errors"], found["saved_tokens"], found["workers"]) == ({"bad_row": 1}, 0, [])

    flip(output / "part-000002.parquet", 30)
    before = snapshot(output)
    assert status.main([str(output), "--verify"]) == 1
    printed = capsys.readouterr()
    assert "Incomplete: 3 of 4 rows" in printed.out and "Damaged: part-000002" in printed.out
    assert "checkpoint.verify=true" in printed.err and snapshot(output) == before


def test_status_says_how_a_stopped_run_goes_on(run):
    found = status.status(Contents.at(run(engine=Script())))
    stopped = found | {"complete": False}
    assert "Nothing is running. The command" in status.in_words(stopped)
    for other in (found, stopped | {"phase": "loading"}):
        assert "Nothing is running" not in status.in_words(other)


def test_status_sees_a_launch_elsewhere_only_while_its_card_changes(run, monkeypatch):
    (output := run(engine=Script())).joinpath("part-000000.parquet").unlink()
    contents, done = Contents.at(output), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(cards, "_machine", lambda: "elsewhere")
        live, dead = (cards.OwnCard(contents.storage, contents.home, 60) for _ in range(2))
    worker = {"rank": 0, "device": "cuda:3", "host": "n2", "pid": 1}
    dead.beat(True, [worker | {"host": "n3"}], 9), live.beat(True, [worker], 0.5)

    def beat():
        while not done.wait(0.05):
            live.beat(False, [worker], 0.5)

    monkeypatch.setattr(cards, "DISK_WATCH_SECONDS", 1)
    (thread := threading.Thread(target=beat)).start()
    found = status.status(contents)
    done.set(), thread.join()
    assert (found["workers"], found["eta_seconds"]) == ([worker], 2)
    assert "ETA 0:00:02" in status.in_words(found) and "cuda:3 on n2" in status.in_words(found)


def test_export_gives_one_file_in_input_order(run, tmp_path, caplog):
    rows = {"prompt": list("abc"), "day": [datetime.date(2024, 1, 2)] * 3, "raw": [b"\xff"] * 3}
    pq.write_table(pa.table(rows), data := tmp_path / "rows.parquet")
    output = run("sampling.n=2", "sampling.temperature=1", "sampling.logprobs=1", data=data)
    for name in ("all.parquet", "all.JSONL"):
        assert export.main([str(output), str(tmp_path / "new" / name)]) == 0
    table = pq.read_table(output)
    assert pq.read_table(tmp_path / "new/all.parquet") == table
    lines = (tmp_path / "new/all.JSONL").read_bytes().splitlines()
    text = {"day": "2024-01-02", "raw": "/w=="}
    assert list(map(json.loads, lines)) == [row | text for row in table.to_pylist()]

    (output / "part-000001.parquet").unlink()
    assert export.main([str(output), str(tmp_path / "new/all.parquet")]) == 0
    assert pq.read_table(tmp_path / "new/all.parquet")["row_index"].to_pylist() == [0, 0, 2, 2]
    assert "incomplete: 2 of 3 rows" in caplog.text


def test_json_lines_keep_bytes_and_nanoseconds_and_name_what_they_lose(caplog):
    raw = b"\xfb\xff\xfe"
    table = pa.table(
        {
            "image": [{"bytes": raw, "more": [raw, None]}],
            "pairs": pa.array([[(raw, raw)]], pa.map_(pa.binary(), pa.large_binary())),
            "when": pa.array([1_000_000_001], pa.timestamp("ns")),
            "score": [[math.inf, math.nan, 1.5]],
        }
    )
    (row,) = table.to_pylist()
    assert json.loads(json_line(JsonValues(table.schema).of(row))) == {
        "image": {"bytes": "+//+", "more": ["+//+", None]},
        "pairs": [["+//+", "+//+"]],
        "when": "1970-01-01T00:00:01.000000001",
        "score": [None, None, 1.5],
    }
    assert len(caplog.messages) == 1 and "'score', NaN and infinities" in caplog.text


def test_export_destroys_nothing(run, jsonl, tmp_path, capsys):
    output = run(data=(data := jsonl(["a", "b"])), engine=Script())
    flip(output / "part-000001.parquet", 30)
    (tmp_path / "old.jsonl").write_text("an earlier export")
    before = snapshot(tmp_path)
    refusals = {
        data: "this run's input",
        output / "all.parquet": "take .* for a part",
        tmp_path / "all.xlsx": "must end in",
        tmp_path / "old.jsonl": "part-000001.parquet is damaged",
    }
    for target, message in refusals.items():
        assert export.main([str(output), str(target)]) == 1
        assert pd.Series([capsys.readouterr().err]).str.contains(message).all()
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("command", [["status"], ["export", "x.jsonl"]])
def test_a_folder_that_is_no_run_is_one_line(tmp_path, command):
    arguments = [sys.executable, "-m", f"pipeline.{command[0]}", tmp_path, *command[1:]]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "no run in" in done.stderr


def test_late_and_irregular_values_are_kept(run, jsonl, tmp_path):
    mixed = [1, "1", 1.5, True, {}, [1, "a"], 2**70]
    rows = [{"prompt": "x", "late": None, "never": None, "big": None} for _ in range(2000)]
    for row, value in zip(rows, mixed, strict=False):
        row["mixed"] = value
    rows[-1] |= {"prompt": "", "late": "text", "last": 1, "big": 2**53 + 1}
    output = run("sampling.max_tokens=1", data=jsonl(rows), engine=Script())
    found = read_everywhere(output, tmp_path)
    assert [json.loads(row["mixed"]) for row in found[:7]] == mixed
    last = [found[-1][name] for name in ("late", "never", "last", "big", "error_code")]
    assert last == ["text", None, 1, 2**53 + 1, "bad_row"]
    export.main([str(output), str(tmp_path / "all.jsonl")])
    lines = (tmp_path / "all.jsonl").read_bytes().splitlines()[:8]
    assert [json.loads(line)["mixed"] for line in lines] == [*mixed, None]


def test_text_that_is_not_utf8_spoils_only_its_row(run, tmp_path):
    lines = [rb'{"prompt":"\ud83d"}', rb'{"prompt":"a","x":"\ud83d"}', b'{"prompt":"\xff"}']
    lines += [rb'{"prompt":"a","y":{"\ud83d":1}}', rb'{"prompt":"\ud83d\ude00\u0000","x":"\u0000"}']
    (data := tmp_path / "rows.jsonl").write_bytes(b"\n".join(lines))
    rows = read_everywhere(run(data=data, engine=Script()), tmp_path)
    assert [row["error_code"] for row in rows] == [*["bad_row"] * 4, None]
    assert (rows[4]["prompt"], rows[4]["x"]) == ("😀\0", "\0")


def test_large_text_is_cut_into_small_parts_with_wide_offsets(run, jsonl, tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "SHARD_BYTES", 1 << 20)
    monkeypatch.setattr(columns, "SMALL_BYTES", 1 << 21)
    data = jsonl([{"prompt": "x", "text": str(i % 10) * 100_000} for i in range(40)])
    output = run("checkpoint.unit_rows=1000", data=data, engine=Script())
    parts = [pq.read_table(path) for path in output.glob("*.parquet")]
    assert len(parts) == 4 and max(part.nbytes for part in parts) < 1 << 20
    assert {part["text"].type for part in parts} == {pa.large_string()}
    assert len(read_everywhere(output, tmp_path)) == len(pipeline.load(output)) == 40


@pytest.mark.slow
def test_more_than_two_gigabytes_of_text_can_be_read_and_sorted(run, tmp_path):
    rows, size = 2200, 1 << 20
    with (data := tmp_path / "rows.jsonl").open("w") as file:
        for index in range(rows):
            print(json.dumps({"prompt": "x", "text": f"{index:04}" * (size // 4)}), file=file)
    output = run(data=data, engine=Script())
    assert max(pq.read_table(path).nbytes for path in output.glob("*.parquet")) <= 1 << 28
    texts = pq.read_table(output).sort_by([("row_index", "descending")])["text"]
    assert all(text.as_py() == f"{rows - 1 - i:04}" * (size // 4) for i, text in enumerate(texts))
    del texts
    assert pipeline.load(output).text.str.len().tolist() == [size] * rows
