"""`engine.selfcheck` and `engine.bench` on the CPU, and the small commands of the pipeline."""

import dataclasses
import json
import re

import pytest

from engine.bench import __main__ as bench
from engine.kernels.cpu import CpuKernels
from engine.selfcheck import __main__ as selfcheck
from engine.selfcheck import steps
from pipeline import doctor, jobs, report, status
from pipeline.base.errors import JobError


def test_selfcheck_names_each_broken_kernel_and_goes_on(tmp_path, monkeypatch):
    def failed():
        code = selfcheck.main(
            ["--tiny", "--device", "cpu", "--json", str(tmp_path / "report.json")]
        )
        names = json.loads((tmp_path / "report.json").read_text())["failed"]
        assert code == bool(names)
        return names

    short = [dataclasses.replace(params, max_tokens=4) for params in steps.SETTINGS[:2]]
    monkeypatch.setattr(steps, "SETTINGS", short)
    assert failed() == []
    sample = CpuKernels.sample

    def spoil(error):
        def spoilt(kernels, logits, settings):
            tokens, logsumexp = sample(kernels, logits, settings)
            return tokens, logsumexp + error(len(logits))

        monkeypatch.setattr(CpuKernels, "sample", spoilt)

    spoil(lambda rows: 1e-5 * rows)
    assert failed() == [
        "engine: batch against alone",
        "engine: whole prompts against chunks",
        "engine: drafts against none",
        "sample's logsumexp, float32: batch against alone",
        "sample's logsumexp, bfloat16: batch against alone",
    ]
    spoil(lambda rows: 1)
    assert failed() == [
        "engine: against the reference",
        "sample's logsumexp, float32: against the reference",
        "sample's logsumexp, bfloat16: against the reference",
    ]


@pytest.mark.parametrize("weights", ["real", "random"])
def test_bench(tiny, tmp_path, monkeypatch, weights):
    monkeypatch.setitem(bench.SHAPES, "small", steps.MODEL)
    model, path = str(tiny) if weights == "real" else "small", tmp_path / "report.json"
    bench.main(
        [
            "--device",
            "cpu",
            "--model",
            model,
            "--case",
            *["32", "5", "7", "3"],
            "--json",
            str(path),
        ]
    )
    found = json.loads(path.read_text())
    (result,) = found["results"]
    assert result["tokens_per_second"] * result["seconds"] == pytest.approx(7 * 3)
    assert result["kernels"] == "cpu" and set(found["ceilings"]) < set(result)


@pytest.mark.parametrize("command", [status, report, doctor, jobs])
def test_no_command_takes_a_url_for_a_folder(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert command.main(["dbfs://runs/a"]) == 1
    assert re.search("cannot be a URL.*: dbfs://runs/a", capsys.readouterr().err)
    assert not [*tmp_path.iterdir()]


def test_doctor_describes_a_gpu_that_torch_cannot_use(tmp_path, monkeypatch):
    def unusable():
        raise JobError("The driver is too old. Install another torch.")

    monkeypatch.setattr("pipeline.launch.devices.visible_gpus", unusable)
    found = dict(doctor.findings(tmp_path))
    assert found["GPUs"] == "cannot be used. The driver is too old. Install another torch."
    assert found["Output"].endswith("hard links work")
