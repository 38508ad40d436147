"""Prefills, biases, guided reasoning and parsed columns, in whole jobs."""

import json
import re

import jsonschema
import pytest
from openai.types.chat import ChatCompletion

import pipeline
from engine import AfterThought, GrammarCompiler, Vocabulary
from pipeline import export
from pipeline.base.errors import JobError
from pipeline.config import overrides
from pipeline.tasks.grammars import _definition
from pipeline.tasks.reasoning import Reasoning
from pipeline.tasks.text import Detokenizer
from tests.e2e.test_structured import ITEM, line
from tests.support.jobs import no_weights, says, summary
from tests.support.stopping import StopsAt
from tests.support.tiny import CHAT_TEMPLATE, EOS, byte_tokenizer

THINKING = "prompt.chat_template_kwargs.thinking=true"
THINK_END = 6
TOOL = {"type": "function", "function": {"name": "f", "parameters": ITEM}}
WITH_TOOLS = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{{ reasoning_effort }}"
CALL = '<tool_call>{"name": "f", "arguments": {"ok": true}}</tool_call>'


def rows(output):
    return pipeline.load(output).to_dict("records")


def messages(output, tmp_path):
    """Each line's first choice, or its error."""
    assert export.main([str(output), str(tmp_path / f"{output.name}.jsonl")]) == 0
    found = {}
    for text in (tmp_path / f"{output.name}.jsonl").read_text().splitlines():
        result = json.loads(text)
        if result["error"]:
            found[result["custom_id"]] = result["error"]["message"]
        else:
            body = ChatCompletion.model_validate(result["response"]["body"])
            found[result["custom_id"]] = body.choices[0]
    return found


def test_a_prefill_and_a_continued_message_give_one_prompt(run, jsonl):
    data = jsonl([{"prompt": "hi", "word": "Yes"}])
    (prefilled,) = rows(run("prompt.prefill={{ word }},", "prompt.store=true", data=data))
    assert prefilled["rendered_prompt"] == "<s><user>hi<end><bot>Yes,"
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Yes,"}]
    data = jsonl([{"messages": chat}, {"messages": chat[:1]}], "chats.jsonl")
    keys = ["prompt.chat_template_kwargs.continue_final_message=true", "prompt.store=true"]
    continued, fresh = rows(run(*keys, data=data))
    assert continued["request_hash"] == prefilled["request_hash"]
    assert fresh["rendered_prompt"] == "<s><user>hi<end><bot>"


def test_logit_bias_steers_only_its_own_row(run, jsonl):
    (plain,) = rows(run(data=jsonl(["a"])))
    first = int(plain["token_ids"][0])
    biases = [{"50": 100}, {str(first): -100}, {"50": 0}, {"999": 1}]
    data = jsonl([{"prompt": "a", "logit_bias": bias} for bias in biases], "biases.jsonl")
    forced, banned, idle, unknown = rows(run("sampling.from_columns=[logit_bias]", data=data))
    assert [*forced["token_ids"]] == [50] * 8 and first not in banned["token_ids"]
    assert forced["logprob"] < -8  # of the raw logits
    assert (idle["request_hash"], idle["logprob"]) == (plain["request_hash"], plain["logprob"])
    assert forced["request_hash"] != plain["request_hash"] and unknown["error_code"] == "bad_params"


def test_a_budget_and_a_schema_after_it_resume_to_the_same_bits(run, stop, jsonl, caplog):
    keys = [THINKING, "sampling.thinking_budget=6", f"sampling.json_schema={json.dumps(ITEM)}"]
    keys += ["sampling.max_tokens=30", "sampling.temperature=1", "parse=[json,reasoning]"]
    data = jsonl([{"prompt": text, "content": "mine"} for text in "abcd"])
    whole = pipeline.load(run(*keys, data=data))
    assert "Warning" not in caplog.text and whole.input_content.tolist() == ["mine"] * 4
    assert max([*ids].index(THINK_END) for ids in whole.token_ids) == 6
    assert whole.json.tolist() == [json.loads(content) for content in whole.content]
    for step in (4, 11):  # in the reasoning, and in the answer
        output = stop(*keys, data=data, engine=StopsAt(step))
        assert pipeline.load(run(*keys, data=data, output=output)).equals(whole)
        assert summary(output)["resumed_tokens"] > 0
        output.rename(output.with_name(f"step{step}"))


def allowed_after(tokenizer, prompt, text, regex, budget):
    """The tokens that the guide allows, or None for nearly all."""
    core = tokenizer.backend_tokenizer
    compiler = GrammarCompiler(Vocabulary(core.to_str(), len(tokenizer), [EOS]))
    prompt, tokens = (tokenizer.encode(t, add_special_tokens=False) for t in (prompt, text))
    thought = Reasoning(tokenizer, Detokenizer(tokenizer)).thought(prompt, budget)
    guide = compiler.compile(AfterThought(thought, regex and _definition(None, regex)))
    stepped = guide()
    for count, token in enumerate(tokens):
        mask = stepped.allowed(tokens[:count])
        assert not mask or int.from_bytes(mask, "little") >> token & 1
    mask = stepped.allowed(tokens)
    assert guide().allowed(tokens) == mask  # as after a resume
    bits = int.from_bytes(mask, "little")
    allowed = {tokenizer.decode([token]) for token in range(len(tokenizer)) if bits >> token & 1}
    return allowed if 0 < len(allowed) < 100 else None


HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
ANALYSIS = "<|channel|>analysis<|message|>"


@pytest.mark.parametrize(
    "added, prompt, text, regex, budget, allowed",
    [
        ([], "<bot>", "", "y", None, {"y", "<think>"}),
        ([], "<user><think><end><bot>", "y", "y", None, {"</s>"}),
        ([], "<bot>", "<think>hm", "y", None, None),
        ([], "<bot>", "<think>hm</think>", "y", None, {"y"}),
        ([], "<bot>", "\n<think>hm", None, 2, {"</think>"}),
        ([], "<bot>", "<think>hm</think>", None, 2, None),
        ([], "<bot>", "no thought", None, 2, None),
        ([], "<bot><think>", "", None, 0, {"</think>"}),
        ([], "<bot>[THINK]", "hm[/THINK", "y", None, {"]"}),
        ([], "<bot>[THINK]", "hm[/THINK]", "y", 2, {"y"}),
        (["<|channel>", "<channel|>"], "<bot>", "<|channel>thought\nh", "y", 2, {"<channel|>"}),
        (HARMONY, "<|start|>assistant", "", "y", None, {"<|channel|>"}),
        (HARMONY, "<|start|>assistant", f"{ANALYSIS}h<|end|>", "y", None, {"<|start|>"}),
        (HARMONY, "<|start|>assistant", f"{ANALYSIS}h<|end|>", None, 5, None),
        (HARMONY, "<|start|>assistant", f"{ANALYSIS}h<|end|>", None, 1, {"<|start|>"}),
    ],
)
def test_what_the_guide_allows(added, prompt, text, regex, budget, allowed):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(added, special_tokens=True)
    assert allowed_after(tokenizer, prompt, text, regex, budget) == allowed


def test_a_finished_run_is_parsed_by_reusing_it(run, jsonl, tmp_path, caplog):
    keys = [THINKING, "sampling.max_tokens=99"]
    data = jsonl(["a"])
    plain = run(*keys, data=data, engine=says(f"hm</think>So{CALL}"))
    assert "greedy sampling" in caplog.text and "content" not in pipeline.load(plain)
    parsed = run(*keys, "parse=tool_calls", data=data, reuse=plain, engine=says("never"))
    (row,) = rows(parsed)
    assert (row["reasoning"], row["content"]) == ("hm", "So")
    assert [*row["tool_calls"]] == [{"name": "f", "arguments": '{"ok": true}'}]
    assert export.main([str(parsed), str(tmp_path / "out.csv")]) == 0


@pytest.mark.parametrize("parse", ["[]", "[reasoning]", "[tool_calls]"])
def test_a_batch_export_has_calls_and_reasoning(run, jsonl, file, tmp_path, parse):
    lines = [
        line("both", tools=[TOOL]),
        line("one", tools=[TOOL], parallel_tool_calls=False),
        line("none", tools=[TOOL], tool_choice="none"),
        line("cut", tools=[TOOL], max_tokens=30),
    ]
    keys = [f"prompt.chat_template={file('t.jinja', WITH_TOOLS + CHAT_TEMPLATE)}", f"parse={parse}"]
    engine = says(f"<think>hm</think>{CALL}{CALL}")
    found = messages(
        run(*keys, "sampling.max_tokens=200", data=jsonl(lines), engine=engine), tmp_path
    )
    both = found["both"].message
    assert (both.content, both.reasoning, found["both"].finish_reason) == (None, "hm", "tool_calls")
    assert [call.function.name for call in both.tool_calls] == ["f", "f"]
    assert len({call.id for call in both.tool_calls}) == 2
    assert len(found["one"].message.tool_calls) == 1
    assert found["none"].message.tool_calls is found["cut"].message.tool_calls is None
    assert found["none"].message.content.startswith("<think>" if parse == "[]" else CALL)


@pytest.mark.parametrize(
    ("opening", "text", "calls"),
    [
        ("<think>", f"I might {CALL}", 0),
        ("<think>", f"I might {CALL}</think>{CALL}", 1),
        ("", CALL.replace("true", '"</think>"'), 1),
    ],
)
def test_a_batch_export_takes_calls_only_from_the_parsed_answer(
    run, jsonl, file, tmp_path, opening, text, calls
):
    template = file("t.jinja", WITH_TOOLS + "{{ messages[0].content }}" + opening)
    keys = [f"prompt.chat_template={template}", "parse=reasoning", "sampling.max_tokens=200"]
    output = run(*keys, data=jsonl([line("a", tools=[TOOL])]), engine=says(text))
    assert len(messages(output, tmp_path)["a"].message.tool_calls or ()) == calls


def test_a_row_with_its_own_schema_is_told_that_json_keeps_the_jobs_type(run, jsonl, caplog):
    keys = ["parse=[json]", 'sampling.json_schema={"type": "integer"}']
    data = jsonl([{"prompt": "a", "json_schema": '{"type": "boolean"}'}])
    output = run(*keys, "sampling.from_columns=[json_schema]", data=data, engine=says("true"))
    assert rows(output)[0]["completion"] == "true"
    assert "a row has a schema of its own" in caplog.text


@pytest.mark.parametrize(("parse", "warns"), [("[]", True), ("[reasoning]", False)])
def test_turns_of_a_model_that_reasons_ask_for_parse(run, jsonl, caplog, parse, warns):
    keys = [THINKING, "prompt.turns_column=turns", f"parse={parse}"]
    run(*keys, data=jsonl([{"turns": ["a"]}]), engine=says("b"))
    assert ("parse=[reasoning]" in caplog.text) == warns


def test_a_batch_lines_own_choice_and_options(run, jsonl, file, tmp_path):
    parameters = {"properties": {"item": {"$ref": "#/$defs/item"}}, "required": ["item"]}
    parameters["$defs"] = {"item": ITEM}
    tools = [TOOL, {"type": "function", "function": {"name": "g", "parameters": parameters}}]
    named = {"type": "function", "function": {"name": "g"}}
    lines = [
        line("named", tools=tools, tool_choice=named),
        line("required", tools=tools, tool_choice="required", parallel_tool_calls=False),
        line("options", chat_template_kwargs={"thinking": True}, reasoning_effort="low"),
        line("biased", logit_bias={"5": 100}, max_tokens=2),
        line("no such tool", tools=[TOOL], tool_choice=named),
        line("no such option", chat_template_kwargs={"colour": 1}),
    ]
    template = file("t.jinja", WITH_TOOLS + CHAT_TEMPLATE)
    keys = [f"prompt.chat_template={template}", "sampling.max_tokens=60", "prompt.store=true"]
    output = run(*keys, data=jsonl(lines))
    found = messages(output, tmp_path)
    (call,) = found["named"].message.tool_calls
    assert call.function.name == "g" and len(found["required"].message.tool_calls) == 1
    jsonschema.validate(json.loads(call.function.arguments), parameters)
    assert rows(output)[2]["rendered_prompt"] == "low<s><user>hi<end><bot><think>"
    assert found["biased"].message.content == "<think><think>"
    assert "no tool" in found["no such tool"] and "colour" in found["no such option"]


def test_the_models_defaults_fill_in_what_is_not_given(copy, file):
    recommended = {"do_sample": True, "temperature": 0.6, "top_k": 20}
    (copy / "generation_config.json").write_text(json.dumps(recommended))
    keys = [f"model={copy}", "sampling.defaults=model"]
    taken = overrides.parse([*keys, "sampling.n=2"]).sampling
    assert (taken.temperature, taken.top_k, taken.top_p) == (0.6, 20, 1)
    saved = file("conf/experiment/greedy.yaml", "# @package _global_\nsampling: {temperature: 0}")
    given = {"model": copy, "sampling": {"defaults": "model", "temperature": 0}}
    for config in (
        overrides.parse([*keys, "sampling.temperature=0"]),
        overrides.parse([*keys, "experiment=greedy"], str(saved.parents[1])),
        overrides.from_python(given),
    ):
        assert (config.sampling.temperature, config.sampling.top_k) == (0, 20)
        assert config.output_folder() != overrides.parse(keys).output_folder()


def test_the_ways_to_write_a_bias():
    configs = [overrides.from_python({"model": "m", "sampling": {"logit_bias": {7: -1, 5: 2.5}}})]
    for text in ('{"5": 2.5, "7": -1}', "{5:2.5,7:-1}"):
        configs.append(overrides.parse(["model=m", f"sampling.logit_bias={text}"]))
    assert {config.sampling.params().logit_bias for config in configs} == {((5, 2.5), (7, -1))}


@pytest.mark.parametrize(
    "keys, message",
    [
        (["parse=[json]"], "needs sampling.json_schema"),
        (["parse=[json]", "sampling.json_schema={"], "cannot be used"),
        (["parse=[thought]"], "parse must be 'reasoning', 'tool_calls' or 'json'"),
        (["parse=[reasoning]", "task=score"], "needs task=generate"),
        (["prompt.prefill={{ nothing }}"], "prompt.prefill"),
        (["sampling.logit_bias={a:1}"], "must map token ids to numbers"),
        (["sampling.logit_bias={1:101}"], "between -100 and 100"),
        (["sampling.logit_bias={999:1}"], "outside the model's vocabulary"),
    ],
)
def test_a_bad_key_fails_before_weights_load(run, keys, message):
    with pytest.raises(JobError, match=re.escape(message)):
        run(*keys, engine=no_weights)


def test_an_environment_gets_the_parsed_message(run, jsonl, file, monkeypatch):
    source = "def reply(messages, row):\n"
    source += '    call = messages[-1]["tool_calls"][0]\n'
    source += '    return [{"role": "tool", "tool_call_id": call["id"], "content": "42"}]\n'
    monkeypatch.chdir(file("parsed_tools.py", source).parent)
    template = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    template += (
        "{{ c.function.name }}{{ c.function.arguments.values()|join }}{% endfor %}{% endfor %}"
    )
    keys = ["prompt.environment=parsed_tools:reply", "prompt.max_turns=2", "parse=[tool_calls]"]
    keys += [f"prompt.chat_template={template}", "sampling.max_tokens=99", "prompt.store=true"]
    (row,) = rows(run(*keys, data=jsonl(["a"]), engine=says(f"<think>hm</think>{CALL}")))
    asked, answered = json.loads(row["conversation"])[1:3]
    assert (asked["content"], asked["reasoning_content"]) == ("", "hm")
    assert answered["tool_call_id"] == asked["tool_calls"][0]["id"]
    assert row["rendered_prompt"] == "afTrue42" and len(row["tool_calls"]) == 1
