"""`prompt.template` prints the row's data, and only text and numbers."""

import datetime
from decimal import Decimal

import pytest

from pipeline.base.errors import JobError, RowError
from pipeline.config.schema import Config, Fewshot
from pipeline.prompts.fewshot import open_examples, read_shots
from pipeline.prompts.template import Template
from tests.support.prompts import NO_CHAT, encode


def fill(template, legacy=False, **row):
    return encode(row, 1000, NO_CHAT, dict.fromkeys(row, ""), legacy, template=template)[0]


@pytest.mark.parametrize("name", ["namespace", "range", "dict", "lipsum", "cycler", "joiner"])
def test_a_column_named_like_a_function_is_the_cell(name):
    assert fill(f"{{{{ {name} }}}}", **{name: "cell"}) == "cell"
    assert fill(f"{{{{ {name} }}}}", **{name.title(): "cell"}) == "cell"


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        ("{% for i in range(2) %}{{ range }}{% endfor %}", {"range": "r"}, "rr"),
        ("{% set n = namespace(a=q) %}{% set n.a = n.a ~ 1 %}{{ n.a }}", {"q": "x"}, "x1"),
        ("{% macro dict(a) %}<{{ a }}>{% endmacro %}{{ dict(q) }}", {"q": "x"}, "<x>"),
        ("{{ row.items }}{{ row.Keys }}", {"items": "i", "keys": "k"}, "ik"),
        ("{% for k, v in row.items() %}{{ k }}={{ v }}{% endfor %}", {"items": 1}, "items=1"),
        ("{{ m.values }}{{ m.get('values') }}", {"m": {"values": "v"}}, "vv"),
        ("{{ 'has' if m.items else 'no' }}", {"m": {"a": 1}}, "no"),
        ("{{ (row.keys() - ['id']) | join }}", dict.fromkeys(["id", *"qwertyu"], 1), "qwertyu"),
        ("{{ a | map('upper') | join(', ') }}", {"a": ["x", "y"]}, "X, Y"),
        ("{{ a | join('-', attribute='n') }}", {"a": [{"n": 1}, {"n": 2.5}]}, "1-2.5"),
        ("{{ a | select | join }}{{ '!' if not a }}", {"a": ["x", None]}, "x"),
        (
            "{{ '%s %.1f' % (a, 2) }} {{ '{0[k]:>2}'.format(m) }}",
            {"a": 1, "m": {"k": 3}},
            "1 2.0  3",
        ),
        ("{{ '%(k)s' % m }}{{ '{k}'.format_map(m) }}", {"m": {"k": 3, "other": None}}, "33"),
        ("{{ a }} {{ b }}", {"a": datetime.date(2020, 1, 2), "b": Decimal(3)}, "2020-01-02 3"),
        ("{{ a.decode() }}", {"a": "é".encode()}, "é"),
        ("{{ m | tojson }}", {"m": {"z": "中<'", "a": None}}, '{"z": "中<\'", "a": null}'),
        ("{{ '<' + row | tojson }}", {"b": None, "a": 1}, '<{"b": null, "a": 1}'),
        ("{% if shots %}S{% endif %}{% for s in shots %}S{% endfor %}{{ q }}", {"q": "x"}, "x"),
        ("{{ shots }}", {"shots": 3}, "3"),
    ],
)
def test_what_a_template_prints(template, row, expected):
    assert fill(template, **row) == expected


@pytest.mark.parametrize("meta", [{"a": 1}, {"a": 1, "b": None}])
def test_a_null_field_acts_as_an_absent_one(meta):
    tests = "{{ m.b is none }} {{ m.b is defined }} {{ m.b == 'x' }} {{ 1 if m.b else 0 }}"
    defaults = "{{ m.b | default('-') }}{{ m.b.c | default('-') }}"
    assert fill(tests + defaults, m=meta) == "True False False 0--"


def test_a_column_that_an_example_leaves_out_is_null(jsonl):
    path = jsonl([{"q": "a"}, {"q": "b", "hint": "!"}])
    config = Config(fewshot=Fewshot(n=2, data=str(path)))
    shots = read_shots(config, open_examples(config, None)).of({})
    template = Template("{% for s in shots %}{{ s.q }}{{ s.hint if s.hint }}{% endfor %}")
    assert template.render({}, {}, shots) == "ab!"


WAYS_TO_TEXT = [
    *("V", "'a' ~ V", "[1, V] | join", "V | string", "V | trim", "V | upper", "V | pprint"),
    *("[V] | map('string') | join", "'%s' % (V,)", "'%s' | format(V)", "'{}'.format(V)"),
    *("'{!r}'.format(V)", "'a' | replace('a', V)", "V | replace('a', 'b')"),
]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("texts | map('upper')", "join"),
        ("texts", "join"),
        ("meta", "tojson"),
        ("holes[1]", "null"),
        ("data", "bytes"),
        ("nan", "not a number"),
        ("texts[0].upper", "no text or number"),
        ("namespace(a=texts)", "no text or number"),
    ],
)
def test_only_text_and_numbers_are_printed(value, message):
    row = {"texts": ["a"], "meta": {"a": 1}, "holes": [1, None], "data": b"a", "nan": float("nan")}
    for way in WAYS_TO_TEXT:
        with pytest.raises(RowError, match=message):
            fill("{{ " + way.replace("V", f"({value})") + " }}", **row)


@pytest.mark.parametrize("value", [[float("nan")], {"a": b"a"}])
def test_tojson_takes_only_what_json_has(value):
    with pytest.raises(RowError, match="prompt.template failed"):
        fill("{{ a | tojson }}", a=value)


@pytest.mark.parametrize("code", ["a|random", "[a] | map('random') | join", "a ~ lipsum (1)"])
def test_chance_is_refused_in_either_template(code):
    with pytest.raises(JobError, match="another prompt at each launch"):
        fill(f"{{{{ {code} }}}}", a="xy")
    with pytest.raises(JobError, match="another prompt at each launch"):
        encode({"prompt": "x"}, chat_template=f"{{% set a = 'xy' %}}{{{{ {code} }}}}")
    assert fill("a | random: {{ random }}", random="x") == "a | random: x"


@pytest.mark.parametrize(
    ("template", "row", "expected", "warns"),
    [
        ("{{ q }}", {"q": "x"}, "x", False),
        ("{{ q }}", {"q": ["x", None]}, "['x', None]", True),
        ("{{ q | tojson }}", {"q": {"z": "é", "a": 1}}, '{"a": 1, "z": "\\u00e9"}', True),
        ("{{ q }}{{ dict }}", {"q": "x", "dict": "d"}, "x<class 'dict'>", True),
        ("{{ q | random }}", {"q": "xx"}, "x", True),
    ],
)
def test_a_run_from_format_1_keeps_its_prompts(template, row, expected, warns, caplog):
    assert fill(template, legacy=True, **row) == expected
    assert ("began with an earlier release" in caplog.text) == warns


@pytest.mark.parametrize(
    ("test", "text", "warnings"),
    [("flag", "yes", 1), ("not row['FLAG']", "", 1), ("flag | lower == 'true'", "", 0)],
)
def test_the_text_false_stays_true_with_one_warning(test, text, warnings, caplog):
    template = Template(f"{{% if {test} %}}yes{{% endif %}}")
    for _ in range(2):
        assert template.render({"flag": "FALSE"}, {"flag": "flag"}, []) == text
    assert caplog.text.count('| lower == "true" %}') == warnings


@pytest.mark.parametrize(
    ("test", "cell", "advice"),
    [
        ("x == true", "TRUE", 'x | lower == "true"'),
        ("false == row.x", "false", 'row["x"] | lower == "true"'),
        ("x is true", "True", 'x | lower == "true"'),
        ("x is sameas false", "False", 'x | lower == "true"'),
        ("x == 3", "3", "x | float"),
        ("x in [-0.5, -2]", "-0.5", "x | float"),
        ("x == true", False, None),
        ("x == false", "some words", None),
        ("x in (true, 'true')", "false", None),
        ("x | float == 3", "4", None),
    ],
)
def test_text_equals_no_boolean_or_number_and_one_warning_says_so(test, cell, advice, caplog):
    template = Template(f"{{% if {test} %}}yes{{% endif %}}")
    for _ in range(2):
        assert template.render({"x": cell}, {"x": "x"}, []) == ""
    assert [advice in message for message in caplog.messages] == ([True] if advice else [])
