"""What the report says, and that `status` says the same."""

import html
import math
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from pipeline import report, status
from pipeline.base.errors import JobError
from pipeline.report import charts, figures
from pipeline.report.figures import Figures
from pipeline.results.names import distinct_names
from pipeline.store.cards import OwnCard
from pipeline.store.contents import Contents
from tests.support.damage import flip
from tests.support.doubles import Script
from tests.support.jobs import no_weights, says, summary
from tests.support.tiny import edit_json


def page_of(*folders):
    assert report.main([*map(str, folders)]) == 0
    return html.unescape(Path(folders[0], report.PAGE).read_text())


def table_after(page, title):
    """The cells of the first table under a heading, as text."""
    table = page.partition(f"<h2>{title}")[2].partition("</table>")[0]
    rows = re.findall(r"<tr.*?</tr>", table, re.DOTALL)
    cells = (re.findall(r"<t[dh](?: [^>]*)?>(.*?)</t[dh]>", row, re.DOTALL) for row in rows)
    return [[re.sub(r"<[^>]*>", "", cell) for cell in row] for row in cells]


def story_of(output):
    """What `status --verify` prints, which the report must have word for word."""
    words = status.in_words(status.status(Contents.at(output, verify=True)))
    assert words in page_of(output)
    return words


def test_what_changed_behind_one_path_is_named(run, copy, jsonl, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("Q: {{ prompt }}")
    job = {"model": copy, "data": jsonl(["a"]), "engine": Script()}
    first = run(f"prompt.template_file={template}", **job)
    twin = shutil.copytree(first, tmp_path / "twin")
    assert "No setting differs." in page_of(first, twin)

    flip(copy / "model.safetensors")
    template.write_text("Question: {{ prompt }}")
    jsonl(["b"])
    page = page_of(first, run(f"prompt.template_file={template}", **job))
    rows = {name: values for name, *values in table_after(page, "Against")}
    named = {name.removeprefix("content of ") for name in rows if name.startswith("content of")}
    assert named == {"model", "data", "prompt.template"}
    assert rows["content of prompt.template"] == ["Q: {{ prompt }}", "Question: {{ prompt }}"]
    assert "No setting differs" not in page

    edit_json(twin / "_run/manifest.json", dtype="float16", format_version=1)
    rows = table_after(page_of(first, twin), "Against")
    assert ["dtype in effect", "float32", "float16"] in rows
    assert ["format", "2", "1"] in rows


@pytest.mark.parametrize("format_version", [1, 2])
def test_the_figures_of_the_launches_that_did_the_work_survive(run, jsonl, format_version):
    job = {"data": jsonl(["a", "b", "c", "d"]), "engine": Script()}
    output = run(**job)
    rates = [summary(output)["workers"][0]["tokens_per_second"]]
    if format_version == 1:  # its releases kept only summary.json
        edit_json(output / "_run/manifest.json", format_version=1)
        shutil.rmtree(next(output.glob("_run/*/launches")))
    (output / "part-000001.parquet").unlink()
    rates.append(summary(run(**job, output=output))["workers"][0]["tokens_per_second"])
    run(**job | {"engine": no_weights}, output=output)
    assert summary(output)["completion_tokens"] == 0
    workers = table_after(page_of(output), "Workers")[1:]
    assert [row[-2:] for row in workers] == [["4", f"{rates[0]:,.0f}"], ["1", f"{rates[1]:,.0f}"]]

    for path in [*output.glob("_run/*/launches/*"), output / "_run/summary.json"]:
        path.write_text('{"cut sho')
    workers = table_after(page_of(output), "Workers")[1:]
    assert [row[-2:] for row in workers] == [["3", "unknown"], ["1", "unknown"]]


def test_the_drafts_of_all_launches_are_added_up(run, jsonl):
    job = {"data": jsonl(["ab" * 9, "cd" * 9]), "sampling.regex": "(abc){9}"}
    output = run("engine.speculation=ngram", **job)
    launches = [summary(output)]
    (output / "part-000001.parquet").unlink()
    launches.append(summary(run("engine.speculation=ngram", **job, output=output)))
    assert all(launch["drafted_tokens"] for launch in launches)
    accepted = sum(launch["accepted_tokens"] for launch in launches)
    drafted = sum(launch["drafted_tokens"] for launch in launches)
    page = page_of(output)
    assert "engine.speculation=ngram" in page
    assert f" {accepted} of {drafted} draft tokens were accepted" in page


def test_a_stop_by_the_error_rate_is_told_until_the_run_goes_on(run, jsonl, tmp_path):
    output = tmp_path / "stopped"
    job = {"data": jsonl(["a", *[""] * 119]), "engine": Script(seconds_per_step=0.2)}
    with pytest.raises(JobError) as stop:
        run("checkpoint.unit_rows=120", output=output, **job)
    assert "119 of 120 rows failed" in str(stop.value)
    assert str(stop.value) in story_of(output)
    assert "No stored row has failed" not in page_of(output)
    run("max_error_rate=1", output=output, **job | {"engine": Script()})
    assert "max_error_rate" not in story_of(output)


def test_damage_and_a_live_launch_are_told(run, jsonl):
    output = run(data=jsonl(["a", "b", "c", "d"]), engine=Script())
    (output / "part-000000.parquet").unlink()
    (output / "part-000001.parquet").write_bytes(b"PAR1")
    flip(output / "part-000002.parquet", 30)
    story = story_of(output)
    assert story.startswith("Incomplete: 1 of 4 rows")
    assert re.findall(r"(\w+): part-00000(\d)", story) == [
        ("Damaged", "1"),
        ("Damaged", "2"),
        ("Missing", "0"),
    ]
    contents = Contents.at(output)
    worker = {"rank": 0, "device": "cuda:3", "host": "n2", "pid": 1}
    OwnCard(contents.storage, contents.home, 60).beat(True, [worker], 0.5)
    assert story_of(output).startswith("Running: 1 of 4 rows")


def test_failures_and_truncation_count_rows_and_not_samples(run, jsonl):
    keys = ["sampling.n=12", "sampling.temperature=1", "prompt.chat=false"]
    keys += ["prompt.truncate=left", "prompt.max_tokens=3"]
    output = run(*keys, data=jsonl(["1", "", "12345", "123"]), engine=Script())
    story = story_of(output)
    assert "Failed rows: 1 bad_row" in story
    assert "Truncated rows: 2, by 4 tokens" in story
    assert table_after(page_of(output), "Errors") == [["bad_row", "1", "25.0%"]]


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        (["."], ["here"]),
        ([".", "../other"], ["here", "other"]),
        (["base/gsm8k", "tuned/gsm8k"], ["base/gsm8k", "tuned/gsm8k"]),
        (["a/x/y", "b/x/y/"], ["a/x/y", "b/x/y"]),
        (["/x/y", "x/y"], ["/x/y", "here/x/y"]),
        (["same", "./same"], ["same", "same"]),
    ],
)
def test_each_run_has_a_name_of_its_own(tmp_path, monkeypatch, folders, names):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert distinct_names([*map(Path, folders)]) == names


def test_two_scoring_runs_show_their_scores(run, jsonl, tmp_path):
    job = {"task": "score", "data": jsonl(["one two", "three"])}
    first = run(**job, output=tmp_path / "base/wiki")
    second = run(**job, dtype="bfloat16", output=tmp_path / "tuned/wiki")
    page = page_of(first, second)
    header, *rows = table_after(page, "Rows that differ")
    assert header[2:] == ["base/wiki", "tuned/wiki"]
    records = list(Contents.at(first).records())
    assert len(rows) == 2
    assert f"log-probability {records[0]['logprob']:.3f}" in rows[0][2]
    mean = sum(r["logprob"] for r in records) / sum(r["completion_tokens"] for r in records)
    results = {name: values for name, *values in table_after(page, "Against")}
    assert float(results["Perplexity"][0].replace(",", "")) == pytest.approx(
        math.exp(-mean), abs=1e-3
    )


@pytest.mark.parametrize("lengths", [[7], [1, 20], [1, 21], [3, 50, 64], [0, 1000, 1000]])
def test_the_token_axis_runs_from_the_shortest_to_the_longest(lengths):
    bins = Figures({"tokens": Counter(lengths)}).histogram("tokens")
    assert (bins[0].least, bins[-1].greatest) == (min(lengths), max(lengths))
    for least, greatest, samples in bins:
        assert samples == sum(least <= length <= greatest for length in lengths)
    assert sum(bin.samples for bin in bins) == len(lengths)


def rows_of(page):
    """The number and the kind of each row on the page."""
    return [(int(n), kind) for n, kind in re.findall(r'data-index="(\d+)" data-kind="(.*?)"', page)]


def test_wrong_answers_come_first_and_so_do_rows_that_flipped(run, jsonl):
    golds = [1, 3, 2, 1]
    data = jsonl([{"prompt": "q" if i < 3 else None, "answer": n} for i, n in enumerate(golds)])
    keys = ["eval.grader=number", "sampling.max_tokens=250"]
    first, second = (run(*keys, data=data, engine=says(f"{'x' * 230} {n}")) for n in (1, 2))
    page = page_of(first)
    assert table_after(page, "Score")[1][1:4] == ["4", "25.0% (4.6% to 69.9%)", "1"]
    assert rows_of(page) == [(1, "wrong"), (2, "wrong"), (3, "failed"), (0, "right")]
    assert re.search(r"temperature</span> 0\b", page)

    page = page_of(first, second)
    assert rows_of(page)[:3] == [(0, "turned wrong"), (2, "turned right"), (1, "other text")]
    assert f"[31 equal characters] …{'x' * 199} <mark>2</mark>" in page


def test_a_conversation_is_shown_and_compared_in_every_turn(run, jsonl):
    job = {"data": jsonl([{"turns": ["a", "b"]}]), "engine": says("ok")}
    first = run("prompt.turns_column=turns", "output_column=answer", **job)
    for output in (first, run("prompt.column=answer", data=first, engine=Script())):
        assert re.findall(r'"turn"><b>(\w+)</b>', page_of(output)) == ["user", "assistant"] * 2
    job["data"] = jsonl([{"turns": ["a", "b", "c"]}], "longer.jsonl")
    page = page_of(first, run("prompt.turns_column=turns", **job))
    assert rows_of(page)[0] == (0, "other text") and "ok\n\nok<mark>\n\nok</mark>" in page


def test_embeddings_are_shown_and_compared(run, jsonl):
    job = {"task": "embed", "data": jsonl(["one two", "three"])}
    first = run("pooling.type=last", **job)
    page = page_of(first, run("pooling.type=mean", **job))
    assert "Of 2 samples in both runs, 2 differ" in page
    assert rows_of(page)[:2] == [(0, "other vector"), (1, "other vector")]
    assert f"[{next(Contents.at(first).records())['embedding'][0]:.7g}, " in page_of(first)
    assert "Of 2 samples in both runs, 0 differ" in page_of(first, first)


def test_the_page_says_what_it_leaves_out(run, jsonl, monkeypatch):
    monkeypatch.setitem(figures.SHOWN, "cut off", 2)
    output = run(data=jsonl(list("abcdefgh")), engine=Script())
    page = page_of(output)
    assert len(rows_of(page)) == 2 and "leaves out 6 cut off" in page
    assert "All 8 samples have 8 tokens, which is max_tokens." in page
    assert {0, 1, 2, 7} <= dict(rows_of(page_of(output, "--rows", "0-2,7"))).keys()


def test_a_prompt_is_shown_only_if_it_is_the_one_that_the_model_read(run, copy, jsonl):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "x" * 90 + "!"}]
    keys = ["prompt.truncate=left", "prompt.max_tokens=60"]
    job = {"model": copy, "data": jsonl([{"messages": chat}]), "engine": Script()}
    stored = run(*keys, "prompt.store=true", **job)
    (record,) = Contents.at(stored).records()
    plain = run(*keys, **job)
    page = page_of(plain)
    assert f">{record['rendered_prompt']}<" in page
    assert f"truncated by {record['truncated_tokens']} tokens" in page
    assert '<b>system</b><div class="text" dir="auto">Be brief.</div>' in page

    (copy / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    page = page_of(plain)
    assert "Rendered prompt" not in page and "do not give the same requests" in page
    shutil.rmtree(copy)
    assert "prompt.store=true keeps them" in page_of(plain)
    assert record["rendered_prompt"] in page_of(stored)


def test_a_chain_shows_the_users_columns_and_the_earlier_answers(run, jsonl):
    output = jsonl([{"prompt": "a", "input_text": "b"}])
    for keys in ([], [], ["output_column=third"], []):
        output = run("prompt.column=prompt", *keys, data=output, engine=Script())
    page = page_of(output).partition("<th>Input</th>")[2]
    names = re.findall(r'<div class="faint">(\w+)</div>', page)
    assert names == ["prompt", "input_text", "input_completion", "input_input_completion", "third"]


@pytest.mark.parametrize(
    ("limit", "ticks", "mark"),
    [
        (None, [10, 20, 30, 40], None),
        (100, [20, 40, 60, 80, 100], 97.5 / 98),
        (999, [10, 20, 30, 40], None),
    ],
)
def test_a_chart_has_round_ticks_and_marks_a_limit_that_is_near(limit, ticks, mark):
    drawn = charts.chart(Figures({"n": Counter([3, 3, 41])}).histogram("n"), limit)
    assert [tick.value for tick in drawn.lengths] == ticks and drawn.mark == mark
    assert [tick.value for tick in drawn.counts] == [0, 1, 2]
