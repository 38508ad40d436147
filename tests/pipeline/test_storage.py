"""What the protocol counts on, of every kind of storage. Google and Azure are mocks."""

import io

import pytest

from pipeline.base.errors import JobError
from pipeline.base.locations import BucketUrl, location
from pipeline.store.buckets.threads import in_threads
from pipeline.store.opening import open_storage
from tests.support.clouds import MockCloud

ODD_NAMES = ["a b", "é中", "a?b", "a%20b", "a#b*[c]", "a+b&c=~", "a..b", "<a>"]
BUCKETS = [pytest.param(scheme, marks=pytest.mark.buckets) for scheme in ("s3", "gs", "az")]


@pytest.fixture(params=["disk", *BUCKETS])
def storage(request, tmp_path, monkeypatch):
    if request.param == "disk":
        yield open_storage(tmp_path / "run")
    elif request.param == "s3":
        yield request.getfixturevalue("s3").storage()
    else:
        with MockCloud(request.param, monkeypatch) as cloud:
            yield open_storage(location(cloud.url, "url"))


def test_the_first_to_publish_wins(storage):
    storage.probe()
    assert [storage.publish("a/b", data) for data in (b"1", b"2", b"1")] == [True, False, True]
    assert storage.read("a/b") == b"1"
    storage.put("a/b", b"3")
    assert storage.read("a/b") == b"3"
    assert storage.names() == ["a"]


def test_a_race_has_one_winner(storage):
    entries = [str(number).encode() for number in range(16)]
    for name in "abcde":
        won = in_threads(lambda data, name=name: storage.publish(name, data), entries)
        assert won == [data == storage.read(name) for data in entries]
        assert any(won)


def test_a_missing_file(storage):
    storage.put("gone", b"1")
    storage.remove("gone")
    storage.remove("gone")
    assert storage.read("gone") is None
    assert not storage.exists("gone")
    assert storage.names("nothing") == []
    with pytest.raises(FileNotFoundError):
        storage.open("gone")


def test_listings(storage):
    for name in ["1", "1.0", "1.1", "10.0", "2.0", ".draft", "sub/1.0"]:
        storage.put(f"f/{name}", name.encode())
    storage.put("f2/1.2", b"")
    assert storage.names("f") == ["1", "1.0", "1.1", "10.0", "2.0", "sub"]
    assert storage.names("f", prefix="1.") == ["1.0", "1.1"]
    assert storage.names("f", prefix="1.0") == ["1.0"]
    assert storage.names("f", after="10.0") == ["2.0", "sub"]
    assert storage.names("f", prefix="1", after="1.0") == ["1.1", "10.0"]
    before = storage.versions("f")
    assert list(before) == ["1", "1.0", "1.1", "10.0", "2.0"]
    assert all(version.size == len(name) for name, version in before.items())
    storage.put("f/1.1", b"new")
    now = storage.versions("f")
    assert [name for name in now if now[name] != before[name]] == ["1.1"]


def test_odd_names(storage):
    for name in ODD_NAMES:
        assert storage.publish(f"{name}/{name}", name.encode())
    assert storage.names() == sorted(ODD_NAMES)
    for name in ODD_NAMES:
        assert storage.names(name, prefix=name[:2]) == [name]
        assert storage.read(f"{name}/{name}") == name.encode()
        storage.remove(f"{name}/{name}")
        assert not storage.exists(f"{name}/{name}")


@pytest.mark.parametrize("size", [0, 10, 200_000])
def test_a_file_is_seekable(storage, size):
    data = bytes(number % 251 for number in range(size))
    storage.put("file", data)
    with storage.open("file") as file:
        assert file.seek(0, io.SEEK_END) == size
        for start in (size // 3, max(0, size - 8), 0, size + 1):
            file.seek(start)
            assert file.read(100_000) == data[start : start + 100_000]
        file.seek(0)
        assert file.read() == data
        assert file.tell() == size


def test_a_streamed_write_is_whole_or_nothing(storage):
    with storage.writing("file") as file:
        file.write(b"old")
        assert file.tell() == 3
    with pytest.raises(KeyboardInterrupt), storage.writing("file") as file:
        file.write(b"new")
        file.close()
        raise KeyboardInterrupt
    assert storage.read("file") == b"old"
    assert storage.names() == ["file"]


@pytest.mark.parametrize("text", ["s3://b/a/c", "S3://b//a/./c/", "s3:/b/a/c"])
def test_a_url_has_one_form(text):
    assert location(text, "output") == BucketUrl("s3", "b", "a/c")


@pytest.mark.parametrize(
    "text",
    [
        "s3://KEY:SECRET@b/run",
        "s3://KEY:SEC/RET@b/run",
        "s3://b/run?X-Amz-Signature=SECRET",
        "az://b?sig=SECRET",
        "az://b/../run?sig=SECRET",
        "https://b.example/run?sig=SECRET",
        "s3://b/a/../run",
        "s3://b/a\nb",
        "az://b/a\\b",
        "s3://",
    ],
)
def test_a_bad_url_is_refused_without_its_secret(text):
    with pytest.raises(JobError, match="^output ") as refusal:
        location(text, "output")
    assert "SEC" not in str(refusal.value)
