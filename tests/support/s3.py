"""A real S3 server on loopback, and a proxy before it that counts requests and adds faults."""

import contextlib
import hashlib
import hmac
import http.client
import os
import random
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from engine.process.lifetime import die_with_parent
from pipeline.base.locations import location
from pipeline.store.opening import open_storage

BUCKET = "runs"
VERSIONED = "versioned"
KEY_ID = "made-up-key-id"
SECRET = "made-up-secret-key"
NOWHERE = "http://127.0.0.1:9"  # nothing listens there
INSTALLED = Path(__file__).parents[2] / ".s3-server/bin"  # by `make test-buckets`
CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "AZURITE_", "GCE_", "IDENTITY_", "SERVICE_ACCOUNT")
REFUSALS = {
    "503": (503, "SlowDown"),
    "500": (500, "InternalError"),
    "429": (429, "TooManyRequests"),
    "409": (409, "ConditionalRequestConflict"),
    "expired": (400, "ExpiredToken"),
    "denied": (403, "AccessDenied"),
}


def no_cloud():
    """An environment in which no client can reach a real service or a metadata address."""
    return {
        "AWS_ENDPOINT_URL": NOWHERE,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": NOWHERE,
        "GOOGLE_BASE_URL": NOWHERE,
        "GOOGLE_BEARER_TOKEN": SECRET,
        "GCE_METADATA_HOST": urlsplit(NOWHERE).netloc,
        "GCE_METADATA_IP": urlsplit(NOWHERE).netloc,
        "AZURE_STORAGE_ENDPOINT": NOWHERE,
        "AZURE_STORAGE_ACCOUNT_NAME": "madeup",
        "AZURE_STORAGE_TOKEN": SECRET,
        "AZURE_MSI_ENDPOINT": NOWHERE,
    }


def find_server():
    return shutil.which("minio") or shutil.which("minio", path=INSTALLED)


def server_command(folder, port):
    """For a MinIO that has the buckets `BUCKET` and `VERSIONED`, which this makes in `folder`."""
    for bucket in (BUCKET, VERSIONED):
        Path(folder, "data", bucket).mkdir(parents=True)
    environment = {
        "HOME": folder,
        "MINIO_ROOT_USER": KEY_ID,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
    }
    variables = [f"{name}={value}" for name, value in environment.items()]
    options = ["--quiet", f"--address=127.0.0.1:{port}"]
    return ["env", "-i", *variables, find_server(), "server", *options, f"{folder}/data"]


@contextlib.contextmanager
def s3_server():
    """Yields the port of a MinIO."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            server_command(folder, port), stdout=subprocess.DEVNULL, preexec_fn=die_with_parent
        ) as process,
    ):
        try:
            while not is_ready(port):
                assert process.poll() is None, "the S3 server did not start"
                time.sleep(0.05)
            yield port
        finally:
            process.kill()


def is_ready(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False


@dataclass
class Request:
    kind: str  # get, head, list, put, put_if_absent, delete, multipart or abort
    key: str  # or a listing's prefix
    bytes_written: int
    bytes_read: int = 0
    fault: str | None = None


class LoopbackServer(ThreadingHTTPServer):
    """Serves in a thread of its own, inside `with`."""

    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients get killed
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) == length:
            self.serve(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def reply(self, status, body=b"", headers=None):
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class S3Proxy(LoopbackServer):
    """A fresh prefix, `url`, for clients that have `environment`.

    `fault(request)` gives None, a key of `REFUSALS`, or one of these:
    - "dropped": the connection closes before the server has seen the request.
    - "lost": the server acts, and the connection closes with no reply.
    - "cut": the server acts, and the connection closes half way through the reply.
    It is called in the request's own thread, so it may also wait.
    """

    def __init__(self, server_port):
        super().__init__(_Relay)
        self.upstream_port = server_port
        self.url = f"s3://{BUCKET}/{secrets.token_hex(6)}"
        self.environment = no_cloud() | {"AWS_ENDPOINT_URL": self.endpoint}
        self.requests = []
        self.latency = 0.0  # seconds, added to every request
        self.fault = lambda request: None
        self.down = False  # every request is dropped
        self.ignores_conditions = False

    @property
    def counts(self):
        return Counter(request.kind for request in self.requests)

    @property
    def bytes_read(self):
        return sum(request.bytes_read for request in self.requests)

    @property
    def bytes_written(self):
        return sum(request.bytes_written for request in self.requests)

    def fail_at_random(self, odds, seed=0, faults=("503", "500", "409", "dropped", "lost", "cut")):
        chance = random.Random(seed)

        def fault(request):
            possible = [name for name in faults if name != "409" or request.kind == "put_if_absent"]
            return chance.choice(possible) if possible and chance.random() < odds else None

        self.fault = fault

    def fail_next(self, *faults, kind=None):
        """The next requests of that kind, or of any, meet these faults in turn."""
        left = iter(faults)
        self.fault = lambda request: next(left, None) if kind in (None, request.kind) else None

    def keep_versions(self):
        """Moves `url` to a bucket in which old versions stay readable."""
        self.url = self.url.replace(BUCKET, VERSIONED, 1)
        on = b"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"
        path = f"/{VERSIONED}?versioning="
        status, _, _ = _send(self.upstream_port, "PUT", path, on, _signed_put(path))
        assert status == 200

    def storage(self, name=""):
        return open_storage(location(f"{self.url}/{name}", "url"))

    def upload(self, path, name):
        """Copies a file or a folder, and returns its URL."""
        storage = self.storage()
        for file in [path] if path.is_file() else path.rglob("*"):
            if file.is_file():
                storage.put(str(name / file.relative_to(path)), file.read_bytes())
        return f"{self.url}/{name}"

    def download(self, name, path):
        """Copies a folder."""
        storage = self.storage(name)
        for child in storage.names():
            data = storage.read(child)
            if data is None:
                self.download(f"{name}/{child}", path / child)
            else:
                path.mkdir(parents=True, exist_ok=True)
                (path / child).write_bytes(data)
        return path


class _Relay(Handler):
    def serve(self, body):
        proxy = self.server
        request = self._describe(body)
        proxy.requests.append(request)
        time.sleep(proxy.latency)
        request.fault = "dropped" if proxy.down else proxy.fault(request)
        if request.fault in REFUSALS:
            status, code = REFUSALS[request.fault]
            self.reply(status, f"<Error><Code>{code}</Code></Error>".encode())
            return
        self.close_connection = request.fault is not None
        if request.fault == "dropped":
            return
        headers = dict(self.headers)  # they are signed, so even Host stays
        if request.kind == "put_if_absent" and proxy.ignores_conditions:
            headers = _signed_put(self.path)
        status, headers, data = _send(proxy.upstream_port, self.command, self.path, body, headers)
        if request.fault == "lost":
            return
        if request.fault == "cut":
            data = data[: len(data) // 2]
        request.bytes_read = len(data)
        self.reply(status, data, headers)

    def _describe(self, body):
        url = urlsplit(self.path)
        query = parse_qs(url.query, keep_blank_values=True)
        key = unquote(url.path)[1:].partition("/")[2]
        if "list-type" in query:
            return Request("list", query.get("prefix", [""])[0], 0)
        if "uploads" in query or "uploadId" in query:
            return Request("abort" if self.command == "DELETE" else "multipart", key, len(body))
        if self.command == "PUT" and "If-None-Match" in self.headers:
            return Request("put_if_absent", key, len(body))
        return Request(self.command.lower(), key, len(body))


def _send(port, method, path, body, headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        data = response.read()
    received = {name.lower(): value for name, value in response.getheaders()}
    received.pop("connection", None)
    if received.pop("transfer-encoding", None):
        received["content-length"] = len(data)
    return response.status, received, data


def _signed_put(path):
    """The headers of a plain PUT, with AWS's Signature Version 4."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = {"host": "127.0.0.1", "x-amz-content-sha256": "UNSIGNED-PAYLOAD", "x-amz-date": now}
    names = ";".join(headers)
    lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
    url = urlsplit(path)
    request = "\n".join(["PUT", url.path, url.query, lines, names, "UNSIGNED-PAYLOAD"])
    scope = f"{now[:8]}/us-east-1/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    digest = f"AWS4{SECRET}".encode()
    for step in [*scope.split("/"), text]:
        digest = hmac.digest(digest, step.encode(), "sha256")
    fields = f"Credential={KEY_ID}/{scope}, SignedHeaders={names}, Signature={digest.hex()}"
    return headers | {"authorization": f"AWS4-HMAC-SHA256 {fields}"}
