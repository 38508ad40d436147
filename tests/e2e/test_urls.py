"""Data behind a URL, from a server on loopback."""

import functools
import hashlib
import itertools
import re
import shutil
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import pytest

import pipeline
from pipeline.base.errors import JobError
from pipeline.report import write_report
from pipeline.sources import web_files
from pipeline.store.contents import Contents
from tests.support.doubles import Script
from tests.support.sources import ROWS, WRITERS, read, scanned


class Files(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.server.down:
            return self.send_error(503)
        path = Path(self.translate_path(self.path))
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.server.etag and span and path.is_file():
            return self._send_range(path.read_bytes(), int(span[1]), int(span[2]))
        return super().do_GET()

    def _send_range(self, content, first, last):
        """It ignores If-Match, as some servers do."""
        fault = next(self.server.faults, None)
        if fault == "503":
            return self.send_error(503)
        if f"Signature={self.server.expired}" in self.path:
            return self.send_error(403)
        body = content[first : last + 1]
        self.send_response(206)
        self.send_header("ETag", self.server.etag.format(hashlib.sha256(content).hexdigest()))
        self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if fault == "cut":
            body = body[: len(body) // 2]
        self.server.sent += len(body)
        return self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(web_files, "PROBE_PATIENCE", 0)
    (folder := tmp_path / "site").mkdir()
    handler = functools.partial(Files, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
        server.asked, server.down = [], False
        server.etag = None  # with a format for it, ranges are served
        server.faults = iter(())
        server.expired = None
        server.sent = 0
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


@pytest.mark.parametrize(("etag", "streams"), [('"{}"', True), ('W/"{}"', False)])
def test_a_server_with_ranges_and_strong_etags_is_streamed(site, tmp_path, etag, streams):
    site.etag = etag
    for name in ("1.parquet", "2.parquet"):
        WRITERS["a.parquet"](site.folder / name)
    assert read(f"{site.url}/1.parquet").values == ROWS
    assert read(f"{site.url}/*.parquet").values == ROWS * 2
    assert (tmp_path / "cache").exists() != streams


def test_a_broken_connection_is_picked_up_where_it_stopped(site, monkeypatch):
    monkeypatch.setattr("pipeline.store.buckets.retries.sleep", lambda seconds: None)
    monkeypatch.setattr(web_files, "CHUNK_BYTES", 1)
    site.etag = '"{}"'
    (site.folder / "a.txt").write_text("some\nrows\n" * 50)
    source, count, columns = scanned(f"{site.url}/a.txt")
    site.faults = itertools.islice(itertools.cycle(["503", "cut"]), 8)
    site.sent = 0
    values = source.read(0, count, columns, ["text"]).values
    assert values == [{"text": "some"}, {"text": "rows"}] * 50
    assert site.sent == 500 and next(site.faults, None) is None


def test_a_file_that_changes_gives_no_row_of_its_new_content(site):
    site.etag = '"{}"'
    (site.folder / "a.txt").write_text("old\n")
    source, count, columns = scanned(f"{site.url}/a.txt")
    (site.folder / "a.txt").write_text("new\n")
    with pytest.raises(JobError, match=r"a\.txt was replaced"):
        source.read(0, count, columns, ["text"])


@pytest.mark.parametrize("etag", ['"{}"', None], ids=["streamed", "downloaded"])
def test_a_run_resumes_under_a_fresh_signature_and_keeps_neither(run, site, tmp_path, caplog, etag):
    site.etag = etag
    (site.folder / "a.txt").write_text("some\nrows\n")
    job = {"output": "null", "output_root": tmp_path / "runs", "engine": Script()}
    url = f"{site.url}/a.txt?X-Amz-Signature="
    output = run(data=f"'{url}secret-one'", **job)
    rows = pipeline.load(output)
    (output / "part-000000.parquet").unlink()
    site.expired = "secret-one"
    if etag:
        with pytest.raises(JobError, match="answers 403.*give a fresh one") as refusal:
            run(data=f"'{url}secret-one'", **job)
        assert "secret-" not in str(refusal.value)
    assert run(data=f"'{url}secret-two'", **job) == output
    assert pipeline.load(output).equals(rows)

    site.down = True
    with pytest.raises(JobError, match="503") as failure:
        read(f"{site.url}/b c.txt?code=secret-three")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    written = b"".join(bytes(path) + path.read_bytes() for path in files)
    assert b"secret-" not in written + f"{caplog.text}{failure.value}".encode()


def test_the_report_says_that_it_lacks_the_query_of_the_examples(run, site, jsonl):
    (site.folder / "shots.csv").write_text("prompt,answer\na,b\n")
    keys = [f"fewshot.data='{site.url}/shots.csv?sheet=2'", "fewshot.n=1"]
    output = run(*keys, "fewshot.answer_template={{ answer }}", data=jsonl(["c"]), engine=Script())
    site.down = True
    page = write_report(Contents.at(output)).read_text()
    assert "shots.csv?..., but a run stores no URL" in page
