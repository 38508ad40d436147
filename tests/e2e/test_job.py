"""Whole jobs: their output, and what a bad row or setting does to them."""

import math
from collections import Counter

import datasets
import duckdb
import pandas as pd
import polars
import pyarrow.parquet as pq
import pytest

import pipeline
from benchmarks.instant import Instant
from engine import EngineError
from pipeline import export
from pipeline import run as command
from pipeline.base import signals
from pipeline.base.errors import JobError
from pipeline.launch.summary import in_words
from tests.support.doubles import Script
from tests.support.jobs import SAMPLED, no_weights, summary
from tests.support.tiny import VOCAB_SIZE, byte_tokenizer


def test_layout_and_tuning_change_no_bit(run, jsonl):
    shared = [f"{'one long shared prefix ' * (i % 3 + 1)}and row {i}" for i in range(24)]
    job = [*SAMPLED, "sampling.top_p=0.95", "sampling.logprobs=2", "sampling.stop=[a,b,c]"]
    job.append(f"data={jsonl(['the same prompt'] * 8 + shared)}")
    first = run(*job)
    table = pq.read_table(first)
    assert len({tuple(ids) for ids in table["token_ids"].to_pylist()[:32]}) == 32
    assert len(set(table["request_hash"].to_pylist())) == len(table) == 128
    assert set(table["finish_reason"].to_pylist()) == {"stop", "length"}

    others = {
        "dp": run(*job, "dp=2", "checkpoint.unit_rows=3"),
        "uncached": run(*job, "engine.prefix_cache=false"),
        "cramped": run(*job, "engine.kv_cache_gib=0.0001", "engine.speculation=ngram"),
        "alone": run(*job, "engine.max_num_seqs=1", "engine.max_num_batched_tokens=5"),
    }
    for output in others.values():
        assert pq.read_table(output) == table
        assert summary(output)["completion_tokens"] == sum(table["completion_tokens"].to_pylist())
    assert summary(others["cramped"])["preemptions"] > 0
    computed = [summary(output)["computed_prompt_tokens"] for output in (first, others["uncached"])]
    assert computed[0] < computed[1]
    assert pq.read_table(run(*job, "sampling.seed=1"))["token_ids"] != table["token_ids"]


def test_raising_n_or_limit_keeps_earlier_results(run):
    small = pipeline.load(run(*SAMPLED, "sampling.n=2", limit=3))
    large = pipeline.load(run(*SAMPLED), filters=[("row_index", "<", 3), ("sample_index", "<", 2)])
    pd.testing.assert_frame_equal(small, large)


def test_every_reader_opens_the_output(run, jsonl, tmp_path):
    rows = [{"prompt": f"row {i}", "Completion": i, "input_Completion": "x"} for i in range(12)]
    rows[0]["prompt"] = rows[1]["prompt"] = None  # a first part of errors alone
    rows[-1]["late"] = {"big": 2**53 + 1}
    rows[-1]["big"] = 2**53 + 1
    output = run("sampling.logprobs=2", "checkpoint.unit_rows=2", data=jsonl(rows))
    files = f"{output}/*.parquet"
    frames = [
        pd.read_parquet(output),
        duckdb.sql(f"select * from '{files}' order by row_index").df(),
        datasets.load_dataset("parquet", data_files=files, cache_dir=tmp_path)["train"].to_pandas(),
        polars.read_parquet(files).to_pandas(),
    ]
    ours = pipeline.load(output)
    for frame in frames:
        assert list(frame.columns) == list(ours.columns)
        for name in ("row_index", "input_input_Completion", "finish_reason", "completion_tokens"):
            assert frame[name].tolist() == ours[name].tolist()
        assert frame.completion[2:].tolist() == ours.completion[2:].tolist()
    assert list(ours.columns[:5]) == [
        *("row_index", "sample_index", "prompt", "input_input_Completion", "input_Completion")
    ]
    last = ours.iloc[-1]
    assert (last.big, last.logprob) == (2**53 + 1, math.fsum(last.token_logprobs))
    best = last.top_logprobs[0][0]
    assert (best["token_id"], best["logprob"]) == (last.token_ids[0], last.token_logprobs[0])
    assert best["token"] == byte_tokenizer().decode(best["token_id"])
    assert not list((output / "_run").rglob("*.parquet"))


def test_the_summary(run, capsys, caplog):
    caplog.set_level("INFO", "pipeline")
    output = run("dp=2", engine=Script([9], seconds_per_step=0.1))
    found, rows = summary(output), pipeline.load(output)
    assert (found["complete"], found["kernels"], found["reproducible"]) == (True, "scripted", True)
    assert found["prompt_tokens"] == rows.prompt_tokens.sum() >= found["computed_prompt_tokens"] > 0
    assert (found["completion_tokens"], found["finish_reasons"]) == (16 * 8, {"length": 16})
    assert found["generate_seconds"] > 0.8 and found["load_seconds"] > 0
    assert all(worker["host"] and worker["device"] == "cpu" for worker in found["workers"])
    assert sum(worker["rows"] for worker in found["workers"]) == 16
    assert min(worker["rows"] for worker in found["workers"]) > 0
    printed = capsys.readouterr()
    assert (
        "Complete: 16 of 16 rows" in printed.out and "100% of completions were cut" in printed.out
    )
    assert "16/16 rows" in caplog.text and "tokens/s" in caplog.text and "ETA" in caplog.text


def test_a_run_on_the_reference_kernels_says_so(run, caplog):
    found = summary(run("engine.kernels=reference", limit=2))
    assert (found["kernels"], found["reproducible"]) == ("reference", False)
    assert "not reproducible" in caplog.text


def test_bad_rows_become_error_rows(run, jsonl):
    bad = ["", None, 123, [], [-1], [VOCAB_SIZE]]
    prompts = [[9] * length for length in (255, 256, 257, 5000)] + bad + ["good"] * 20
    data = jsonl([{"prompt": prompt} for prompt in prompts] + [{"other": 1}])
    engine = Script([9], not_finite_rows=[12])
    rows = pipeline.load(run("sampling.n=2", "sampling.temperature=1", data=data, engine=engine))
    assert rows.row_index.tolist() == sorted([*range(31)] * 2)
    first = rows[rows.sample_index == 0]
    expected = ["", *["prompt_too_long"] * 3, *["bad_row"] * 6, "", "", "non_finite_logits"]
    assert first.error_code.fillna("").tolist() == [*expected, *[""] * 17, "bad_row"]
    assert first.prompt_tokens[:8].tolist()[:4] == [255, 256, 257, 5000]
    assert (rows.completion_tokens[0], rows.finish_reason[0]) == (1, "length")
    assert ((rows.finish_reason == "error") == rows.error.notna()).all()
    assert (rows.completion.isna() == rows.error.notna()).all()


def test_truncation_is_recorded_and_leaves_room_to_answer(run, jsonl):
    job = {"data": jsonl(["x" * 300]), "engine": Script([9])}
    (row,) = pipeline.load(run("prompt.truncate=left", **job)).itertuples()
    assert (row.prompt_tokens, row.truncated_tokens, row.completion_tokens) == (248, 56, 8)
    (row,) = pipeline.load(run("prompt.truncate=right", "prompt.max_tokens=20", **job)).itertuples()
    assert (row.prompt_tokens, row.truncated_tokens) == (20, 284)


@pytest.mark.parametrize(
    ("good", "bad", "fails"), [(0, 3, True), (1, 98, False), (89, 11, True), (90, 10, False)]
)
def test_the_error_rate(run, jsonl, tmp_path, good, bad, fails):
    job = {
        "data": jsonl([""] * bad + ["good"] * good),
        "output": tmp_path / "out",
        "engine": Script([9]),
    }
    if fails:
        for _ in range(2):
            with pytest.raises(JobError, match=f"{bad} bad_row.*max_error_rate"):
                run(**job)
            assert not (job["output"] / "_SUCCESS").exists()
            assert not summary(job["output"])["complete"]
    output = run(**job, max_error_rate=1 if fails else 0.1)
    assert (output / "_SUCCESS").exists() and len(pipeline.load(output)) == good + bad


def test_failed_rows_have_the_last_line(run, jsonl, tmp_path, capsys, caplog):
    job = {"data": jsonl(["good"] + [""] * 29), "engine": Script([9]), "output": tmp_path / "out"}
    for _ in range(2):  # the second finds the run complete
        run("skip_rows=[1]", **job)
        assert capsys.readouterr().out.splitlines()[-1].startswith("Warning: 28 of 30 rows FAILED")
    assert export.main([str(job["output"]), str(tmp_path / "all.jsonl")]) == 0
    assert caplog.messages[-1].startswith("Warning: 28 of 30 rows FAILED")


def test_a_sweep_ends_with_the_failed_rows_of_its_earlier_jobs(
    run, tiny, jsonl, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(signals, "listen", lambda: None)
    files = f"{jsonl(['a', ''], 'bad.jsonl')},{jsonl(['a'], 'good.jsonl')}"
    keys = [f"model={tiny}", "device=cpu", "sampling.max_tokens=1", f"output={tmp_path}/all"]
    assert command.main(["-m", f"data={files}", *keys]) == 0
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("Warning: 1 of 2 rows FAILED") and "-bad-" in last


def test_more_prompt_tokens_computed_than_finished_are_no_fraction(run):
    found = summary(run(limit=1, engine=Script([9])))
    found |= {"prompt_tokens": 2, "computed_prompt_tokens": 516, "failed_rows": Counter()}
    found["finish_reasons"] = Counter(found["finish_reasons"])
    assert "516 prompt tokens were computed. The finished samples have 2," in in_words(found, "")


def test_settings_from_columns(run, tmp_path):
    (data := tmp_path / "a.csv").write_text(
        "prompt,Max_Tokens,n,temperature,seed\nx,3,,,\nx,5,2,1,7\nx,5,2,1,7\nx,5,2,1,\nx,-1,,,\nx,,2,,\n"
    )
    per_row = ["sampling.from_columns=[max_tokens,n,temperature,seed]", "sampling.ignore_eos=true"]
    rows = pipeline.load(run(*per_row, data=data))
    assert rows.completion_tokens.tolist() == [3, *[5] * 6, 0, 0]
    assert rows.error_code[7:].tolist() == ["bad_params"] * 2
    assert "sampling.max_tokens must be" in rows.error[7]
    for column in (rows.token_ids.map(tuple), rows.request_hash):
        assert column[1:3].tolist() == column[3:5].tolist() and column[1:7].nunique() == 4
    implicit = pipeline.load(run("sampling.ignore_eos=true", data=data))
    assert implicit.completion_tokens.tolist() == [8] * 6 and implicit.request_hash.nunique() == 1


def test_templates_see_columns_that_are_not_stored(run, jsonl):
    data = jsonl([{"error": "ab", "b": "-", "c": 1}])
    job = ["prompt.template={{ error }}{{ b }}", "prompt.chat=false", "sampling.max_tokens=3"]
    rows = pipeline.load(
        run(*job, "keep_columns=[error,b]", "drop_columns=b", data=data, engine=Script())
    )
    assert rows.completion[0] == "<s>ab-"
    assert list(rows.columns[:4]) == ["row_index", "sample_index", "input_error", "completion"]


def test_empty_input_gives_one_empty_part(run, jsonl):
    output = run(data=jsonl([]), engine=no_weights)
    assert sorted(path.name for path in output.iterdir()) == [
        "_SUCCESS",
        "_run",
        "part-000000.parquet",
    ]
    assert len(pd.read_parquet(output)) == 0 and "completion" in pipeline.load(output)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("prompt.column=promt", "Did you mean prompt"),
        ("keep_columns=[topik]", "keep_columns .* Did you mean topic"),
        ("sampling.from_columns=[seed]", "sampling.from_columns names the column 'seed'"),
        ("sampling.stop_token_ids=[999]", "sampling.stop_token_ids"),
        ("data=absent/rows.jsonl", "matches no file"),
        ("model=./absent", "no model folder"),
        ("tokenizer=./absent", "no model folder"),
        ("max_model_len=999", "max_model_len=999"),
        ("split=test", "split does not apply"),
        ("encoding=klingon", "encoding=klingon"),
    ],
)
def test_a_bad_job_fails_before_weights_load_and_leaves_nothing(run, tmp_path, argument, message):
    with pytest.raises((JobError, EngineError), match=message):
        run(argument, output=tmp_path / "out", engine=no_weights)
    assert not (tmp_path / "out").exists()


def test_a_row_that_the_cache_cannot_hold_stops_the_job(run, jsonl, tmp_path):
    job = {"data": jsonl(["short", "x" * 30, "short"]), "output": tmp_path / "out"}
    with pytest.raises(JobError, match="Row 1 .* engine.kv_cache_gib"):
        run(**job, engine=Script([9], num_slabs=8))
    with pytest.warns(UserWarning, match="incomplete: 2 of 3 rows"):
        assert pipeline.load(job["output"]).row_index.tolist() == [0, 2]
    assert pipeline.load(run(**job, engine=Script([9]))).error.isna().all()


def test_the_engine_of_the_scale_benchmark_can_serve_a_worker(run, jsonl):
    output = run(data=jsonl(["longer than its answer"] * 3), engine=Instant)
    assert pipeline.load(output).completion_tokens.tolist() == [8] * 3


def test_many_windows_of_rows(run, jsonl):
    data = jsonl([f"{i:04}" for i in range(3000)])
    output = run("prompt.chat=false", "sampling.max_tokens=5", data=data, dp=3, engine=Script())
    assert pipeline.load(output, ["completion"]).completion.tolist() == [
        f"<s>{i:04}" for i in range(3000)
    ]


def test_a_column_whose_name_is_empty_is_carried(run, jsonl):
    output = run(data=jsonl([{"prompt": "a", "": "kept"}]), engine=Script())
    assert pipeline.load(output)[""].tolist() == ["kept"]
