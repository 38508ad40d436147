"""A real Ray of two nodes. The second claims a GPU that it lacks, and sees no input or output."""

import importlib.util
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from pipeline.store.contents import Contents
from tests.clusters.conftest import ADDRESSES, end_tree, wait_for_parts
from tests.support.jobs import summary
from tests.support.processes import require, wait_until
from tests.support.s3 import BUCKET, find_server, server_command
from tests.support.tiny import save_model

pytestmark = pytest.mark.clusters

HEAD, SECOND = ADDRESSES
RAY = Path(sys.executable).with_name("ray")
RUN = [sys.executable, "-m", "pipeline.run", "launcher=ray"]
JOIN = [*RUN, f"launcher.address={HEAD}:6379"]
S3_PORT = 9000  # in the lab's own namespace
QUIET = {  # Ray otherwise reports usage, and looks for cloud metadata and its own address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@pytest.fixture(scope="module")
def ray(request, lab):
    require(request, importlib.util.find_spec("ray"), "Ray")
    (lab.folder / "ray_bootstrap_config.yaml").write_text("{}")
    lab.environment |= QUIET | {"HOME": str(lab.folder), "RAY_TMPDIR": str(lab.folder)}
    lab.run(RAY, "get-auth-token", "--generate")
    return lab


def node_options(address, gpus):
    resources = ["--num-cpus=1", f"--num-gpus={gpus}", "--object-store-memory=100000000"]
    return ["--block", "--node-ip-address", address, *resources]


def wait_for_node(lab, name, before=0):
    wait_until(lambda: (lab.folder / f"{name}.log").read_text().count("--block") > before)


@pytest.fixture(scope="module")
def head(ray):
    ray.start("head", RAY, "start", "--head", "--include-dashboard=false", *node_options(HEAD, 0))
    wait_for_node(ray, "head")
    return ray


@pytest.fixture
def second(head, tmp_path):
    (hidden := tmp_path / "private").mkdir()
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
    start = [sys.executable, Path(__file__).with_name("second_node.py"), "start"]
    node = head.start(
        tmp_path.name, *hide, *start, f"--address={HEAD}:6379", *node_options(SECOND, 1)
    )
    wait_for_node(head, tmp_path.name)
    yield node
    end_tree(node)
    wait_until(lambda: alone(head))


def alone(lab):
    """Joining can itself fail until Ray has noticed that a node is gone."""
    code = f"import ray; ray.init('{HEAD}:6379'); assert sum(n['Alive'] for n in ray.nodes()) == 1"
    return lab.run(sys.executable, "-c", code, check=False)[0] == 0


def started(lab, *keys):
    return lab.popen(*JOIN, *keys, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_a_cluster_is_started_only_when_asked_for(ray, job):
    keys, output, expected = job(rows=8)
    status, text = ray.run(*RUN, *keys, check=False)
    assert status == 1 and "launcher.address=local" in text and not output.exists()
    one_core = ["env", "SLURM_CPUS_PER_TASK=1", *RUN, "launcher.address=local"]
    assert "has 0 GPUs and 1 cores" in ray.run(*one_core, *keys)[1]
    assert pq.read_table(output) == expected


def test_a_run_in_a_bucket_is_reached_only_by_the_launcher(request, head, second, job, tmp_path):
    require(request, find_server(), "minio, which `make test-buckets` installs")
    keys, _, expected = job(rows=8)
    head.start("minio", *server_command(head.folder / "minio", S3_PORT))
    is_ready = f"from tests.support.s3 import is_ready; assert is_ready({S3_PORT})"
    wait_until(lambda: head.run(sys.executable, "-c", is_ready, check=False)[0] == 0)
    with_server = ["env", f"AWS_ENDPOINT_URL=http://127.0.0.1:{S3_PORT}"]  # the nodes lack it
    output = f"s3://{BUCKET}/ray"
    head.run(*with_server, *JOIN, *keys, "dp=2", f"output={output}")
    copy = tmp_path / "copy.parquet"
    head.run(*with_server, sys.executable, "-m", "pipeline.export", output, copy)
    assert pq.read_table(copy).to_pylist() == expected.to_pylist()


def test_failure_b_each_node_is_checked_and_the_bad_one_named(head, second, job, tiny, tmp_path):
    keys, output, _ = job(rows=1)
    hidden = shutil.copytree(tiny, tmp_path / "private/model")
    cases = {
        ("device=auto", "pp=2"): [f"({HEAD}) has 0 GPUs", f"({SECOND}) has 1 GPUs", "needs 2 GPUs"],
        ("device=auto",): [f"({SECOND}): ", "but CUDA sees 0"],
        ("pp=2", f"model={hidden}"): [f"({SECOND}): {hidden}/", "is missing"],
    }
    for more, phrases in cases.items():
        status, text = head.run(*JOIN, *keys, *more, check=False)
        assert status == 1 and all(phrase in text for phrase in phrases), text
        assert "Traceback" not in text and not output.exists()


def test_a_dead_worker_is_restarted_and_the_rest_outlive_a_node(head, second, job):
    keys, output, expected = job(rows=900)

    def owners():
        parts = Contents.at(output).parts.values()
        return {part.worker["pid"] for part in parts if SECOND in part.worker["host"]}

    with started(head, *keys, "dp=2") as launch:
        wait_for_parts(output)
        wait_until(owners)
        psutil.Process(owners().pop()).kill()
        wait_until(lambda: len(owners()) == 2)
        end_tree(second)
        text = launch.communicate()[0]
    assert launch.returncode == 0 and "killed by SIGKILL. It is restarted" in text, text
    assert f"went down with its node localhost ({SECOND}). The others go on" in text
    assert pq.read_table(output) == expected


def test_failure_e_a_replica_spans_two_nodes_and_one_freezes(head, second, job, run, tmp_path):
    model = save_model(tmp_path / "model", "gpt_bigcode")
    keys, output, expected = job("tp=2", model=model, rows=64)
    with started(head, *keys) as launch:
        wait_for_parts(output)
        launch.send_signal(signal.SIGTERM)
        assert launch.wait() == 75, launch.stdout.read()
    with started(head, *keys) as launch:
        wait_for_parts(output)
        for process in psutil.Process(second.pid).children(recursive=True):
            process.suspend()
        frozen, text = time.monotonic(), launch.communicate()[0]
    assert launch.returncode == 1 and f"went down with its node localhost ({SECOND})" in text, text
    assert time.monotonic() - frozen < 60 and not summary(output)["complete"]
    assert pq.read_table(run(*keys)) == expected
