"""`pipeline.plan` and `pipeline.doctor`."""

import json
import logging
import re

import pytest
import torch

import pipeline
from pipeline import doctor, plan
from pipeline.base.errors import JobError
from pipeline.prepare.forecast import rows
from tests.support.doubles import Script
from tests.support.engines import edit_weights, load
from tests.support.jobs import no_weights, summary
from tests.support.model_files import VICUNA, save_llava
from tests.support.tiny import save_model

CHOOSE = ["task=choose", "prompt.choices=[yes,no]"]


@pytest.fixture
def ask(copy, tmp_path, capsys):
    (copy / "model.safetensors").unlink()

    def ask(*keys, status=0):
        capsys.readouterr()
        assert plan.main([f"model={copy}", f"output={tmp_path}/planned", *keys]) == status
        assert not (tmp_path / "planned").exists()
        return "".join(capsys.readouterr())

    return ask


def test_it_shows_prompts_failures_tokens_and_savings_as_a_run_finds_them(ask, run, jsonl):
    data = jsonl([*(f"{'shared ' * 20}\x1b{i}" for i in range(9)), None, "z" * 300])
    text = ask(f"data={data}", "sampling.max_tokens=8")
    assert "<s><user>shared shared" in text and "\\x1b0<end><bot>" in text and "sample" not in text
    assert (
        "would fail: 2, 1 bad_row, 1 prompt_too_long" in text and "row 10: prompt_too_long" in text
    )
    assert text.endswith("Warning: 2 of 11 rows would FAIL.\n")
    found = summary(run("sampling.ignore_eos=true", data=data))
    assert f"Prompt tokens: {found['prompt_tokens']:,};" in text
    assert f"at most {found['completion_tokens']}." in text
    saved = 100 - 100 * found["computed_prompt_tokens"] / found["prompt_tokens"]
    assert abs(int(re.search(r"save (\d+)%", text)[1]) - saved) < 1


def test_a_large_input_is_sampled_from_end_to_end_and_says_so(ask, jsonl, monkeypatch):
    data = jsonl(["a"] * 3200 + [""] * 3200)
    text = ask(f"data={data}", status=1)
    assert "from a sample of 2,048" in text and "would fail: 3,200" in text
    assert "above max_error_rate" in text
    monkeypatch.setattr(rows, "SCAN_SECONDS", 0)
    assert "Rows: at least 1," in ask(f"data={data}")


@pytest.mark.parametrize("task", [["task=generate"], ["task=score"], CHOOSE])
def test_it_foresees_the_truncation_that_a_run_ends_with(ask, run, jsonl, capsys, task):
    keys = [*task, "prompt.truncate=left", "prompt.max_tokens=40", "prompt.chat=false"]
    keys += [f"data={jsonl(['short', 'y' * 50, 'z' * 300])}"]
    planned = ask(*keys).splitlines()[-1]
    output = run(*keys)
    lost = pipeline.load(output).truncated_tokens.sum()
    assert lost >= 11 + 261 and f"would cut {lost} tokens from 2 of 3 rows" in planned
    assert f"cut {lost} tokens from 2 of 3 rows" in capsys.readouterr().out.splitlines()[-1]
    assert 0 < summary(output)["computed_prompt_tokens"] <= summary(output)["prompt_tokens"]
    run(*keys, output=output, engine=no_weights)
    assert f"cut {lost} tokens from 2 of 3 rows" in capsys.readouterr().out


def test_it_finds_a_long_row_that_its_sample_lacks(ask, jsonl, monkeypatch):
    monkeypatch.setattr(rows, "STRETCH_ROWS", 1)
    data = jsonl(["a"] * 199 + ["z" * 300])
    text = ask(f"data={data}", "task=score", "prompt.truncate=right")
    assert "would cut at least 44 tokens from 1 of 200 rows. prompt.rolling" in text
    text = ask(f"data={data}", "task=score", "prompt.truncate=right", "limit=199")
    assert "cuts none of the sample, but may cut other rows" in text and "Warning" not in text


def test_it_counts_every_rolling_window(ask, jsonl):
    text = ask("experiment=rolling_perplexity", f"data={jsonl([{'text': 'z' * 600}])}")
    assert "Prompt tokens: 768;" in text and "at most 600." in text and "Warning" not in text


def test_it_says_which_layouts_fit(ask, copy):
    (copy / "config.json").write_text(json.dumps(VICUNA))
    assert "These layouts do: tp=2 pp=1, tp=1 pp=2" in ask("plan.memory_gib=24", status=1)
    assert "(12.12 GiB) of weights" in (text := ask("plan.memory_gib=24", "tp=2"))
    assert "It fits." in text


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "mixtral", "llava"])
def test_its_figure_for_weights_is_what_loading_takes(ask, jsonl, tmp_path, name):
    folder = tmp_path / name
    save_llava(folder) if name == "llava" else save_model(folder, name, dtype=torch.float32)
    if name == "qwen3":  # as published: tied, and stored twice
        edit_weights(
            folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] + 0})
        )
    data = jsonl([{"prompt": "Hi", "image": None}])  # with that column, a tower counts too
    text = ask(f"model={folder}", f"data={data}", "device=cpu")
    planned = re.search(r"([\d,]+) bytes", text)[1].replace(",", "")
    assert int(planned) == pytest.approx(
        load(folder, kernels="reference").limits.weight_bytes, rel=0.05
    )


def test_a_run_whose_first_rows_all_fail_loads_no_weights(run, jsonl, tmp_path):
    with pytest.raises(
        JobError, match="200 of 200 rows failed .* row 0: the prompt has 305 tokens"
    ):
        run(data=jsonl(["z" * 301] * 200), output=tmp_path / "out", engine=no_weights)
    assert not (tmp_path / "out").exists()


def test_without_a_terminal_progress_is_plain_lines_and_each_launch_keeps_a_log(run, capfd, caplog):
    caplog.set_level(logging.INFO, "pipeline")
    output = run(engine=Script())
    (log,) = output.glob("_run/logs/*")
    assert re.search(r"100%, 16/16 rows \[.*tokens/s\]\n", log.read_text())
    assert "\r" not in capfd.readouterr().err


def test_doctor_prints_no_secret(monkeypatch, tmp_path, capsys):
    for name in ("HF_TOKEN", "RAY_AUTH_TOKEN", "SLURM_JWT", "NCCL_SECRET", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("HTTPS_PROXY", "http://me:hunter2@127.0.0.1:9")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert doctor.main([str(tmp_path / "absent")]) == 0
    text = capsys.readouterr().out
    assert "hunter2" not in text and not list(tmp_path.iterdir())
    for line in (
        "Cores: +1 usable",
        "Hub token: +set",
        "hard links work",
        "torch 2",
        "kernels: +cpu",
    ):
        assert re.search(line, text), line
