"""Reasoning, tool calls and JSON, from a completion's text."""

import json
import random

import pyarrow as pa
import pytest

from pipeline.config.schema import Config, Sampling
from pipeline.parsing.answers import NO_CALLS, Offer, parse_answer
from pipeline.parsing.reasoning import GEMMA, HARMONY, THINK
from pipeline.parsing.typed_json import TypedJson
from pipeline.tasks.parser import Context, Parser
from tests.support.tiny import byte_tokenizer

ARGUMENTS = {"city": "é, x: {1}", "zip": "75", "days": [1, 2], "hot": True}
TEXT = json.dumps(ARGUMENTS)
PARAMETERS = {"properties": {"zip": {"type": "string"}, "days": {"type": "array"}}}
OFFER = Offer([{"type": "function", "function": {"name": "get", "parameters": PARAMETERS}}])
XML = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
QUOTE = '<|"|>'
CALLS = {
    "qwen": f'<tool_call>\n{{"name": "get", "arguments": {TEXT}}}\n</tool_call>',
    "qwen xml": f"<tool_call>\n<function=get>\n{XML}</function>\n</tool_call>",
    "llama": f'{{"name": "get", "parameters": {TEXT}}}',
    "llama tag": f'<|python_tag|>{{"type": "function", "name": "get", "parameters": {TEXT}}}',
    "mistral": f"[TOOL_CALLS]get[ARGS]{TEXT}",
    "mistral id": f"[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{TEXT}",
    "mistral old": f'[TOOL_CALLS] [{{"name": "get", "arguments": {TEXT}, "id": "a1b2c3d4e"}}]',
    "gemma": f"<|tool_call>call:get{{city:{QUOTE}é, x: {{1}}{QUOTE},zip:{QUOTE}75{QUOTE},"
    "days:[1,2],hot:true}<tool_call|>",
    "gpt-oss": f"<|channel|>commentary to=functions.get <|constrain|>json<|message|>{TEXT}",
    "gpt-oss role": f" to=functions.get<|channel|>commentary json<|message|>{TEXT}",
}
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"


def calls_in(text, offer=OFFER):
    calls = parse_answer(text, None, offer).tool_calls
    return calls and [(call["name"], json.loads(call["arguments"])) for call in calls]


@pytest.mark.parametrize(
    "text, opened, expected",
    [
        ("<think>\nhm\n</think>\n\nyes", None, ("hm", "yes")),
        ("hm</think>yes", THINK, ("hm", "yes")),
        ("<think>hm", None, ("hm", None)),
        ("hm", THINK, ("hm", None)),
        ("say <think> or </think>", None, (None, "say <think> or </think>")),
        ("<|channel>thought\nhm<channel|>yes", None, ("hm", "yes")),
        ("hm<channel|>yes", GEMMA, ("hm", "yes")),
        ("[THINK]hm[/THINK]yes", None, ("hm", "yes")),
        (f"{ANALYSIS}<|channel|>final<|message|>yes", None, ("hm", "yes")),
        (f"{ANALYSIS}<|channel|>fin", None, ("hm", None)),
        (f"hm<|end|>{HARMONY.bridge}yes", HARMONY, ("hm", "yes")),
        ("<|channel|>final<|message|>yes", None, (None, "yes")),
    ],
)
def test_reasoning_is_split_from_the_answer(text, opened, expected):
    assert parse_answer(text, opened, NO_CALLS)[:2] == expected


@pytest.mark.parametrize("name", CALLS)
def test_each_format_of_call(name):
    call = CALLS[name]
    harmony = name.startswith("gpt-oss")
    thought = ANALYSIS if harmony else "<think>hm</think>\n"
    assert calls_in(call) == calls_in(thought + call) == [("get", ARGUMENTS)]
    assert parse_answer(thought + call, None, OFFER)[:2] == ("hm", "")
    between = {"llama": "; "}.get(name, "<|call|><|start|>assistant" if harmony else "\n")
    assert len(calls_in(call + between + call)) == 2
    assert len(calls_in(call + between + call, OFFER._replace(most_calls=1))) == 1


@pytest.mark.parametrize("name", CALLS)
def test_a_cut_off_call_is_never_taken_for_a_smaller_one(name):
    call = CALLS[name]
    found = [calls_in(call[:end]) for end in range(len(call))]
    assert all(calls in (None, [], [("get", ARGUMENTS)]) for calls in found)
    assert found[call.index("days")] is None


def test_text_beside_a_call_stays_and_a_call_in_the_reasoning_is_none():
    assert parse_answer(f"Let me see.\n{CALLS['qwen']}", None, OFFER).content == "Let me see."
    assert calls_in(f"<think>{CALLS['qwen']}</think>no") == calls_in('{"name": "Ann"}') == []


def test_no_text_makes_the_parser_raise_or_give_what_cannot_be_stored():
    chance = random.Random(0)
    odd = ["[" * 5000, "9" * 5000, "NaN", '"\\ud800"', "null", "[1]", "</think>", ANALYSIS, QUOTE]
    for _ in range(3000):
        text = chance.choice([*CALLS.values()])
        start = chance.randrange(len(text))
        text = text[:start] + chance.choice(odd) + text[start + chance.randrange(20) :]
        for call in parse_answer(text, None, OFFER).tool_calls or ():
            assert call["name"].encode() and isinstance(
                json.loads(call["arguments"].encode()), dict
            )


def test_an_unknown_format_goes_to_the_tokenizers_response_template():
    tokenizer = byte_tokenizer()
    calls = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    fields = {"tool_calls": calls, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "<bot>", "fields": fields}
    parser = Parser(Config(parse=("tool_calls",)), tokenizer)
    text = 'So<call>{"name": "f", "arguments": {}}</call>'
    found = parser.columns(text, True, Context(offer=OFFER))
    assert (found["content"], found["tool_calls"]) == ("So", [{"name": "f", "arguments": "{}"}])
    assert parser.columns("<call>{</call>", True, Context(offer=OFFER))["tool_calls"] is None


def test_json_after_the_reasoning_is_typed_even_if_it_is_a_call():
    schema = json.dumps({"properties": {"name": {"type": "string"}}})
    config = Config(parse=("json", "tool_calls"), sampling=Sampling(json_schema=schema))
    context = Context(THINK, OFFER, reasons_first=True)
    found = Parser(config, None).columns(f"hm</think>{CALLS['llama']}", True, context)
    assert found["json"] == {"name": "get"} and len(found["tool_calls"]) == 1


def test_a_schema_gives_the_type():
    node = {"properties": {"n": {"type": "integer"}, "next": {"$ref": "#/$defs/node"}}}
    fields = {
        "tag": {"enum": ["a", None]},
        "scores": {"type": "array", "items": {"anyOf": [{"type": "number"}, {"type": "null"}]}},
        "any": {"type": ["string", "integer"]},
        "node": {"$ref": "#/$defs/node"},
    }
    typed = TypedJson(json.dumps({"type": "object", "properties": fields, "$defs": {"node": node}}))
    assert str(typed.type) == (
        "struct<tag: string, scores: list<item: double>, any: string, "
        "node: struct<n: int64, next: string>>"
    )
    value = typed.parse('{"scores": [1, 1e999], "any": "x", "node": {"n": 1e30, "next": {"n": 1}}}')
    assert pa.array([value], typed.type).to_pylist() == [
        {"tag": None, "scores": [1.0, None], "any": '"x"', "node": {"n": None, "next": '{"n": 1}'}}
    ]
    assert typed.parse('{"tag": "a"') is typed.parse("[]") is None


def test_an_answer_that_the_column_cannot_hold_is_not_dropped_in_silence(caplog):
    typed = TypedJson('{"properties": {"sure": {"type": "boolean"}}}')
    assert typed.parse("null") is None and not caplog.text
    assert typed.parse('"yes"') is None and "does not fit" in caplog.text
