"""A wheel, used outside the checkout. Its dependencies are those of this environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from tests.support.jobs import summary

ROOT = Path(__file__).parents[2]
SOURCES = ("conf", "engine", "jobs", "pipeline")
EXTRAS = ("botocore", "obstore", "lm_eval", "ray")


@pytest.mark.parametrize("compiler", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_install_runs_the_main_job_and_has_its_files(tiny, tmp_path, compiler):
    source, site, desk = (tmp_path / name for name in ("source", "site", "desk"))
    for name in SOURCES:
        shutil.copytree(ROOT / name, source / name, True, shutil.ignore_patterns("*.so", "*.pyc"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, source)
    environment = os.environ | ({} if compiler else dict.fromkeys(("CC", "CXX"), "absent-compiler"))
    install = [sys.executable, "-m", "pip", "install", "--no-deps", f"--target={site}", source]
    subprocess.run(install, env=environment, check=True)
    shutil.rmtree(source)
    (desk / "conf").mkdir(parents=True)  # as in any Hydra project
    (desk / "conf/__init__.py").touch()

    # It has none of the extras.
    (site / "sitecustomize.py").write_text(f"import sys; sys.modules |= dict.fromkeys({EXTRAS})")

    def python(*arguments):
        options = {"cwd": desk, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, stderr=subprocess.STDOUT, **options)

    job = [f"model={tiny}", "experiment=samples", "sampling.max_tokens=2", "device=cpu", "output=a"]
    printed = python("-m", "pipeline.run", *job)
    assert len(pipeline.load(desk / "a")) == 64
    assert summary(desk / "a")["kernels"] == ("cpu" if compiler else "reference")
    assert ("install g++" in printed) != compiler
    python(site / "bin/arriero", "report", "a")
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        python(site / "bin/arriero", "status", "s3://runs/a")
    assert refusal.value.output.strip().endswith("pip install obstore botocore")
    (desk / "jobs").mkdir(), (desk / "jobs/local.sh").write_text("mine")
    assert "local.sh is there already" in python(site / "bin/arriero", "jobs")
    for name in ("run.sbatch", "array.sbatch"):
        assert (desk / "jobs" / name).read_text() == (ROOT / "jobs" / name).read_text()
    assert (desk / "jobs/local.sh").read_text() == "mine"
