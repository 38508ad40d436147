"""A URL's secrets reach nothing that is shown or stored."""

import hashlib
import json

import pytest

from pipeline import run as command
from pipeline.base.redaction import redacted
from pipeline.config.overrides import parse


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Cannot get https://h/a.csv?sig=a/b&x=1: 403.", "Cannot get https://h/a.csv?...: 403."),
        ("url='https://me:word@h:80/a?token'", "url='https://...@h:80/a?...'"),
        ("s3://id:se/cret@b/k az://c/x?sv=1&sig=2", "s3://...@b/k az://c/x?..."),
        ("s3://b/y=202?/part-?.parquet", None),
        ("hf://datasets/a/b@main/x http://h:80/a@b abfs://container@account/x", None),
        ("Is a=1? Or a:b@c?", None),
    ],
)
def test_only_secrets_are_hidden(text, shown):
    assert redacted(text) == (shown or text)


def folder(data, root):
    return parse(["model=m", f"data={data}", f"output_root={root}"]).output_folder()


def test_a_new_signature_finds_the_same_folder(tmp_path):
    first = folder("https://h/get?id=1&sig=first/secret", tmp_path)
    assert first.name.startswith("m-get_id_1-")
    assert first == folder("https://h/get?id=1&sig=second", tmp_path)
    assert first != folder("https://h/get?id=2&sig=second", tmp_path)


def test_a_folder_that_was_named_after_a_signature_is_kept(tmp_path):
    url = "https://h/a.csv?sig=x/y"
    digest = hashlib.sha256(json.dumps({"data": url, "model": "m"}).encode()).hexdigest()
    (tmp_path / f"m-y-{digest[:10]}").mkdir()
    assert folder(url, tmp_path).name == f"m-y-{digest[:10]}"


def test_the_command_line_is_repeated_without_them(capsys, monkeypatch):
    monkeypatch.setattr("pipeline.base.signals.listen", lambda: None)
    urls = "https://h/a?sig=hush1,https://h/b?sig=hush2"
    assert command.main(["-m", f"data={urls}", "--cfg", "job"]) == 0
    assert command.main(["https://me:hush@h/a"]) == 1
    printed = "".join(capsys.readouterr())
    assert "Job 2 of 2: data=https://h/b?..." in printed and "hush" not in printed
