import itertools
import json
import os
import shutil
import signal

import pytest

from engine import Engine
from pipeline.base import signals
from pipeline.base.errors import Stopped
from pipeline.config import overrides
from pipeline.launch.launcher import launch
from tests.support.doubles import ForkedProcess
from tests.support.processes import require
from tests.support.s3 import CLOUD_VARIABLES, S3Proxy, find_server, no_cloud, s3_server
from tests.support.tiny import save_tiny

# Triton reads this once, as it is imported, so the interpreted tests need a run of their own.
collect_ignore = [] if os.environ.get("TRITON_INTERPRET") == "1" else ["interpreted"]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail where a program is missing")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "run" in item.fixturenames or item.path.parent.name == "e2e":
            item.add_marker(pytest.mark.e2e)
        if "s3" in item.fixturenames:
            item.add_marker(pytest.mark.buckets)


@pytest.fixture(scope="session", autouse=True)
def own_node(tmp_path_factory):
    """So that no test meets a proof or a tuner's table from an earlier run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ARRIERO_NODE_CACHE", str(tmp_path_factory.mktemp("node")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_real_cloud():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(CLOUD_VARIABLES):
                patch.delenv(name)
        for name, value in no_cloud().items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def s3_port(request):
    require(request, find_server(), "minio, which `make test-buckets` installs")
    with s3_server() as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    with S3Proxy(s3_port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def new_node(tmp_path, monkeypatch):
    monkeypatch.setenv("ARRIERO_NODE_CACHE", str(tmp_path / "node"))
    return tmp_path / "node"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.fixture
def jsonl(tmp_path):
    """Writes rows to a file. A string stands for a row with that prompt."""

    def write(rows, name="rows.jsonl"):
        rows = [{"prompt": row} if isinstance(row, str) else row for row in rows]
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture
def run(tiny, tmp_path, monkeypatch):
    """Runs a job as the command would, and returns its output folder."""
    monkeypatch.setattr("pipeline.launch.worker.Process", ForkedProcess)
    numbers = itertools.count()

    def run(*arguments, engine=Engine.load, **keys):
        keys = {"model": tiny, "output": tmp_path / f"out{next(numbers)}", "device": "cpu"} | keys
        first = [f"{key}={value}" for key, value in keys.items()]
        config = overrides.parse([*first, "sampling.max_tokens=8", *arguments])
        launch(config, engine)
        return config.output_folder()

    return run


@pytest.fixture
def stop(run, tmp_path):
    """Runs a job until a signal stops it."""
    handlers = {number: signal.getsignal(number) for number in signals.STOPPING}

    def stop(*arguments, engine, **keys):
        signals.listen()
        with pytest.raises(Stopped, match=signal.Signals(engine.number).name):
            run(*arguments, engine=engine, output=tmp_path / "stopped", **keys)
        signals.listen()
        return tmp_path / "stopped"

    yield stop
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write
