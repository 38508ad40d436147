"""A run's last line, `pipeline.eval` and `pipeline.evaluate`, and few-shot examples."""

import json
import math
import sys

import pytest

import pipeline
from pipeline import eval as command
from pipeline import run as run_command
from pipeline.base import signals
from pipeline.base.errors import JobError
from tests.support.doubles import Script
from tests.support.jobs import no_weights, says
from tests.support.tiny import edit_json

ROWS = [
    {"prompt": "a", "answer": 1, "level": "easy"},
    {"prompt": "b", "answer": 1, "level": "easy"},
    {"prompt": "c", "answer": 2, "level": "hard"},
    {"prompt": None, "answer": 1, "level": "hard"},
]


def last_line(capsys):
    return capsys.readouterr().out.splitlines()[-1]


def as_json(capsys, *words):
    capsys.readouterr()
    assert command.main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_grader_may_come_late_and_is_remembered(run, jsonl, capsys):
    output = run(data=jsonl(ROWS), engine=says("1"))
    assert command.main([str(output)]) == 1
    assert "eval.grader=number" in capsys.readouterr().err

    run("eval.grader=number", "eval.by=level", data=jsonl(ROWS), engine=no_weights, output=output)
    assert last_line(capsys) == "Score: accuracy 50.0% (15.0% to 85.0%) on 4 rows; 1 failed."
    (found,) = as_json(capsys, output)["runs"]
    assert (found["path"], found["rows"], found["failed"]) == (str(output), 4, 1)
    by_level = {level: group["metrics"]["accuracy"] for level, group in found["by"].items()}
    assert (by_level["easy"]["value"], by_level["hard"]["value"]) == (1, 0)
    (found,) = as_json(capsys, output, "eval.by=null", "eval.answer_column=answer - 1")["runs"]
    assert "by" not in found and found["metrics"]["accuracy"]["value"] == 0.25


def test_a_fault_in_the_grader_is_told_twice_and_stops_nothing(run, jsonl, capsys, caplog):
    output = run("eval.grader=number", "drop_columns=[answer]", data=jsonl(ROWS), engine=says("1"))
    assert "will have no score. eval.answer_column names the column 'answer'" in caplog.text
    assert last_line(capsys).startswith("No score, and 1 rows failed. eval.answer_column")
    assert (output / "_SUCCESS").exists()


def test_runs_are_compared_row_by_row(run, jsonl, capsys, caplog):
    first = run(data=jsonl(ROWS), engine=says("1"))
    second = run("limit=3", data=jsonl(ROWS), engine=says("2"))
    (found,) = as_json(capsys, first, second, "eval.grader=exact")["comparisons"]
    assert (found["rows"], found["better"], found["worse"]) == (3, 1, 2)
    assert found["metrics"]["accuracy"]["value"] == pytest.approx(-1 / 3)

    both = pipeline.evaluate([first, second], grader="exact")
    assert both.grades.groupby("run").score.sum().to_dict() == {"limit=null": 2, "limit=3": 1}
    assert "against limit=null" in str(both) and "-33.3%" in str(both)

    other = run(data=jsonl(ROWS[::-1], "other.jsonl"), engine=says("1"))
    assert not pipeline.evaluate(first, other, grader="exact").comparisons
    assert "different data, with other gold answers" in caplog.text


def test_a_sweep_ends_with_its_table(run, tiny, jsonl, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signals, "listen", lambda: None)
    job = [f"model={tiny}", f"data={jsonl(['one two', 'three'])}", f"output={tmp_path}/all"]
    job += ["task=score", "device=cpu"]
    assert run_command.main(["-m", *job, "dtype=float32,bfloat16"]) == 0
    assert "against dtype=float32" in capsys.readouterr().out
    found = pipeline.evaluate(f"{tmp_path}/all/*").runs[0]
    rows = pipeline.load(found.path)
    nats = -rows.logprob.sum()
    assert found.metrics["perplexity"].value == pytest.approx(
        math.exp(nats / rows.completion_tokens.sum())
    )
    assert found.metrics["bits_per_byte"].value == pytest.approx(nats / math.log(2) / 12)


OPENS = "prompt.chat_template={{ messages[0].content }}<think>"


@pytest.mark.parametrize(
    ("keys", "text", "accuracy"),
    [
        ([OPENS], "1", 0),
        ([OPENS, "parse=reasoning"], "1", 0),
        (["prompt.prefill=<think>"], "1", 0),
        ([OPENS, "sampling.max_tokens=16"], "2</think>1", 1),
        ([OPENS, "sampling.regex=1"], "1", 1),
    ],
)
def test_a_thought_that_the_prompt_opened_is_no_answer(run, jsonl, keys, text, accuracy):
    output = run(*keys, data=jsonl(ROWS[:1]), engine=says(text))
    assert pipeline.load(output).completion.tolist() == [text]
    assert pipeline.evaluate(output, grader="number").metrics["accuracy"].value == accuracy


def test_choices_need_no_grader(run, jsonl):
    rows = [{"prompt": str(i), "choices": ["a", "bbbbb", "cc"], "answer": i % 3} for i in range(9)]
    output = run(task="choose", data=jsonl(rows))
    stored = pipeline.load(output)
    by_character = stored.choice_logprobs.map(lambda sums: (sums / [1, 5, 2]).argmax())
    found = pipeline.evaluate(output).metrics
    assert found["accuracy"].value == pytest.approx((stored.choice_index == stored.answer).mean())
    assert found["accuracy_norm"].value == pytest.approx((by_character == stored.answer).mean())


def test_a_judges_interval_counts_each_question_once(run, jsonl):
    def width(samples):
        keys = [f"sampling.n={samples}", "sampling.temperature=1"]
        answers = run(*keys, data=jsonl(ROWS[:3]), engine=says("1"))
        judged = run("prompt.column=completion", data=answers, engine=says("1"))
        mean = pipeline.evaluate(judged, grader="mean", column="answer").metrics["mean"]
        return mean.high - mean.low

    assert width(8) == pytest.approx(width(1))


def test_a_function_of_ones_own(run, jsonl, file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "my_graders", raising=False)
    file(
        "my_graders.py",
        "def easy(completion, row): return row['level'] == 'easy'\n"
        "def length(completion, row): return len(completion)\n"
        "def broken(completion, row): return row['absent']\n",
    )
    output = run("eval.grader=my_graders:easy", data=jsonl(ROWS), engine=says("abcd"))
    assert last_line(capsys).startswith("Score: accuracy 50.0%")
    assert pipeline.evaluate(output).metrics["accuracy"].value == 0.5
    assert pipeline.evaluate(output, grader="my_graders:length").metrics["mean"].value == 3
    with pytest.raises(JobError, match="at row 0, raised KeyError"):
        pipeline.evaluate(output, grader="my_graders:broken")
    for installed in ("operator:contains", "numpy:equal"):
        edit_json(output / "_run/eval.json", grader=installed)
        with pytest.raises(JobError, match="no module of your own"):
            pipeline.evaluate(output)


def test_mistakes_on_the_command_line(run, jsonl, capsys):
    output = str(run("eval.grader=number", data=jsonl(ROWS), engine=says("1")))
    for words, message in [
        ([output, "eval.gradr=math"], "Did you mean eval.grader"),
        ([output, "eval.grader=maths"], "eval.grader must be number, math"),
        ([output, "eval.grader=regex"], "needs eval.pattern"),
        ([output, "eval.pattern=("], "no regular expression"),
        ([output, "eval.by=levle"], "Did you mean level"),
        ([output, "eval.k=4"], "has 1 samples"),
        ([output, "limit=3"], "Only eval.* keys"),
        (["eval.grader=math"], "Name the folder"),
    ]:
        assert command.main(words) == 1
        assert message in capsys.readouterr().err


def prompts_of(run, *keys, **job):
    """The engine echoes each prompt."""
    rows = pipeline.load(run("sampling.max_tokens=120", "sampling.ignore_eos=true", *keys, **job))
    return [text.split("<s>")[1] for text in rows.completion]


def test_examples_are_drawn_by_a_seed(run, jsonl):
    examples = jsonl([{"prompt": f"{i},", "odd": i % 2} for i in range(40)], "examples.jsonl")
    job = {"data": jsonl([{"prompt": "q", "odd": odd} for odd in (0, 1, 1)]), "engine": Script()}
    keys = ["fewshot.n=3", f"fewshot.data={examples}", "fewshot.match=odd", "prompt.chat=false"]
    keys += ["prompt.template={% for s in shots %}{{ s.prompt }}{% endfor %}{{ prompt }}"]
    assert prompts_of(run, *keys, **job) == ["0,2,4,q", "1,3,5,q", "1,3,5,q"]
    drawn = ["14,0,30,q", "37,7,25,q", "37,7,25,q"]  # in every release, or no run would resume
    assert prompts_of(run, *keys, "fewshot.seed=0", **job) == drawn
    assert prompts_of(run, *keys, "fewshot.seed=1", **job) != drawn


def test_examples_as_turns_give_the_prompt_of_that_chat(run, jsonl):
    examples = jsonl([{"Q": "a", "gold": 1}, {"Q": "b", "gold": 2}], "examples.jsonl")
    keys = ["fewshot.n=2", f"fewshot.data={examples}", "fewshot.answer_template={{ gold }}!"]
    turns = ["a?", "1!", "b?", "2!", "c?"]
    chat = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    outputs = [
        run("prompt.system=S", *keys, "prompt.template={{ q }}?", data=jsonl([{"q": "c"}])),
        run("prompt.system=S", data=jsonl([{"messages": chat}], "chat.jsonl")),
    ]
    assert pipeline.load(outputs).request_hash.nunique(dropna=False) == 1
    for wrong, message in [
        ("fewshot.answer_template={{ glod }}", "fewshot.answer_template names the column 'glod'"),
        ("prompt.chat=false", "fewshot.answer_template needs the chat template"),
    ]:
        with pytest.raises(JobError, match=message):
            run(*keys, wrong, data=jsonl([{"q": "c"}]), engine=no_weights)
