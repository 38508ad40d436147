"""A source or a disk that does not answer holds up nothing but itself."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipeline
from pipeline.launch import supervisor
from pipeline.launch.dispatcher import ShardDispatcher
from pipeline.prepare.job import Input
from pipeline.store.contents import Contents
from pipeline.store.store import Store
from tests.support.doubles import Script
from tests.support.processes import wait_until

ECHO = ["prompt.chat=false", "sampling.max_tokens=4"]


@pytest.fixture
def block(monkeypatch):
    """Makes a method wait, from a given shard on. `meanwhile` then runs on another thread."""
    monkeypatch.setattr(supervisor, "POLL_SECONDS", 0.05)
    reached, released = threading.Event(), threading.Event()
    checks = []

    def block(owner, method, first_shard, meanwhile):
        real = getattr(owner, method)

        def blocked(self, shard, *more):
            if shard >= first_shard:
                reached.set()
                assert released.wait(60)
            return real(self, shard, *more)

        def check():
            try:
                assert reached.wait(60)
                meanwhile(released)
            except BaseException:
                released.set()
                raise

        monkeypatch.setattr(owner, method, blocked)
        checks.append(threads.submit(check))
        return released

    with ThreadPoolExecutor() as threads:
        yield block
        released.set()
    for check in checks:
        check.result()


@pytest.fixture
def shards_read(monkeypatch):
    shards = []
    read = Input.read
    monkeypatch.setattr(Input, "read", lambda rows, i: shards.append(i) or read(rows, i))
    return shards


def card_of(output):
    (path,) = output.glob("_run/*/owners/[!.]*")
    return json.loads(path.read_text())


def wait_for_beats(output, count):
    first = card_of(output)["beats"]
    wait_until(lambda: card_of(output)["beats"] >= first + count)


def terminate(_):
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(("owner", "method"), [(Input, "read"), (Store, "commit")])
def test_the_heart_beats_and_a_dead_worker_is_replaced(
    run, jsonl, tmp_path, block, shards_read, owner, method
):
    output = tmp_path / "out"

    def meanwhile(released):
        wait_for_beats(output, 2)
        pid = card_of(output)["workers"][0]["pid"]
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: card_of(output)["workers"][0]["pid"] != pid)
        released.set()

    block(owner, method, 0, meanwhile)
    run(*ECHO, data=jsonl(["123", "456"]), output=output, engine=Script())
    assert pipeline.load(output).completion.tolist() == ["<s>123", "<s>456"]
    assert shards_read == [0, 1]  # a dead worker's rows are not read again


def test_a_slow_disk_holds_back_the_input(run, jsonl, tmp_path, block, shards_read, monkeypatch):
    output = tmp_path / "out"
    held_back = threading.Event()
    dispatch = ShardDispatcher.dispatch

    def noted(dispatcher, live):
        dispatch(dispatcher, live)
        if dispatcher._buffer.is_full and dispatcher._waiting and not dispatcher._fetching:
            held_back.set()

    def meanwhile(released):
        assert held_back.wait(60)
        before = len(shards_read)
        wait_for_beats(output, 10)
        assert len(shards_read) == before < 80
        released.set()

    monkeypatch.setattr(ShardDispatcher, "dispatch", noted)
    block(Store, "commit", 0, meanwhile)
    # Parts this small fill the buffer long before the input ends, however late they arrive.
    keys = ["prompt.chat=false", "sampling.max_tokens=1", "checkpoint.unit_rows=50"]
    run(*keys, data=jsonl(["a"] * 4000), output=output, engine=Script())
    assert sorted(shards_read) == list(range(80))


class Terminated(Script):
    number = signal.SIGTERM


def test_a_signal_saves_while_the_source_is_stuck(stop, jsonl, tmp_path, block):
    def meanwhile(released):
        wait_until(lambda: card_of(tmp_path / "stopped")["activity"]["tokens"])
        terminate(released)

    released = block(Input, "read", 1, meanwhile)
    keys = ["sampling.max_tokens=200", "sampling.ignore_eos=true", "prompt.chat=false"]
    # The first shard fills the first window, and the second is asked for as that empties.
    keys += ["sampling.n=512", "sampling.temperature=1", "checkpoint.unit_rows=1"]
    output = stop(*keys, data=jsonl(["a", "b"]), engine=Terminated(seconds_per_step=0.1))
    assert not released.is_set() and Contents.at(output).saved_tokens() > 0


def test_a_signal_does_not_wait_for_a_stuck_disk(stop, block, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "SAVE_SECONDS", 0.2)
    released = block(Store, "commit", 0, terminate)
    output = stop(engine=Terminated())
    assert not released.is_set() and "finished rows and the latest checkpoints" in caplog.text
    assert Contents.at(output).rows_done == 0
