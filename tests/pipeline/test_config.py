import json
import re
from pathlib import Path

import pytest

from pipeline.base.errors import JobError
from pipeline.config.overrides import parse
from pipeline.config.schema import Fewshot


def value_of(argument):
    value = parse(["model=m", argument])
    for name in argument.partition("=")[0].lstrip("+").split(".")[:2]:
        value = getattr(value, name)
    return value


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("model=Org/name", "Org/name"),
        ("revision=1234e56", "1234e56"),
        ("split=007", "007"),
        ("data=step=9/a,b.jsonl", "step=9/a,b.jsonl"),
        ("data='step=9/a,b.jsonl'", "step=9/a,b.jsonl"),
        ("output=runs/${model}", "runs/m"),
        ("prompt.template=Q: {{ q }}, 中文\\nA:", "Q: {{ q }}, 中文\nA:"),
        ('prompt.template="{{ q }}" or "{{ r }}"', '"{{ q }}" or "{{ r }}"'),
        ("prompt.system=${x} \\${y} \\boxed \\\\neq", "${x} \\${y} \\boxed \\neq"),
        ("prompt.system=null", None),
        ("sampling.stop=</think>", ("</think>",)),
        ("sampling.stop=['\\n\\n','${x}',END]", ("\n\n", "${x}", "END")),
        ('sampling.stop=["\n"]', ("\n",)),
        ("sampling.stop=[</think>,007]", ("</think>", "007")),
        ("keep_columns=[Question text, 2024,中文]", ("Question text", "2024", "中文")),
        ("reuse=[step=9/a]", ("step=9/a",)),
        ("data=\\${x}/中文.csv", "${x}/中文.csv"),
        ("csv.delimiter=\\t", "\t"),
        ("csv.delimiter=,", ","),
        ("keep_columns=[]", ()),
        ("sampling.max_tokens=null", None),
        ("+dp=2", 2),
        ("prompt.chat_template_kwargs.thinking=false", {"thinking": False}),
        ("prompt.chat_template_kwargs={thinking:true}", {"thinking": True}),
    ],
)
def test_values_arrive_as_meant(argument, expected):
    assert value_of(argument) == expected


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("seed=1", "Did you mean sampling.seed?"),
        ("max_new_tokens=1", "Did you mean sampling.max_tokens?"),
        ("sampling.temprature=1", "Did you mean sampling.temperature?"),
        ("tensor_parallel_size=2", "Did you mean tp?"),
        ("+typo=4", "Unknown key typo"),
        ("sampling={topp:1}", "Did you mean sampling.top_p?"),
        ("dp=0", "dp must be greater than or equal to 1 or 'auto', not 0"),
        ("dp=1,2", "several values"),
        ("dtype=int8", "dtype must be 'auto', 'float32'"),
        ("sampling.n=2", "sampling.n=2 at temperature 0"),
        ("sampling.temperature=nan", "sampling.temperature must be"),
        ("sampling.temperature=-1", "sampling.temperature must be"),
        ("sampling.temperature=hot", "sampling.temperature must be a valid number"),
        ("sampling.top_p=0", "sampling.top_p must be"),
        ("sampling.min_tokens=999", "sampling.min_tokens must be"),
        ("sampling.stop=['']", "sampling.stop has an empty string"),
        ("sampling.stop=['a',7]", "quote its items"),
        ("sampling.stop=['a',</think>]", "Put quotes around"),
        ("sampling.stop=\udcff", "sampling.stop has bytes that are not UTF-8"),
        ("prompt.chat_template=absent.jinja", "neither a Jinja template nor a file"),
        ("csv.delimiter=ab", "csv.delimiter must be one character"),
        ("sep=;", "Did you mean csv.delimiter?"),
        ("data=${x}", "cannot be put together"),
        ("sampling.from_columns=[temp]", "sampling.from_columns has temp"),
        ("engine.memory_fraction=2", "engine.memory_fraction must be"),
        ("engine.kernels=amx", "needs dtype=bfloat16"),
        ("prompt.truncate_column=a", "needs prompt.truncate"),
        ("experiment=absent", "absent"),
        ("model=", "Name a model"),
        ("hello", "not KEY=VALUE"),
        ("prompt.date=tomorrow", "prompt.date must be written as 2025-12-31"),
    ],
)
def test_a_bad_setting_is_named(argument, message):
    with pytest.raises(JobError, match=re.escape(message)):
        parse(["model=m", argument])


def test_a_rule_waits_for_the_row_that_supplies_half_of_it():
    assert parse(["model=m", "sampling.n=2", "sampling.from_columns=[temperature]"]).sampling.n == 2


def test_experiments_are_overlays_and_arguments_win(tmp_path):
    assert parse(["model=m", "experiment=samples"]).sampling.n == 4
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nmodel: m\nlimit: 3\ndp: 4")
    config = parse(["experiment=mine", "dp=2"], str(tmp_path))
    assert (config.model, config.limit, config.dp) == ("m", 3, 2)


def test_the_default_output_follows_results_and_not_layout():
    def folder(*arguments):
        return parse(["model=Org/Name", "data=a/rows.jsonl.gz", *arguments]).output_folder()

    assert re.fullmatch(r"Name-rows-[0-9a-f]{10}", folder().name)
    assert folder().parent == Path("outputs").absolute()
    same = ["dp=2", "engine.prefix_cache=false", "checkpoint.unit_rows=5", "sampling.seed=0"]
    assert folder(*same) == folder()
    others = ["sampling.seed=1", "limit=3", "dtype=float16", "prompt.system=Be brief"]
    assert len({folder(), *map(folder, others)}) == 5
    with pytest.raises(JobError, match="URL"):
        folder("output=ftp://host/run")
    assert str(folder("output=s3://bucket/run/")) == "s3://bucket/run"
    assert str(folder("output_root=gs://bucket")) == f"gs://bucket/{folder().name}"


def test_templates_and_stops_can_come_from_files(tmp_path):
    (tmp_path / "experiment").mkdir()
    stops = r"""sampling: {stop: ["</think>", "\n\n", '\${x}', "007", 中文]}"""
    (tmp_path / "experiment/stops.yaml").write_text(f"# @package _global_\n{stops}", "utf-8")
    (chat := tmp_path / "chat.jinja").write_text("{{ messages }}")
    config = parse(["model=m", "experiment=stops", f"prompt.chat_template={chat}"], str(tmp_path))
    assert config.sampling.stop == ("</think>", "\n\n", "${x}", "007", "中文")
    assert config.prompt.chat_template == "{{ messages }}"


def experiment(tmp_path, text):
    (tmp_path / "experiment").mkdir(exist_ok=True)
    (tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\n{text}", "utf-8-sig")
    return parse(["model=m", "experiment=mine"], str(tmp_path))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('"It costs ${{ price }}.\\n"', "It costs ${{ price }}.\n"),
        ("It costs ${{ price }}, 中文", "It costs ${{ price }}, 中文"),
        ("|-\n    ${% if a %}\n     $${{ a }}{% endif %}", "${% if a %}\n $${{ a }}{% endif %}"),
        (r"'\${{ a }} ${{ b }} ${model}'", "${{ a }} ${{ b }} m"),
    ],
)
def test_a_dollar_before_jinja_in_an_experiment_file(tmp_path, written, expected):
    config = experiment(tmp_path, f"max_error_rate: 1e-3\nprompt:\n  template: {written}")
    assert (config.prompt.template, config.max_error_rate) == (expected, 0.001)


@pytest.mark.parametrize("text", ["${a + b}$", "${price}"])
def test_another_dollar_in_an_experiment_file_is_explained(tmp_path, text):
    with pytest.raises(JobError, match=re.escape(r"write \${…}")):
        experiment(tmp_path, f"prompt:\n  system: '{text}'")


def test_a_recipe_runs_on_files():
    def gsm8k(*arguments):
        return parse(["model=m", "experiment=gsm8k", *arguments])

    files = ["data=test.jsonl", "fewshot.data=train.jsonl"]
    assert gsm8k(*files) == gsm8k(*files, "subset=null", "split=null", "fewshot.split=null")
    alone = gsm8k("data=test.jsonl")
    assert (alone.split, alone.subset) == (None, None)
    assert alone.fewshot == Fewshot(8, "openai/gsm8k", "train", "main")
    assert gsm8k("data=test.jsonl", "fewshot.n=0").fewshot.data is None
    typed = gsm8k(*files, "split=test", "fewshot.split=train")
    assert (typed.split, typed.fewshot.split) == ("test", "train")


@pytest.mark.parametrize(("saved_as", "split"), [("test", "test"), (None, None), ("train", None)])
def test_a_recipe_runs_on_a_saved_dataset_of_one_split(tmp_path, saved_as, split):
    (tmp_path / "state.json").write_text(json.dumps({"_split": saved_as}))
    config = parse(["model=m", "experiment=gsm8k", f"data={tmp_path}"])
    assert (config.split, config.subset, config.fewshot.data) == (split, None, "openai/gsm8k")


@pytest.mark.parametrize(
    ("arguments", "folder"),
    [
        ([], "m-gsm8k-ca07a2a1f8"),
        (["data=openai/gsm8k"], "m-gsm8k-ca07a2a1f8"),
        (["data=my/mirror"], "m-mirror-a99650fef1"),
    ],
)
def test_a_recipe_on_the_hub_keeps_its_released_folder(arguments, folder):
    assert parse(["model=m", "experiment=gsm8k", *arguments]).output_folder().name == folder


def test_a_recipe_that_was_edited_overrides_the_models_defaults(file, monkeypatch):
    recommended = {"top_k": 20, "top_p": 0.9}
    monkeypatch.setattr("pipeline.config.overrides.model_defaults", lambda *_: recommended)
    keys = ["model=m", "sampling.defaults=model", "experiment=mine"]
    for setting, expected in [("top_k: 5", (5, 0.9)), ("top_p: 0.5", (20, 0.5))]:
        saved = file("conf/experiment/mine.yaml", f"# @package _global_\nsampling: {{{setting}}}")
        sampling = parse(keys, str(saved.parents[1])).sampling
        assert (sampling.top_k, sampling.top_p) == expected
