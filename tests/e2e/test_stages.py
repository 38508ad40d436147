"""`where`, `output_column`, `prompt.store`, and the options of the export."""

import csv
import gzip
import json
import signal

import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline import export, plan, status
from pipeline.base.errors import JobError
from pipeline.prompts.expressions import Expression
from pipeline.store.contents import Contents
from tests.support.doubles import Script
from tests.support.jobs import no_weights, says, summary
from tests.support.stopping import StopsAt

LEVELS = [{"prompt": f"q{i}", "level": level} for i, level in enumerate([1, 5, 1, 1, None, 4])]
TWO = ["sampling.n=2", "sampling.temperature=1"]


def exported(output, name, *options):
    target = output.parent / name
    assert export.main([str(output), str(target), *options]) == 0
    if name.endswith(".jsonl"):
        return [json.loads(line) for line in target.read_bytes().splitlines()]
    return target


def test_where_leaves_rows_out_and_changes_no_bit_of_the_others(run, stop, jsonl, capsys):
    job = {"data": jsonl(LEVELS)}
    whole = pipeline.load(run(*TWO, **job))
    # The first shard has as many samples as input rows, and the second has none.
    keys = [*TWO, "where=level > 3", "checkpoint.unit_rows=2"]
    output = stop(*keys, engine=StopsAt(3, signal.SIGTERM), **job)
    run(*keys, output=output, **job)
    assert pipeline.load(output).equals(
        whole[whole.row_index.isin([1, 5])].reset_index(drop=True).astype({"level": "int64"})
    )
    assert summary(output)["left_out_rows"] == 4
    assert "where left out 4 of 6 rows" in capsys.readouterr().out
    assert status.status(Contents.at(output))["left_out_rows"] == 4
    with pytest.raises(JobError, match="where was 'level > 3'"):
        run(*keys, "where=level > 4", output=output, **job)


@pytest.mark.parametrize(
    ("where", "kept"),
    [("flag", [0]), ("not flag", [1, 2]), ("flag == true", [0]), ("flag != false", [0])]
    + [("bit", [1]), ("flag == 'FALSE'", [1, 2]), ("flag == 'true'", [0])]
    + [("bit == 1", [1]), ("bit | trim != 1.0", [0, 2]), ("bit in [1, 2]", [1])]
    + [("bit | int == '1'", [1]), ("bit == '1.0'", []), ("'als' in flag", [1])]
    + [("bit ~ '9007199254740993' == 9007199254740992", [])],
)
def test_where_takes_the_flags_of_a_csv_file_as_booleans(where, kept):
    rows = [
        {"flag": "True", "bit": "0"},
        {"flag": "false", "bit": "1"},
        {"flag": "FALSE", "bit": "0"},
    ]
    condition = Expression(where, "where", ["flag", "bit"])
    assert [index for index, row in enumerate(rows) if condition.holds(row)] == kept


def test_where_under_choose_and_with_no_row_left(run, jsonl, capsys):
    rows = [{"prompt": "a", "level": 1}] * 120
    output = run("prompt.choices=[x,y]", "where=level > 1", task="choose", data=jsonl(rows))
    assert pipeline.load(output).empty and exported(output, "none.jsonl") == []
    assert "where is true of no row" in "".join(capsys.readouterr())


def test_the_rows_left_out_hide_no_failure(run, jsonl):
    rows = [{"prompt": "a", "level": 1}] * 30 + [{"prompt": None, "level": 2}]
    with pytest.raises(JobError, match="1 of 1 rows failed"):
        run("where=level > 1", data=jsonl(rows), engine=Script())


def test_where_is_checked_before_the_weights_load(run, jsonl, tiny, capsys):
    with pytest.raises(JobError, match="where names the column 'levle'"):
        run("where=levle > 3", data=jsonl(LEVELS), engine=no_weights)
    assert plan.main([f"model={tiny}", f"data={jsonl(LEVELS)}", "where=level > 3"]) == 0
    assert "where leaves out 4 of 6 rows" in capsys.readouterr().out


def test_three_stages_keep_their_columns_few_and_named(run, jsonl):
    data = jsonl([{"topic": "ice", "answer": "gold"}, {"topic": None, "answer": "gold"}])
    first = run(
        "prompt.template={{ topic }}", "output_column=question", data=data, engine=says("Q")
    )
    keys = ["prompt.template={{ question }}", "output_column=answer"]
    second = run(*keys, data=first, engine=says("A"))
    assert pipeline.load(second).error[1].startswith("bad_row: prompt.template failed")

    keys = ["prompt.template={{ question }}{{ answer }}{{ answer_token_ids | length }}"]
    keys += ["where=not answer_error", "prompt.store=true"]
    third = pipeline.load(run(*keys, data=second, engine=says("ok")))
    assert list(third.columns[2 : third.columns.get_loc("rendered_prompt")]) == [
        *("answer_row_index", "question_row_index", "topic", "input_answer"),
        *("question", "question_finish_reason", "answer", "answer_finish_reason"),
    ]
    assert len(third) == 1 and "<user>QA2" in third.rendered_prompt[0]

    asked = run(*keys, "keep_columns=[answer_logprob]", data=second, engine=says("ok"))
    assert pipeline.load(asked).answer_logprob.tolist() == [-1]
    line = exported(second, "second.jsonl")[0]
    assert (line["answer"], line["input_answer"], line["answer_logprob"]) == ("A", "gold", -1)
    assert "completion" not in line
    graded = pipeline.evaluate(second, grader="exact", column="answer").grades
    assert (graded.answer[0], graded.gold[0]) == ("a", "gold")


def test_a_stored_prompt_is_what_the_model_read_and_changes_no_hash(run, jsonl):
    job = {"data": jsonl([{"prompt": "abcdef", "rendered_prompt": "mine"}]), "engine": Script()}
    keys = ["prompt.chat=false", "prompt.truncate=left", "prompt.max_tokens=4"]
    plain = pipeline.load(run(*keys, **job))
    stored = pipeline.load(run(*keys, "prompt.store=true", "output_column=a", **job))
    assert plain.rendered_prompt[0] == stored.input_rendered_prompt[0] == "mine"
    assert stored.rendered_prompt[0] == "<s>def"
    assert plain.request_hash[0] == stored.request_hash[0]


@pytest.fixture
def judged(run, jsonl):
    rows = [
        {"prompt": "one", "reply": "a", "verdict": "9"},
        {"prompt": "two", "reply": "b", "verdict": "?"},
        {"prompt": "one", "reply": "c", "verdict": "10"},
        {"prompt": "one", "reply": "dd", "verdict": "10"},
        {"prompt": "three", "reply": None, "verdict": "1"},
    ]
    return run("checkpoint.unit_rows=2", data=jsonl(rows), engine=Script())


def test_the_export_chooses_rows_and_columns(judged, caplog):
    def replies(*options):
        return [line["reply"] for line in exported(judged, "a.jsonl", *options)]

    assert replies("--where", "prompt == 'one' and row_index") == ["c", "dd"]
    assert replies("--best", "verdict", "--per", "prompt") == ["c", None]
    assert "1 of 3 groups are left out" in caplog.text
    assert replies("--best", "[verdict, reply | length]", "--per", "prompt") == ["dd"]
    assert replies("--best", "verdict", "--per", "prompt", "--where", "reply < 'c'") == ["a"]

    options = ["--columns", "Reply,row_index", "--where", "verdict == '10'"]
    lines = [{"reply": "c", "row_index": 2}, {"reply": "dd", "row_index": 3}]
    assert exported(judged, "b.jsonl", *options) == lines
    assert pq.read_table(exported(judged, "b.parquet", *options)).to_pylist() == lines
    packed = exported(judged, "b.jsonl.gz", *options).read_bytes()
    assert gzip.decompress(packed) == (judged.parent / "b.jsonl").read_bytes()


def test_the_export_writes_chats(judged, caplog):
    lines = exported(judged, "a.jsonl", "--chat", "user=prompt,assistant=reply")
    assert len(lines) == 4 and "1 rows are left out" in caplog.text
    assert lines[0] == {
        "messages": [{"role": "user", "content": "one"}, {"role": "assistant", "content": "a"}]
    }
    options = ["--chat", "system=reply,user=prompt,assistant=completion", "--columns", "verdict"]
    lines = exported(judged, "a.jsonl", *options)
    assert [len(line["messages"]) for line in lines] == [3, 3, 3, 3, 2]
    assert lines[0]["verdict"] == "9" and "5 chats have an answer that was cut off" in caplog.text


@pytest.mark.parametrize("stage", ["", "answer_"])
def test_the_export_writes_a_conversation_as_its_messages(run, jsonl, stage, caplog):
    data = jsonl([{"turns": ["a", "b"]}, {"turns": ["a", "too long " * 99]}])
    keys = ["prompt.turns_column=turns", *(["output_column=answer"] if stage else [])]
    output = run(*keys, "prompt.max_tokens=99", data=data, engine=says("ok"))
    (line,) = exported(output, "a.jsonl", "--chat", f"assistant={stage}conversation")
    roles = ["user", "assistant"] * 2
    assert line["messages"] == [
        {"role": role, "content": text}
        for role, text in zip(roles, ["a", "ok", "b", "ok"], strict=True)
    ]
    assert "1 rows are left out" in caplog.text


def test_the_export_warns_of_a_parsed_answer_that_was_cut_off(run, jsonl, caplog):
    output = run("parse=[reasoning]", "output_column=answer", data=jsonl(["a"]), engine=Script())
    exported(output, "a.jsonl", "--chat", "user=prompt,assistant=answer_content")
    assert "--where \"answer_finish_reason == 'stop'\" leaves them out" in caplog.text


def test_the_export_explains_its_refusals(judged, capsys):
    for words, message in [
        (["a.csv", "--columns", "replly"], "Did you mean reply"),
        (["a.csv", "--where", "verdict > 3"], "At row 0, --where failed"),
        (["a.csv", "--best", "verdict"], "go together"),
        (["a.csv", "--best", "reply", "--per", "prompt"], "a number for no row"),
        (["a.csv", "--chat", "user=prompt"], "must end in .jsonl"),
        (["a.jsonl", "--chat", "human=prompt"], "ROLE=COLUMN"),
        (["a.jsonl", "--chat", "user=token_ids"], "neither text nor messages"),
    ]:
        assert export.main([str(judged), str(judged.parent / words[0]), *words[1:]]) == 1
        assert message in capsys.readouterr().err
    assert not [*judged.parent.glob("a.*")]


def test_no_text_in_a_csv_is_a_formula(run, jsonl):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\r=1", " \n=1"]
    harmless = ["-5", "a=b", 'é, "b"\nc', "007"]
    rows = [
        {"prompt": "a", "=text": text, "n": -1.5, "tags": ["="]} for text in formulas + harmless
    ]
    with exported(run(data=jsonl(rows), engine=Script()), "a.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    assert [line["'=text"] for line in lines] == [f"'{text}" for text in formulas] + harmless
    assert (lines[0]["n"], lines[0]["tags"], lines[0]["error"]) == ("-1.5", '["="]', "")


def test_an_export_takes_fields_and_instructions(run, jsonl, capsys, caplog):
    rows = [{"prompt": "a", "the text": "b", "meta": {"size": 3}}]
    reply = '{"n":1,"k":"x"}'
    keys = ["output_column=reply", "prompt.store=true", "sampling.max_tokens=20"]
    output = run(*keys, data=jsonl(rows), engine=says(reply))

    fields = ("--columns", "reply.k,meta.size,reply.n,reply.none")
    expected = [{"reply.k": "x", "meta.size": 3, "reply.n": "1", "reply.none": None}]
    assert exported(output, "a.jsonl", *fields, "--where", "reply.n == 1") == expected
    assert pq.read_table(exported(output, "a.parquet", *fields)).to_pylist() == expected

    alike = exported(output, "a.jsonl", "--columns", "reply.K,reply.k,reply.k")
    assert alike == [{"reply.K": None, "reply.k": "x"}]

    chat = """system="Be brief, please.",user="Say: " ~ row['the text'],assistant=reply.k"""
    (line,) = exported(output, "b.jsonl", "--chat", chat)
    assert [turn["content"] for turn in line["messages"]] == ["Be brief, please.", "Say: b", "x"]
    assert "Warning" not in caplog.text

    for options, code, words in [
        (["--chat", "user=reply_rendered_prompt"], 0, "would add them again"),
        (["--where", "prompt == 'z'"], 0, "--where is true of no row"),
        (["--chat", "system=Be brief."], 1, "Fixed text goes in quotes"),
        (["--columns", "meta.sise"], 1, "The fields there are ['size']"),
        (["--columns", "completion"], 1, "'completion' as 'reply'"),
        (["--where", "logprob < 0"], 1, "'logprob' as 'reply_logprob'"),
    ]:
        assert bool(export.main([str(output), str(output.parent / "c.jsonl"), *options])) == code
        assert words in caplog.text + capsys.readouterr().err
