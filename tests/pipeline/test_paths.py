"""No command or key takes a URL for a local path."""

from pathlib import Path

import pytest

import pipeline
from pipeline import doctor, export, jobs, report, status
from pipeline import run as command
from pipeline.base.errors import JobError
from pipeline.base.paths import local_path
from tests.support.doubles import Script


@pytest.mark.parametrize(
    "name", ["s3://b/a", Path("gs://b/a"), "dbfs:/a", "FILE:///a", "zip::hf://a", " az://b"]
)
def test_a_url_is_refused(name):
    with pytest.raises(JobError, match="output cannot be a URL"):
        local_path(name, "output")


@pytest.mark.parametrize("name", ["a", "/a/b:/c", "12:30/a", "run:1/a", "./s3:/a", "~/a"])
def test_a_path_is_not(name):
    assert local_path(name, "output") == Path(name).expanduser()


def test_no_command_makes_a_folder_of_a_url(run, tiny, tmp_path, monkeypatch, capsys):
    output = str(run(limit=1, engine=Script()))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr("pipeline.base.signals.listen", lambda: None)
    url = "dbfs://runs/a.parquet"
    calls = [(export, [output, url]), (export, [url, "a.jsonl"]), (report, [output, url])]
    calls += [(module, [url]) for module in (status, report, jobs, doctor)]
    for key in ("output", "output_root", "reuse", "prompt.template_file", "sampling.json_schema"):
        calls.append((command, [f"model={tiny}", f"{key}={url}"]))
    for module, arguments in calls:
        assert module.main(arguments) == 1, arguments
        assert "cannot be a URL" in capsys.readouterr().err, arguments
    for path in (url, "dbfs://runs/*", [url]):
        with pytest.raises(JobError, match="cannot be a URL"):
            pipeline.load(path)
    assert not list(Path().iterdir())
