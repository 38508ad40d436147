"""The client, against a real S3 server that fails in the ways that the services describe."""

import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import traceback
from datetime import UTC, datetime, timedelta

import pytest

from pipeline.base import signals
from pipeline.base.errors import JobError, Stopped
from pipeline.base.locations import location
from pipeline.store.buckets import client, retries, sender, writer
from pipeline.store.buckets.failures import BucketError, ObjectChanged
from pipeline.store.opening import open_storage
from tests.support.clouds import MockCloud
from tests.support.s3 import KEY_ID, NOWHERE, SECRET, Handler, LoopbackServer

pytestmark = pytest.mark.buckets


class Clock:
    """Only pauses between tries take time."""

    def __init__(self):
        self.now = 0.0
        self.pauses = []
        # Earlier tests' launches may have left some, which still try to reach their servers.
        self._other_threads = set(threading.enumerate()) - {threading.current_thread()}

    def sleep(self, seconds):
        if threading.current_thread() in self._other_threads:
            threading.Event().wait(seconds)
            return
        self.pauses.append(seconds)
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(retries, "sleep", clock.sleep)
    monkeypatch.setattr(retries, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def bucket(s3, clock):
    """It has answered once."""
    bucket = s3.storage()
    bucket.put("first", b"1")
    s3.requests.clear()
    return bucket


@pytest.fixture
def listening():
    with signals.borrowed():
        yield
        signals.listen()


@pytest.fixture
def keyless(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def refusal(url, kind=BucketError):
    """All that a traceback would show of it."""
    with pytest.raises(kind) as caught:
        open_storage(location(url, "url")).read("name")
    shown = "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None or caught.value.__suppress_context__
    assert SECRET not in shown and KEY_ID not in shown
    return str(caught.value)


def test_a_server_that_ignores_the_condition_is_refused(s3, bucket):
    s3.ignores_conditions = True
    with pytest.raises(JobError, match="If-None-Match"):
        bucket.probe()
    assert s3.requests[-1].kind == "delete"


@pytest.mark.parametrize("fault", ["503", "500", "429", "409", "dropped", "lost"])
def test_publishing_gives_the_true_answer_after_a_fault(s3, bucket, fault):
    for data, wins in [(b"ours", True), (b"late", False)]:
        s3.fail_next(fault, kind="put_if_absent")
        assert bucket.publish("name", data) == wins
    assert bucket.read("name") == b"ours"
    assert [request.fault for request in s3.requests].count(fault) == 2


def test_every_operation_outlasts_random_faults(s3, bucket):
    s3.fail_at_random(0.4)
    data = random.Random(0).randbytes(100_000)
    for name in map(str, range(10)):
        assert bucket.publish(name, data)
        assert not bucket.publish(name, b"other")
        assert bucket.open(name).read() == bucket.read(name) == data
        assert bucket.names() == [name, "first"] == list(bucket.versions())
        bucket.remove(name)
        assert not bucket.exists(name)


def test_a_listing_goes_on_from_the_page_that_failed(s3, bucket):
    names = [f"{number:04}" for number in range(1100)]
    bucket.map(lambda name: bucket.put(f"many/{name}", b""), names)
    assert bucket.names("many") == names
    s3.requests.clear()
    s3.fail_next(None, "503", "cut")
    assert list(bucket.versions("many")) == names
    assert s3.counts == {"list": 4}
    assert s3.requests[-1].bytes_read < s3.requests[0].bytes_read / 5
    s3.requests.clear()
    assert bucket.names("many", prefix="001") == names[10:20]
    assert s3.counts == {"list": 1}


def test_a_footer_costs_one_request_and_reads_are_pinned(s3, bucket):
    bucket.put("part", bytes(200_000))
    file = bucket.open("part")
    file.seek(-5000, os.SEEK_END)
    assert file.read() == bytes(5000)
    assert s3.counts == {"put": 1, "get": 1}
    bucket.put("part", b"1" * 200_000)
    file.seek(0)
    with pytest.raises(ObjectChanged):
        file.read(10)


def test_a_large_write_goes_in_pieces(s3, bucket, monkeypatch):
    for module in (client, writer):
        monkeypatch.setattr(module, "PIECE_BYTES", 5 << 20)  # S3's least
    data = random.Random(0).randbytes(1 << 20)
    s3.fail_next(None, "503", "dropped")
    with bucket.writing("large") as file:
        for _ in range(12):
            file.write(data)
    assert s3.counts == {"multipart": 7}  # begin, three pieces, two of them again, end
    with pytest.raises(KeyboardInterrupt), bucket.writing("large") as file:
        for _ in range(22):
            file.write(bytes(1 << 20))
        raise KeyboardInterrupt
    assert s3.requests[-1].kind == "abort"
    assert bucket.read("large") == data * 12
    s3.fault = lambda request: "denied"
    with pytest.raises(BucketError, match="AccessDenied"), bucket.writing("large") as file:
        for _ in range(50):
            file.write(data)


def test_a_silent_request_is_repeated_but_a_large_upload_has_longer(s3, monkeypatch):
    monkeypatch.setattr(sender, "SILENT_SECONDS", 1)
    bucket = s3.storage()
    bucket.put("first", b"1")
    delays = iter([1.5, 0, 1.5])
    s3.fault = lambda request: threading.Event().wait(next(delays, 0)) or None
    assert bucket.read("first") == b"1"
    assert s3.counts["get"] >= 2
    bucket.put("large", bytes(32 * sender.SLOWEST_UPLOAD))
    assert [request.key.endswith("large") for request in s3.requests].count(True) == 1


def test_an_outage_of_minutes_is_waited_out(s3, bucket, clock, caplog):
    s3.fault = lambda request: "dropped" if clock.now < 600 else None
    assert bucket.publish("name", b"kept")
    assert clock.pauses[0] <= 0.1 and 4 <= max(clock.pauses) <= 8
    *waiting, back = caplog.messages
    assert 8 <= len(waiting) <= 10
    assert "Waiting for s3://runs" in waiting[0] and "60 more minutes" in waiting[0]
    assert back == "s3://runs answers again."


def test_an_endless_outage_ends_with_an_error(s3, bucket, clock):
    s3.fault = lambda request: "503"
    with pytest.raises(BucketError, match=f"Cannot read {s3.url}/first: .*503.*SlowDown"):
        bucket.open("first")
    assert 3600 <= clock.now < 3610


def test_after_a_signal_all_requests_share_a_short_wait(s3, bucket, clock, listening):
    with signals.held():
        signal.raise_signal(signal.SIGTERM)
    s3.fail_next("503", "dropped")
    bucket.put("checkpoint", b"1")
    s3.down = True
    for _ in range(5):
        with pytest.raises(BucketError):
            bucket.put("checkpoint", b"2")
    assert 6 <= clock.now < 15


def test_a_signal_interrupts_a_request_that_hangs(s3, bucket, listening):
    released = threading.Event()

    def hang(request):
        os.kill(os.getpid(), signal.SIGTERM)
        released.wait()

    s3.fault = hang
    with pytest.raises(Stopped):
        bucket.read("first")
    released.set()


def test_a_signal_leaves_no_upload_open(s3, bucket, listening, monkeypatch):
    for module in (client, writer):
        monkeypatch.setattr(module, "PIECE_BYTES", 5 << 20)
    s3.latency = 0.3

    def stop(request):
        s3.fail_next()
        os.kill(os.getpid(), signal.SIGTERM)

    s3.fault = stop
    with pytest.raises(Stopped), bucket.writing("large") as file:
        file.write(bytes(6 << 20))
    assert s3.counts["abort"] or s3.counts["multipart"] == 4  # begin, two pieces, end


def test_wrong_settings_fail_at_once(s3, clock, monkeypatch):
    assert "NoSuchBucket" in refusal("s3://no-such-bucket/run")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"wrong-{SECRET}")
    assert "SignatureDoesNotMatch" in refusal(s3.url)
    assert clock.now == 0
    monkeypatch.setenv("AWS_ENDPOINT_URL", NOWHERE)
    message = refusal(s3.url)
    assert "127.0.0.1:9 gave no answer: the connection was refused" in message
    assert "AWS_ENDPOINT_URL" in message
    assert clock.now < 12
    for endpoint in ("127.0.0.1:9", f"http://user:{SECRET}@127.0.0.1:9", f"{NOWHERE}?a={SECRET}"):
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        assert "must be http://HOST" in refusal(s3.url, JobError)
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert "(absent) could not be found" in refusal(s3.url, JobError)
    assert "S3 Express" in refusal("s3://name--usw2-az1--x-s3", JobError)


def test_missing_credentials(s3, clock, keyless, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # without gcloud's login
    monkeypatch.delenv("GOOGLE_BEARER_TOKEN")
    monkeypatch.delenv("AZURE_STORAGE_TOKEN")
    assert "GOOGLE_APPLICATION_CREDENTIALS" in refusal("gs://runs/run")
    assert "no token could be had, since 127.0.0.1:9 gave" in refusal("az://runs/run")
    assert "no credentials were found. " in refusal(s3.url)
    assert clock.now == 0


def test_a_denied_write_is_not_waited_for(s3, bucket, clock):
    s3.fault = lambda request: "denied"
    with pytest.raises(BucketError, match="Cannot write .* list, read, write and delete"):
        bucket.probe()
    s3.fault = lambda request: "expired"  # which those in variables stay
    with pytest.raises(BucketError, match="ExpiredToken.*AWS_PROFILE"):
        bucket.read("first")
    assert clock.now == 0


def test_a_profile_is_read_and_read_again_when_it_expires(s3, clock, keyless, file, monkeypatch):
    def log_in(secret):
        keys = f"aws_access_key_id = {KEY_ID}\naws_secret_access_key = {secret}"
        return str(file("credentials", f"[work]\n{keys}"))

    config = file("config", f"[profile work]\nendpoint_url = {s3.endpoint}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", log_in(SECRET))
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setenv("AWS_ENDPOINT", NOWHERE)  # should the profile's not be found
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    bucket = s3.storage()
    bucket.put("name", b"1")
    s3.fault = lambda request: "expired" if clock.now < 120 else None
    assert bucket.read("name") == b"1"
    log_in("another")
    s3.fail_next("expired")
    with pytest.raises(BucketError, match="SignatureDoesNotMatch"):
        bucket.read("name")


def test_credentials_are_renewed_before_they_expire(s3, keyless, file, tmp_path, monkeypatch):
    soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
    keys = {"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET, "Expiration": soon}
    asked = tmp_path / "asked"
    program = file("login.sh", f"echo >>{asked}; echo '{json.dumps(keys)}'")
    config = file("config", f"[default]\ncredential_process = sh {program}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setattr("pipeline.store.buckets.aws.CREDENTIALS_LAST", timedelta(0))
    bucket = s3.storage()
    bucket.put("name", b"1")
    before = asked.stat().st_size
    assert bucket.read("name") == b"1"
    assert asked.stat().st_size > before


class Identity(Handler):
    """Azure's service for a machine's tokens, each of which expires at once."""

    def serve(self, body):
        if self.server.is_down():
            self.close_connection = True
            return
        self.reply(200, json.dumps({"access_token": SECRET, "expires_on": "0"}).encode())


def test_a_token_that_expires_in_an_outage_is_waited_for(clock, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 300)
    monkeypatch.setattr(retries, "LONGEST_PAUSE", 300)
    monkeypatch.delenv("AZURE_STORAGE_TOKEN")
    with MockCloud("az", monkeypatch) as cloud, LoopbackServer(Identity) as identity:
        monkeypatch.setenv("AZURE_MSI_ENDPOINT", identity.endpoint)
        identity.is_down = lambda: False
        bucket = open_storage(location(cloud.url, "url"))
        bucket.put("name", b"1")
        identity.is_down = lambda: clock.now < 3000
        assert bucket.read("name") == b"1"
    assert clock.now >= 3000


class Regional(Handler):
    """Its bucket is empty, and in eu-north-1."""

    def serve(self, body):
        is_right = "/eu-north-1/s3/" in self.headers.get("Authorization", "")
        self.reply(404 if is_right else 301, headers={"x-amz-bucket-region": "eu-north-1"})


def test_the_region_is_found(monkeypatch):
    with LoopbackServer(Regional) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        url = location("s3://runs/run", "url")
        assert open_storage(url).read("name") is None
        assert "region eu-north-1" in client.client_for(url).describe()


class Talkative(Handler):
    """Repeats the request in its refusal, as S3 and Azure do."""

    def serve(self, body):
        message = f"<Message>No.\n{self.path}</Message><Token>{self.headers}</Token>"
        self.reply(403, f"<Error><Code>Refused</Code>{message}</Error>".encode())


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_no_secret_is_shown(scheme, clock, monkeypatch, caplog):
    monkeypatch.delenv("AZURE_STORAGE_TOKEN")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", f"sv=1&sig={SECRET}")
    monkeypatch.setenv("AWS_SESSION_TOKEN", SECRET)
    monkeypatch.setattr(retries, "FIRST_WARNING", 0)
    assert "was refused" in refusal(f"{scheme}://runs/run")
    with LoopbackServer(Talkative) as server:
        for name in ("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"):
            monkeypatch.setenv(name, server.endpoint)
        assert "403 Forbidden: Refused: No. " in refusal(f"{scheme}://runs/run")
    assert "Waiting" in caplog.text and SECRET not in caplog.text


def test_google_takes_one_write_a_second_to_a_name(monkeypatch):
    with MockCloud("gs", monkeypatch) as cloud:
        cloud.write_interval = 1.0
        open_storage(location(cloud.url, "url")).probe()
        assert cloud.throttled and not cloud.blobs
        assert "NoSuchBucket" in refusal("gs://other/run")


def test_azure_takes_a_connection_string(monkeypatch):
    with MockCloud("az", monkeypatch) as cloud:
        monkeypatch.delenv("AZURE_STORAGE_TOKEN")
        string = f"BlobEndpoint={cloud.endpoint};SharedAccessSignature=sv=1&sig={SECRET}"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", string)
        open_storage(location(cloud.url, "url")).probe()
        assert {query["sig"] for query in cloud.queries} == {SECRET}
        assert "ContainerNotFound" in refusal("az://other/run")
        monkeypatch.setenv("AZURE_STORAGE_KEY", f"{SECRET}!")
        assert "cannot be used" in refusal(cloud.url, JobError)


def test_a_forked_process_is_told_and_does_not_hang(bucket):
    def read():
        signal.alarm(60)
        with pytest.raises(BucketError, match="spawn"):
            bucket.read("first")

    child = multiprocessing.get_context("fork").Process(target=read)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert "pip install obstore botocore" in refusal("s3://never-opened/run", JobError)
