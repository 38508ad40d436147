"""Hub models and datasets, against a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from engine import Checkpoint, EngineError, Tuning
from pipeline.config.schema import Config
from tests.support.processes import COMMAND
from tests.support.tiny import open_model

OLD, NEW = "a" * 40, "b" * 40
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: train.parquet}
  - {split: test, path: test.parquet}
---
"""


class Hub(BaseHTTPRequestHandler):
    """`server.repos[name][commit]` maps file names to bytes, and `server.main` is a commit."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        pattern = r"(?:/api/\w+|/datasets)?/(org/\w+)(?:/([\w-]+)/(\w+)/?(.*))?"
        name, verb, revision, file = (
            re.fullmatch(pattern, path) or re.match("()" * 4, "")
        ).groups()
        if name == "org/gated":
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        if name not in self.server.repos:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        commit = self.server.main if revision in (None, "main") else revision
        files = self.server.repos[name][commit]
        listing = [
            {"type": "file", "path": n, "rfilename": n, "size": len(data), "oid": digest(data)}
            for n, data in files.items()
        ]
        if verb in (None, "revision"):
            info = {"id": name, "sha": commit, "siblings": listing}
            return self.answer(200, json.dumps(info).encode())
        if verb == "tree" and not file:
            return self.answer(200, json.dumps(listing).encode())
        if file not in files:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data, headers = files[file], {"X-Repo-Commit": commit, "ETag": digest(files[file])}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, data[int(span[1]) : int(span[2]) + 1], headers)
        return self.answer(200, data, headers)

    do_HEAD = do_GET

    def do_CONNECT(self):
        """As a proxy that forbids the Hub."""
        self.answer(403, b"")

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for header in {"Content-Length": str(len(body)), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def dataset(version):
    files = {"README.md": CARD.encode()}
    for split in ("train", "test"):
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table({"question": [f"{version} {split} {i}" for i in range(600)]}), sink)
        files[f"{split}.parquet"] = sink.getvalue().to_pybytes()
    return files


@pytest.fixture
def hub(tiny):
    model = {path.name: path.read_bytes() for path in tiny.iterdir()}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main = OLD
        server.repos = {
            "org/model": {OLD: model, NEW: {}},
            "org/data": {OLD: dataset("old"), NEW: dataset("new")},
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_hub_job_is_streamed_and_stays_on_its_commits(hub, tmp_path):
    def run(*arguments):
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        environment = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home")}
        job = ["model=org/model", "data=org/data", "subset=main", "split=test", "limit=300"]
        command = [*COMMAND, *job, f"output={tmp_path}/out", "sampling.max_tokens=2", *arguments]
        return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)

    assert "Set split to one of the splits of org/data: train, test" in run("split=null").stderr
    assert "data=org/absent is no file or folder here" in run("data=org/absent").stderr
    assert "org/gated is gated. Ask for access" in run("model=org/gated").stderr
    done = run()
    assert done.returncode == 0, done.stderr
    rows = pipeline.load(tmp_path / "out")
    assert rows.question.tolist() == [f"old test {i}" for i in range(300)]
    assert not [*(tmp_path / "home").rglob("*.parquet"), *(tmp_path / "home").rglob("*.arrow")]

    hub.main = NEW
    (tmp_path / "out/part-000030.parquet").unlink()
    assert run().returncode == 0
    assert pipeline.load(tmp_path / "out").equals(rows)


def test_plan_fetches_no_weights_unless_it_stages_a_job_for_an_offline_node(hub, tmp_path):
    def command(name, *arguments, **more):
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        environment = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path)} | more
        job = ["model=org/model", "data=org/data", "subset=main", "split=test", "limit=9"]
        job += [f"output={tmp_path}/out", "sampling.max_tokens=2", "device=cpu", *arguments]
        subprocess.run(
            [sys.executable, "-m", f"pipeline.{name}", *job], env=environment, check=True
        )

    command("plan")
    assert not list(tmp_path.rglob("*.safetensors"))
    command("plan", "download=true")
    hub.repos.clear()
    command("run", HF_HUB_OFFLINE="1")
    assert pipeline.load(tmp_path / "out").question.tolist() == [f"old test {i}" for i in range(9)]


class Client:
    """Points this process at the stand-in, with a cache of its own."""

    def __init__(self, hub, cache, monkeypatch):
        self._address = f"127.0.0.1:{hub.server_port}"
        self._monkeypatch = monkeypatch
        self._set(HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=False)
        self._use(f"http://{self._address}")

    def cut_off(self, how):
        if how == "offline":
            self._set(HF_HUB_OFFLINE=True)
            return
        for name in ("no_proxy", "NO_PROXY"):
            self._monkeypatch.delenv(name, raising=False)
        self._monkeypatch.setenv("https_proxy", f"http://{self._address}")
        self._use(f"https://{self._address}")

    def _use(self, endpoint):
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        self._set(ENDPOINT=endpoint, HUGGINGFACE_CO_URL_TEMPLATE=template)
        huggingface_hub.close_session()

    def _set(self, **constants):
        for name, value in constants.items():
            self._monkeypatch.setattr(huggingface_hub.constants, name, value)


@pytest.fixture
def client(hub, tmp_path, monkeypatch):
    yield Client(hub, tmp_path / "cache", monkeypatch)
    huggingface_hub.close_session()


@pytest.mark.parametrize(("how", "cause"), [("proxy", "403"), ("offline", "HF_HUB_OFFLINE")])
def test_the_cache_serves_if_it_has_all_that_matters(hub, client, how, cause):
    hub.repos["org/model"][OLD] |= {"vocab.json": b"{}", "pytorch_model.bin.index.json": b"{}"}
    online = open_model("org/model")
    Path(online.folder, "vocab.json").unlink()
    client.cut_off(how)
    cached = open_model("org/model")
    assert (cached.folder, cached.fingerprint) == (online.folder, online.fingerprint)

    for file in ("model.safetensors", "chat_template.jinja", "generation_config.json"):
        Path(online.folder, file).unlink()
        with pytest.raises(EngineError, match=f"cached copy of org/model lacks {file}, and "):
            open_model("org/model")
    with pytest.raises(EngineError, match=f"nor in the cache, and .*{cause}") as caught:
        open_model("org/other")
    assert not re.search("spelling|local_files_only", str(caught.value))


def test_without_tokenizer_json_the_cache_needs_the_merges(hub, client):
    files = hub.repos["org/model"][OLD]
    vocabulary = json.loads(files.pop("tokenizer.json"))["model"]["vocab"]
    files["vocab.json"] = json.dumps(vocabulary).encode()
    files["merges.txt"] = b"a b\n"
    files["tokenizer_config.json"] = b'{"tokenizer_class": "GPT2Tokenizer"}'
    Path(open_model("org/model").folder, "merges.txt").unlink()
    client.cut_off("offline")
    with pytest.raises(EngineError, match="lacks merges.txt"):
        open_model("org/model")


@pytest.mark.parametrize("name", ["org/absent", "org/two words"])
def test_a_wrong_hub_id_gets_no_advice_meant_for_programmers(client, name):
    with pytest.raises(EngineError, match="no such model. Check its spelling") as caught:
        Checkpoint(name)
    assert "repo_" not in str(caught.value)


@pytest.mark.parametrize("lost", ["model.safetensors", "chat_template.jinja"])
def test_a_node_completes_a_model_that_it_has_only_in_part(client, lost):
    model = open_model("org/model")
    config = Config(model="org/model")
    assert model.on_this_node(config) is model
    path = Path(model.folder, lost)
    path.unlink()
    assert model.on_this_node(config) == model
    assert path.exists()


def test_a_draft_model_is_staged_and_fetched_like_the_model(hub, client):
    hub.repos["org/draft"] = hub.repos["org/model"]
    config = Config(model="org/model", engine=Tuning(speculation="org/draft"))
    model = open_model("org/model", engine=config.engine)
    weights = Path(model.draft.folder, "model.safetensors")
    assert weights.exists() and model.commits == open_model("org/model").commits

    weights.unlink()
    hub.main = NEW  # a node takes the launcher's commit
    assert model.on_this_node(config) == model and weights.exists()
    client.cut_off("offline")
    assert open_model("org/model", engine=config.engine).draft == model.draft


def test_stale_shards_on_the_hub_are_read_only_by_an_old_run(hub, client, caplog):
    index = json.dumps({"weight_map": {"lm_head.weight": "old.safetensors"}}).encode()
    hub.repos["org/model"][OLD] |= {"model.safetensors.index.json": index, "old.safetensors": b"0"}
    old = open_model("org/model", legacy=True)
    assert [path.name for path in Path(old.folder).glob("*.safetensors")] == ["old.safetensors"]
    assert "earlier release, so it reads model.safetensors.index.json" in caplog.text
    assert old.fingerprint == f"{OLD}+{OLD}" != open_model("org/model").fingerprint
    assert [path.name for path in Checkpoint("org/model").weight_files()] == ["model.safetensors"]
