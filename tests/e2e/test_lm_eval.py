"""The harness gets the same answers from our back end as from its own on Transformers."""

import json
from types import SimpleNamespace

import pytest

from pipeline import lm_eval as command
from pipeline.base.errors import JobError
from tests.support.jobs import summary
from tests.support.tiny import byte_tokenizer, save_tiny

pytest.importorskip("lm_eval")
pytestmark = pytest.mark.slow


@pytest.fixture
def model(run, tmp_path):
    """With no BOS: the harness would score a text's BOS too, and we do not."""
    folder = save_tiny(tmp_path / "model")
    byte_tokenizer(add_bos=False).save_pretrained(folder)
    return str(folder)


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def test_each_kind_of_request(model, tmp_path):
    from lm_eval.models.huggingface import HFLM

    from pipeline.lm_eval.model import ArrieroLM

    ours = ArrieroLM(pretrained=model, max_length=32, device="cpu", output=str(tmp_path / "runs"))
    theirs = HFLM(model, max_length=32, device="cpu", dtype="float32")

    pairs = requests(("The sky ", "is"), ("The sky", " is blue"), ("", "Rain"), ("ab" * 40, "c"))
    for (mine, greedy), expected in zip(
        ours.loglikelihood(pairs), theirs.loglikelihood(pairs), strict=True
    ):
        assert (mine, greedy) == (pytest.approx(expected[0], abs=1e-3), expected[1])

    texts = requests(("Short.",), ("A long text. " * 6,))
    expected = theirs.loglikelihood_rolling(texts)
    assert ours.loglikelihood_rolling(texts + requests(("",))) == pytest.approx(
        [*expected, 0], abs=1e-2
    )

    prompts = requests(("One", {"until": [], "max_gen_toks": 6}), ("Two" * 20, {"max_gen_toks": 9}))
    expected = theirs.generate_until(prompts)
    prompts += requests(("One", {"until": [expected[0][2]], "max_gen_toks": 6}))
    assert ours.generate_until(prompts) == [*expected, expected[0].split(expected[0][2])[0]]

    one_beam = requests(("One", {"max_gen_toks": 6, "num_beams": 1}))
    assert ours.generate_until(one_beam) == expected[:1]
    with pytest.raises(JobError, match="asks for num_beams"):
        ours.generate_until(requests(("One", {"num_beams": 4})))
    chat = [{"role": "user", "content": "Hi"}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)


def test_its_runs_may_live_in_a_bucket(model, s3, tmp_path, monkeypatch):
    from pipeline.lm_eval.model import ArrieroLM

    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    pairs = requests(("The sky", " is blue"))
    on_disk, in_bucket = (
        ArrieroLM(pretrained=model, device="cpu", output=output).loglikelihood(pairs)
        for output in (str(tmp_path / "runs"), s3.url)
    )
    assert in_bucket == on_disk and len(s3.storage().names()) == 1


def test_the_command_scores_a_task_and_resumes(model, jsonl, file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = jsonl([{"q": f"{i}?", "options": ["a", "b"], "gold": i % 2} for i in range(4)])
    task = {"task": "quiz", "dataset_path": "json", "test_split": "train"}
    task["dataset_kwargs"] = {"data_files": str(rows), "cache_dir": str(tmp_path / "cache")}
    task |= {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "q", "doc_to_choice": "options", "doc_to_target": "gold"}
    options = ["--tasks", str(file("quiz.yaml", json.dumps(task))), "--device", "cpu"]
    options += ["--apply_chat_template", "--model_args", f"pretrained={model}"]
    for tokens in (8, 0):
        assert command.main(options) == 0
        table = capsys.readouterr().out
        assert "|quiz" in table and "Metric" in table
        (output,) = tmp_path.glob("outputs/lm_eval/model-*")
        assert summary(output)["completion_tokens"] == tokens


def test_a_chat_template_sees_the_jobs_date(model):
    from pipeline.lm_eval.model import ArrieroLM

    harness = ArrieroLM(model=model, **{"prompt.date": "2020-02-03"})
    harness._tokenizer.chat_template = "{{ strftime_now('%Y-%m') }}"
    assert harness.apply_chat_template([{"role": "user", "content": "a"}]) == "2020-02"
