"""Turns and environments."""

import hashlib
import json
import os
import random
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline import report
from pipeline.base.errors import JobError
from pipeline.config.schema import Config, Prompt
from pipeline.environment.process import find_function
from pipeline.store.checkpoints import ShardCheckpoint
from tests.support.doubles import Script
from tests.support.jobs import no_weights, says, summary
from tests.support.processes import wait_until
from tests.support.stopping import KilledAt
from tests.support.tiny import byte_tokenizer, save_tiny

TURNS = "prompt.turns_column=turns"
TOOL = "prompt.environment=tests.support.environments:tool"
MISBEHAVE = "prompt.environment=tests.support.environments:misbehave"
FEW = "environment.processes=3"
LETTERS = "sampling.regex=[u-z]{40}"  # whose tokens are those of their text


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048)


def chats(output):
    return [json.loads(text) for text in pipeline.load(output).conversation]


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def assert_all_end(log):
    pids = [line.split()[-1] for line in lines(log)]
    assert pids
    wait_until(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize("keys", [[], [LETTERS], ["sampling.stop=[a,b,c,d,e,f,g,h,i,j]"]])
def test_a_second_turn_equals_a_run_of_the_whole_chat(run, jsonl, keys):
    keys = ["sampling.max_tokens=41", "sampling.logprobs=1", "prompt.store=true", *keys]
    data = jsonl([{"turns": [f"Question {i}", "And why?"]} for i in range(6)])
    output = run(TURNS, "prompt.system=Be brief.", *keys, data=data)
    rows = pipeline.load(output)
    assert [m["role"][0] for m in chats(output)[0]] == list("suaua")
    for turn, end in [(0, 2), (1, 4)]:
        data = jsonl([{"messages": chat[:end]} for chat in chats(output)], "whole.jsonl")
        whole = pipeline.load(run(*keys, data=data))
        assert whole.completion.tolist() == [answers[turn] for answers in rows.completions]
    same = whole.columns.drop(["messages", "request_hash"])
    assert rows[same].to_json(double_precision=15) == whole[same].to_json(double_precision=15)
    assert rows.logprob.tolist() == whole.logprob.tolist()
    assert not set(rows.request_hash) & set(whole.request_hash)


def test_the_first_turn_draws_as_a_plain_run_and_each_later_one_anew(run, jsonl):
    # Only the last message is rendered, so the turns differ in nothing but their draws.
    keys = [
        "sampling.temperature=1",
        "sampling.n=3",
        "prompt.chat_template={{messages[-1].content}}",
    ]
    data = jsonl([{"turns": ["Hello"] * 3, "prompt": "Hello"}] * 2)
    rows = pipeline.load(run(TURNS, *keys, data=data))
    assert rows.sample_index.tolist() == [0, 1, 2] * 2
    plain = pipeline.load(run(*keys, data=data))
    assert [answers[0] for answers in rows.completions] == plain.completion.tolist()
    assert len({answer for answers in rows.completions for answer in answers}) == 18


def test_eight_turns_compute_little_more_than_their_new_tokens(run, jsonl, roomy):
    chance = random.Random(0)
    data = [{"turns": [f"{chance.getrandbits(400):x}" for _ in range(8)]} for _ in range(4)]
    output = run(TURNS, LETTERS, "sampling.max_tokens=40", data=jsonl(data), model=roomy)
    tokenizer = byte_tokenizer()
    new = 0
    for chat in chats(output):
        earlier = []
        for end in range(1, len(chat), 2):
            text = tokenizer.apply_chat_template(
                chat[:end], tokenize=False, add_generation_prompt=True
            )
            prompt = tokenizer.encode(text, add_special_tokens=False)
            new += len(prompt) - len(os.path.commonprefix([earlier, prompt]))
            earlier = prompt + tokenizer.encode(chat[end]["content"], add_special_tokens=False)
    assert len(chat) == 16
    assert 0.95 * new < summary(output)["computed_prompt_tokens"] < 1.15 * new


def test_turns_go_on_when_the_environment_ends_and_max_turns_ends_both(run, jsonl, caplog):
    rows = [{"turns": ["a", "b"], "answers": 2}, {"turns": ["a"], "answers": 9}]
    output = run(TURNS, TOOL, "prompt.max_turns=3", data=jsonl(rows), engine=says("ok"))
    roles = ["".join(message["role"][0] for message in chat) for chat in chats(output)]
    assert roles == ["uataua", "uatatat"]
    assert "prompt.max_turns has ended a conversation" in caplog.text


def test_the_tool_loop_recipe_hands_over_parsed_calls_and_renders_their_results(run, jsonl, roomy):
    template = "{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}{% endfor %}"
    row = {"messages": [{"role": "user", "content": "Add"}], "tools": [{"name": "add"}]}
    keys = ["experiment=tool_loop", TOOL.replace(":tool", ":run_calls"), "prompt.max_turns=2"]
    keys += [f"prompt.chat_template={template}", "prompt.store=true", "sampling.max_tokens=99"]
    engine = says('<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>')
    output = run(*keys, data=jsonl([row]), engine=engine, model=roomy)
    (chat,) = chats(output)
    assert [message["role"][0] for message in chat] == list("uatat")
    assert json.loads(chat[2]["content"]) == {"a": 1}
    assert '"arguments": {"a": 1}' in pipeline.load(output).rendered_prompt[0]


def test_bad_turns_and_a_chat_that_outgrows_its_limit_are_error_rows(run, jsonl):
    turns = [["a"], "a", [], ["a", 1], ["a"] * 17, ["a", "b" * 60], '["a", "b"]']
    data = jsonl([{"turns": cell} for cell in turns])
    rows = pipeline.load(run(TURNS, "prompt.max_tokens=60", data=data, engine=says("ok")))
    assert rows.error_code.fillna("").tolist() == ["", *["bad_turns"] * 4, "prompt_too_long", ""]
    assert rows.error[5].startswith("in turn 2,") and list(rows.completions[5]) == ["ok"]


def answered(output):
    """The calls that a resumed launch has no need to make, by row."""
    files = [path.read_bytes() for path in output.glob("_run/*/spills/*")]
    traces = ShardCheckpoint.merge(files).traces
    calls = Counter(row for (row, _), trace in traces.items() if trace.reply is not None)
    for part in output.glob("*.parquet"):
        for row in set(pq.read_table(part)["row_index"].to_pylist()):
            calls[row] = 2 * 4
    return calls


def test_a_killed_tool_loop_equals_an_undisturbed_one_and_repeats_no_saved_call(
    run, jsonl, tmp_path
):
    logs = [tmp_path / f"{row}.log" for row in range(12)]
    rows = [{"prompt": log.stem, "answers": 4, "log": str(log), "seconds": 0.01} for log in logs]
    job = [TOOL, FEW, "sampling.temperature=1", "sampling.n=2", "sampling.stop=[a,b,c,d,e,f]"]
    job += [f"data={jsonl(rows)}", "checkpoint.unit_rows=4", "engine.max_num_seqs=6"]
    expected = pq.read_table(run(*job, dp=2))
    assert [len(lines(log)) for log in logs] == [2 * 4] * 12
    output = tmp_path / "killed"
    chance = random.Random(0)
    fragile = ["checkpoint.seconds=0.02", "launcher.max_restarts=0"]
    for _ in range(3):
        with pytest.raises(JobError, match="killed"):
            run(*job, *fragile, output=output, dp=1, engine=KilledAt(chance.randrange(15, 35)))
    saved = answered(output)
    assert 0 < saved.total() < 12 * 2 * 4
    for log in logs:
        log.unlink()
    assert pq.read_table(run(*job, output=output)) == expected
    assert [len(lines(log)) for log in logs] == [2 * 4 - saved[row] for row in range(12)]


def test_only_a_row_error_is_stored_and_other_failures_leave_rows_unfinished(run, jsonl, tmp_path):
    log = tmp_path / "calls.log"
    prompts = ["fine", "refuse", "flaky", "raise", "exit", "text", "no role"]
    data = jsonl([{"prompt": prompt, "log": str(log)} for prompt in prompts])
    job = [MISBEHAVE, FEW, "environment.retries=1", f"data={data}", f"output={tmp_path}/out"]
    with pytest.raises(JobError, match=r"rows \[3, 4, 5, 6\] unfinished") as failure:
        run(*job, engine=Script())
    assert "Row 3: KeyError: 'city' (environments.py, line" in str(failure.value)
    assert "Row 4: its process ended with status 3" in str(failure.value)
    calls = Counter(line.rpartition(" ")[0] for line in lines(log))
    assert [calls[prompt] for prompt in prompts] == [1, 1, 2, 2, 2, 2, 2]
    assert_all_end(log)

    log.unlink()
    log.with_name("mended").touch()
    output = run(*job, "skip_rows=[6]", engine=Script())
    rows = pipeline.load(output)
    assert rows.error_code.dropna().to_dict() == {1: "environment_error", 6: "skipped"}
    assert rows.error[1] == "no such city" and len(rows.completions[1]) == 1
    assert len(lines(log)) == 3 and summary(output)["completion_tokens"] == 0


def test_a_call_past_its_limit_is_killed_with_its_programs_and_is_no_stall(run, jsonl, tmp_path):
    log = tmp_path / "calls.log"
    keys = ["environment.timeout_seconds=5", "environment.retries=0", "launcher.stall_seconds=3"]
    with pytest.raises(JobError, match="Row 0: it ran past environment.timeout_seconds=5"):
        run(MISBEHAVE, *keys, data=jsonl([{"prompt": "hang", "log": str(log)}]), engine=Script())
    assert len(lines(log)) == 2
    assert_all_end(log)


def test_calls_and_their_programs_die_with_their_worker(run, jsonl, tmp_path):
    log = tmp_path / "calls.log"
    data = jsonl([{"prompt": "hang and lose the worker", "log": str(log)}])
    with pytest.raises(JobError, match="killed"):
        run(MISBEHAVE, "launcher.max_restarts=0", data=data, engine=Script())
    assert len(lines(log)) == 2
    assert_all_end(log)


def test_a_loaded_model_ends_a_jobs_processes_and_runs_the_next(run, tiny, tmp_path):
    log = tmp_path / "calls.log"
    with pipeline.LLM(tiny, device="cpu", dp=1, max_tokens=4) as llm:
        rows = [{"prompt": "fine", "log": str(log)}]
        llm.generate(rows, prompt={"environment": MISBEHAVE.partition("=")[2]})
        assert_all_end(log)
        turns = llm.generate([{"turns": ["a", "b"]}], prompt={"turns_column": "turns"})
        assert llm.generate(["a"]).completion[0] == turns.completions[0][0]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("messages + [dict(role='user', content='And?')]", "only the messages to append"),
        ("messages[-1:]", "an assistant's message last"),
    ],
)
def test_a_reply_must_be_new_and_leave_something_to_answer(
    run, jsonl, file, monkeypatch, reply, message
):
    monkeypatch.chdir(file("mine.py", f"def step(messages, row):\n    return {reply}\n").parent)
    keys = ["prompt.environment=mine:step", "environment.retries=0"]
    with pytest.raises(JobError, match=message):
        run(*keys, data=jsonl(["a"]), engine=says("ok"))


def test_a_pipeline_py_beside_the_module_is_not_taken_for_ours(file, monkeypatch):
    file("pipeline.py", "raise SystemExit(1)\n")
    source = "from pipeline import RowError\ndef step(messages, row):\n    return None\n"
    monkeypatch.chdir(file("mine.py", source).parent)
    function = find_function(Config(prompt=Prompt(environment="mine:step")))
    assert function.fingerprint == hashlib.sha256(source.encode()).hexdigest()[:32]


def test_a_changed_module_is_another_job(run, file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file("mine.py", "def step(messages, row):\n    return None\n")
    output = run("prompt.environment=mine:step", FEW, engine=Script())
    file("mine.py", "def step(messages, row):\n    return []\n")
    with pytest.raises(JobError, match="prompt.environment has other content"):
        run("prompt.environment=mine:step", output=output, engine=no_weights)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["prompt.environment=absent:step"], "No module named 'absent'"),
        (["prompt.environment=json:absent"], "has no attribute 'absent'"),
        (["prompt.turns_column=absent"], "prompt.turns_column names the column"),
        ([TURNS, "prompt.template=Hi"], "both give the prompt"),
        ([TOOL, "prompt.chat=false"], "needs a chat template"),
        ([TOOL, "reuse=[earlier]"], "reuse cannot go with"),
        (["prompt.max_turns=2"], "prompt.max_turns needs"),
        ([FEW], "need prompt.environment"),
    ],
)
def test_mistakes_show_before_weights_load(run, keys, message):
    with pytest.raises(JobError, match=message):
        run(*keys, engine=no_weights)


@pytest.mark.slow
def test_more_conversations_than_a_window_holds_go_on_past_an_unfinished_row(run, jsonl, tmp_path):
    rows = [{"prompt": f"{row}", "answers": 3} for row in range(2500)]
    rows[7]["answers"] = None  # which the function cannot compare
    job = [TOOL, FEW, "environment.retries=0", f"data={jsonl(rows)}", f"output={tmp_path}/out"]
    with pytest.raises(JobError, match=r"rows \[7\] unfinished"):
        run(*job, dp=2, engine=says("ok"))
    output = run(*job, "skip_rows=[7]", engine=says("ok"))
    assert summary(output)["completion_tokens"] == 0
    assert pipeline.load(output).completions.dropna().map(len).tolist() == [3] * 2499


@pytest.mark.slow
def test_a_function_that_always_fails_ends_the_job_early(run, jsonl):
    data = jsonl([{"prompt": f"{row}"} for row in range(5000)])
    with pytest.raises(JobError, match="KeyError: 'answers'") as failure:
        run(TOOL, FEW, "environment.retries=0", data=data, engine=says("ok"))
    assert "4999" not in str(failure.value)


def test_the_report_of_a_run_with_turns_says_why_it_shows_no_prompt(run, jsonl):
    output = run(TURNS, data=jsonl([{"turns": ["a", "b"]}]), engine=says("ok"))
    assert report.main([str(output)]) == 0
    assert "only under prompt.store" in (output / "_run/report.html").read_text()


def test_a_later_stage_reads_a_conversation_as_a_chat(run, jsonl):
    first = run(TURNS, "output_column=answer", data=jsonl([{"turns": ["a"]}]), engine=says("b"))
    keys = ["prompt.column=answer_conversation", "prompt.store=true", "prompt.chat=true"]
    scored = run(*keys, task="score", data=first)
    assert list(pipeline.load(scored).rendered_prompt) == ["<s><user>a<end><bot>"]
