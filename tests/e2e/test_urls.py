"""Data behind a URL, from a server on loopback."""

import functools
import shutil
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest

import pipeline
from pipeline.base.errors import JobError
from tests.support.doubles import Script
from tests.support.sources import ROWS, WRITERS, read


class Files(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.server.down:
            return self.send_error(503)
        return super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (folder := tmp_path / "site").mkdir()
    handler = functools.partial(Files, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
        server.asked, server.down = [], False
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "saved"])
def test_every_format_as_a_url_a_folder_or_a_glob(site, name):
    (site.folder / "my rows").mkdir()
    for prefix in ("1", "2", "."):
        WRITERS[name](site.folder / "my rows" / f"{prefix}{name}")
    assert read(f"{site.url}/my%20rows/1{name}?download=true").values == ROWS
    local = site.folder / "my rows"
    for data in (f"{site.url}/my%20rows/", f"{site.url}/my%20rows/*", local, local / "*"):
        assert read(data).values == ROWS * 2
    assert read(f"file://{local}/2{name}").values == ROWS


def test_a_run_keeps_to_the_content_that_it_began_with(run, site, tmp_path, caplog):
    (path := site.folder / "a.txt").write_text("old\nrows\n")
    job = {"data": f"{site.url}/a.txt", "engine": Script()}
    rows = pipeline.load(output := run(**job))
    path.write_text("new\nrows\n"), (output / "part-000000.parquet").unlink()
    site.asked.clear()
    assert pipeline.load(run(**job, output=output)).equals(rows) and not site.asked
    assert pipeline.load(run(**job)).text[0] == "new"

    site.down = True
    assert pipeline.load(run(**job)).text[0] == "new" and "an earlier copy" in caplog.text
    site.down = False
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(JobError, match="data has other content"):
        run(**job, output=output)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("{}/absent.csv", "there is no such file"),
        ("{}/absent/*.csv", "there is no such file"),
        ("klingon://a/b.csv", "Protocol not known: klingon.$"),
    ],
)
def test_a_url_that_cannot_be_read_is_named(site, url, message):
    with pytest.raises(JobError, match=f"Cannot download data=.*{message}"):
        read(url.format(site.url))


@pytest.mark.parametrize(("protocol", "package"), [("s3", "obstore"), ("oss", "ossfs")])
def test_a_missing_package_is_named(site, monkeypatch, protocol, package):
    for module in ("s3fs", package):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(JobError, match=f"pip install .*({package}|buckets)"):
        read(f"{protocol}://no-package/rows.jsonl")


def test_a_remote_folder_keeps_its_partitions(site):
    rows = [{"prompt": "a", "lang": "de"}, {"prompt": "b", "lang": "en"}]
    pd.DataFrame(rows).to_parquet(site.folder / "set=all", partition_cols=["lang"])
    assert read(f"{site.url}/set%3Dall/").values == rows
