"""A URL's secrets reach nothing that is shown or stored."""

import hashlib
import json

import pytest

from pipeline import run as command
from pipeline.base.redaction import redacted
from pipeline.config.overrides import parse
from pipeline.config.schema import Config


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Cannot get https://h/a.csv?sig=a/b&x=1: 403.", "Cannot get https://h/a.csv?...: 403."),
        ("url='https://me:word@h:80/a?token'", "url='https://...@h:80/a?...'"),
        ("s3://id:se/cret@b/k az://c/x?sv=1&sig=2", "s3://...@b/k az://c/x?..."),
        (
            "No https://h/o'neil?k=a'b, or 'https://h/a'",
            "No https://h/o'neil?..., or 'https://h/a'",
        ),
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
    assert first.name.startswith("m-get-")
    assert first == folder("https://h/get?id=1&sig=second", tmp_path)
    assert first != folder("https://h/get?id=2&sig=second", tmp_path)


@pytest.mark.parametrize(
    ("url", "word"),
    [
        ("https://h/get?code=hush", "get"),
        ("https://h/a.csv?code=x/hush", "a"),
        ("https://h/a b.csv?code=x hush", "a_b"),
        ("https://h/a.csv?code='hush\"hush", "a"),
        ("https://me:hush@h?hush", "h"),
        ("zip://a.csv::https://h/b?code=hush", "b"),
        ("webhdfs://h/a b?delegation=hush", "a_b"),
    ],
)
def test_a_query_of_any_form_is_in_neither_the_folder_nor_the_settings(url, word):
    config = Config(model="m", data=url)
    assert config.output_folder().name[:-10] == f"m-{word}-"
    assert "hush" not in config.settings()["data"]


@pytest.mark.parametrize(
    ("data", "word"),
    [("https://h/a.csv?download=true", "a"), ("s3://b/part-?.csv", "part-"), ("a?b=c", "a_b_c")],
)
def test_a_name_that_showed_no_query_is_as_it_always_was(data, word):
    digest = hashlib.sha256(json.dumps({"data": data, "model": "m"}).encode()).hexdigest()
    assert Config(model="m", data=data).output_folder().name == f"m-{word}-{digest[:10]}"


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
