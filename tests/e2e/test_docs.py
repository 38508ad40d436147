"""The docs' commands run, and their tables agree with the code."""

import importlib
import importlib.util
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline import cli
from pipeline.base import signals
from pipeline.cli.arguments import EXAMPLES as RUN_EXAMPLES
from pipeline.config import overrides
from pipeline.config.schema import DEFAULTS
from pipeline.tasks.columns import INDEXES, RESULTS
from tests.support.pooled import save_pooled, save_sentence_files
from tests.support.tiny import SMOL, byte_tokenizer, save_tiny

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
# A `bash` or `python` block is run. An `sh` block would be slow, or need what the tests lack, so
# only its keys are checked. A block that follows "as `NAME`:" is saved as that file.
BLOCK = re.compile(r"(?:\bas\s`([\w./]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMANDS = re.compile(r"^```(?:bash|sh|python)\n.*?^```", re.MULTILINE | re.DOTALL)
TARGETS = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A judge's context must hold the answer that it judges."""
    folder = save_tiny(tmp_path_factory.mktemp("roomy"), max_position_embeddings=1024)
    template = folder / "chat_template.jinja"
    template.write_text("{% if tools %}{{ tools | tojson }}{% endif %}" + template.read_text())
    return folder


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    """A folder of embedding models and classifiers, under their names on the Hub."""
    hub = tmp_path_factory.mktemp("pooled")
    embedder = hub / "sentence-transformers/all-MiniLM-L6-v2"
    save_pooled(embedder, "bert")
    save_sentence_files(embedder, {"pooling_mode": "mean"}, "Normalize")
    save_pooled(hub / "cross-encoder/ms-marco-MiniLM-L6-v2", "bert", True, num_labels=1)
    reward_model = hub / "Skywork/Skywork-Reward-V2-Qwen3-0.6B"
    save_pooled(reward_model, "qwen3", True, byte_tokenizer(), num_labels=1)
    return hub


@pytest.fixture
def desk(run, tiny, roomy, pooled, jsonl, tmp_path, monkeypatch):
    """A folder with the files that the docs name, and a tiny model under each model's name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signals, "listen", lambda: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "Qwen").mkdir()
    (tmp_path / SMOL).parent.mkdir()
    for name in (SMOL, "Qwen/Qwen2.5-1.5B-Instruct", "Qwen/Qwen2.5-7B-Instruct"):
        (tmp_path / name).symlink_to(roomy)
    for name in ("Qwen2.5-0.5B-Instruct", "Qwen3-0.6B", "Qwen3-1.7B", "Qwen3-32B"):
        (tmp_path / "Qwen" / name).symlink_to(tiny)
    (tmp_path / "checkpoint").symlink_to(tiny)
    for owner in pooled.iterdir():
        (tmp_path / owner.name).symlink_to(owner)
    jsonl(["Why?", "How?"], "questions.jsonl")
    jsonl([{"question": "1+1?", "answer": "#### 2"}] * 2, "test.jsonl")
    jsonl([{"question": "2?", "answer": "2"}] * 8, "train.jsonl")
    (tmp_path / "reviews.csv").write_text("id,review\n1,Good\n")
    (tmp_path / "jobs").symlink_to(ROOT / "jobs")


def obey(line):
    match shlex.split(line, comments=True):
        case ["make", target]:
            assert target in TARGETS
        case ["pip", "install", *_] | ["source", _]:  # tests/e2e/test_install.py does the first
            pass
        case ["sbatch", *words]:  # tests/clusters submits the scripts; here their keys are planned
            script, *keys = (word for word in words if not word.startswith("-"))
            assert Path(script).is_file()
            obey(shlex.join(["arriero", "plan", *keys]))
        case ["python", "-m", module, *words]:
            obey(shlex.join(["arriero", module.removeprefix("pipeline."), *words]))
        case ["arriero", "run", *words] if re.search("launcher=ray|=gsm8k(?!.* data=)", line):
            overrides.parse(words)  # these need a cluster, or the Hub's datasets
        case ["arriero", "lm_eval", *words]:  # tests/e2e/test_lm_eval.py runs it on local files
            keys = words[words.index("--model_args") + 1].replace("pretrained=", "model=")
            overrides.parse(keys.split(","))
        case ["arriero", name, *words] if "--help" not in words:
            assert importlib.import_module(f"pipeline.{name}").main(words) == 0, line
        case words:
            assert not words or "--help" in words, line


def check_keys(line):
    if command := re.search(r"(?:pipeline\.|arriero )(?:run|plan) (.*)", line):
        overrides.parse([word for word in shlex.split(command[1], comments=True) if "=" in word])


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if COMMANDS.search(text)])
def test_a_pages_commands_run_in_order(desk, page):
    for name, language, code in BLOCK.findall(PAGES[page]):
        lines = code.replace("\\\n", "").splitlines()
        if name:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "bash":
            for line in lines:
                obey(line)
        elif language == "sh":
            for line in lines:
                check_keys(line)


def test_the_examples_of_help_run(desk):
    for line in (cli.EXAMPLES + RUN_EXAMPLES % {"prog": "arriero run"}).splitlines():
        if line.startswith("  arriero"):
            obey(line)


@pytest.mark.parametrize("arguments", [[], *([name, "--help"] for name in cli.COMMANDS), None])
def test_help_and_a_misspelt_key_fit_a_screen_and_import_nothing_slow(arguments):
    arguments = ["run", "model=m", "temprature=1"] if arguments is None else arguments
    program = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("arriero")]
    done = subprocess.run([*program, *arguments], capture_output=True, text=True)
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "argparse" in imported and not imported & {"torch", "transformers", "datasets", "pandas"}
    if done.returncode:
        assert done.stderr.endswith("Did you mean sampling.temperature?\n")
    else:
        lines = done.stdout.splitlines()
        assert "example" in done.stdout and len(lines) <= 24 and max(map(len, lines)) <= 100


def test_what_is_named_in_passing_exists():
    text = COMMANDS.sub("", "\n".join(PAGES.values()))
    for target in re.findall(r"`make ([\w-]+)", text):
        assert target in TARGETS
    for module in re.findall(r"`python -m ([\w.]+)[ `]", text):
        assert "COMMAND" in module or importlib.util.find_spec(module)
    sections = "|".join({key.partition(".")[0] for key in DEFAULTS if "." in key} - {"engine"})
    for key in re.findall(rf"[`' ]((?:{sections})\.\w+)[=`]", text):
        assert key in DEFAULTS
    for page, text in PAGES.items():
        for link in re.findall(r"\]\((?!http)([^)]+)\)", text):
            name, _, anchor = link.partition("#")
            assert (ROOT / ("docs" * (page != "README.md")) / name).exists(), link
            titles = re.findall(r"^#+ (.*)", PAGES.get(Path(name).name or page, ""), re.MULTILINE)
            assert not anchor or anchor in [title.lower().replace(" ", "-") for title in titles]


def test_the_ways_to_write_a_value():
    table = PAGES["reference.md"].partition("| To pass |")[2].partition("\n\n")[0]
    arguments = [shlex.split(cell)[0] for cell in re.findall(r"\| `(.*)` \|$", table, re.MULTILINE)]
    assert len(arguments) > 5
    for argument in arguments:
        assert overrides.parse(["model=m", argument]) != overrides.parse(["model=m"])


def test_the_reference_has_every_key_with_its_default_and_every_column():
    rows = re.findall(r"^\| (`.*?) \| ?(.*?) ?\|", PAGES["reference.md"], re.MULTILINE)
    stated = {}
    for names, defaults in rows:
        names, defaults = re.findall(r"`(\w[\w.]*)`", names), defaults.replace("`", "").split(", ")
        stated |= dict(zip(names, defaults + defaults[-1:] * len(names), strict=False)) | stated
    keys = {key.removesuffix(".name"): value for key, value in DEFAULTS.items()}
    assert {*keys, *INDEXES, *RESULTS} <= stated.keys()
    assert {key for key in stated if "." in key} <= keys.keys()
    for key, value in keys.items():
        if value not in (None, "", [], {}):
            assert (stated[key] if isinstance(value, str) else json.loads(stated[key])) == value, (
                key
            )
        else:
            assert not re.fullmatch(r"[\d.]+|true|false", stated[key]), key
