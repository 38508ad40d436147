"""Launches that share a run: who is taken for dead, and who gets which shards."""

import pytest

from benchmarks.crowd import Crowd
from pipeline.base.errors import JobError
from pipeline.store import cards, contents
from pipeline.store.contents import Contents
from pipeline.store.disk import Disk
from pipeline.store.peers import SENIORS
from pipeline.store.store import Store
from tests.support.launches import Launch, part_of


class Clock:
    now = 0.0

    def run(self, seconds, moving=(), stuck=()):
        for _ in range(seconds):
            self.now += 1
            for launch in (*moving, *stuck):
                launch.beat(launch in moving)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(cards, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def join(tmp_path, clock):
    return lambda workers=1, **keys: Launch(Disk(tmp_path), workers=workers, **keys)


def test_a_lease_holds_until_its_owner_has_been_silent_for_a_minute(join, clock, tmp_path):
    first, second, third = join(2), join(3), join()
    assert first.takes(0) and not second.takes(0) and second.takes(1)
    assert second.peers.workers == 6
    clock.run(70, moving=[first, second, third])
    assert not second.takes(0)
    clock.run(55, moving=[second, third])
    assert not second.takes(0)
    clock.run(5, moving=[second, third])
    assert second.takes(0) and not third.takes(0)
    assert third.peers.workers == 4
    second.card.leave()
    assert third.takes(0) and third.takes(1)
    third.picker.leases.release([0, 1])
    assert not [*tmp_path.glob("_run/*/claims/*")]


def test_a_launch_that_beats_but_does_not_move_is_taken_over(join, clock):
    first, second = join(), join()
    assert first.takes(0) and first.takes(1)
    clock.run(55, moving=[second], stuck=[first])
    assert not second.takes(0)
    clock.run(10, moving=[second], stuck=[first])
    assert second.takes(0)
    assert len(cards.live_cards(first.store.storage, first.store.home)) == 2
    clock.run(1, moving=[first, second])
    assert not second.takes(1) and not first.takes(0)


def test_an_outage_counts_against_nobody(join, clock):
    first, second = join(), join()
    assert first.takes(0) and not second.takes(0)
    clock.run(600)  # no beat gets through
    clock.run(30, stuck=[second])  # the other's retries come later
    assert not second.takes(0)
    clock.run(1, stuck=[first, second])
    assert not second.takes(0)


def test_a_launch_that_was_cut_off_comes_back(join, clock):
    first, second = join(), join()
    assert first.lease(3) == [0, 1, 2] and second.lease(1) == [3]
    clock.run(61, moving=[second])
    second.picker.survey()
    assert second.lease(2) == [0, 1]
    clock.run(1, moving=[first, second])
    first.commit(0)
    assert not second.takes(2) and not first.takes(1)
    assert sorted(second.held) == [1, 3] and list(first.held) == [2]
    second.commit(0, "its_part_came_second")
    assert not Contents(first.store.storage, first.store.manifest).failed_rows


@pytest.mark.parametrize("is_this_machine", [True, False])
def test_a_pid_means_something_only_on_its_own_machine(join, monkeypatch, is_this_machine):
    """Spot machines that start from one image have one host name and one pid namespace."""
    with monkeypatch.context() as patch:
        if not is_this_machine:
            patch.setattr(cards, "_boot", lambda: "another")
        first = join()
    first.card._card["started"] -= 100  # so no process here is that one
    first.beat()
    assert first.takes(0)
    assert join().takes(0) == is_this_machine


def test_begun_shards_come_first_with_their_checkpoints_and_within_a_share(join):
    first, second = join(), join()
    assert second.lease(2) == [0, 1] and first.lease(2) == [2, 3] and second.lease(1) == [4]
    first.store.checkpoints.write(3, b"saved")
    first.card.leave()
    join(workers=7)
    second.picker.survey()
    assert second.picker.lease(second.demand(100)) == {2: [], 3: [b"saved"], 5: [], 6: [], 7: []}


def test_a_launch_that_has_left_is_looked_for_only_once(join, monkeypatch):
    first, second = join(), join()
    assert first.takes(0)
    first.card.leave()
    second.picker.survey()
    monkeypatch.setattr(second.store.storage, "exists", None)
    assert second.takes(0)


def test_launches_in_an_outage_go_on_with_different_shards(join):
    launches = [join() for _ in range(3)]
    assert launches[0].picker.guess(launches[0].demand(5)) == []  # it has yet to see the leases
    leased = [shard for launch in launches for shard in launch.lease(2)]
    for launch in launches:
        launch.picker.survey()
    guessed = [shard for launch in launches for shard in launch.picker.guess(launch.demand(5))]
    assert sorted(leased + guessed) == list(range(21))


def test_only_the_oldest_launches_read_their_peers_footers(join):
    launches = sorted((join() for _ in range(SENIORS + 2)), key=lambda launch: launch.card.owner)
    launches[0].commit(7, "bad_row")
    for launch in launches:
        launch.picker.survey()
    assert [launch.store.rows_done for launch in launches] == [1] * len(launches)
    assert [len(launch.store.failed_rows) for launch in launches] == [1] * SENIORS + [0, 0]


def test_the_last_checks_pass_to_a_peer_if_their_launch_vanishes(join, clock, monkeypatch):
    first, second = join(), join()
    monkeypatch.setattr("pipeline.store.last_checks.sleep", lambda _: clock.run(1))
    assert first.last_checks.wait_for_turn()
    assert second.last_checks.wait_for_turn()
    assert clock.now == 60
    second.store.storage.publish(contents.SUCCESS, b"")
    assert not first.last_checks.wait_for_turn()


def test_last_checks_that_fail_are_repeated_only_by_a_launch_that_may_pass(join):
    def fail(launch):
        assert launch.last_checks.wait_for_turn()
        with pytest.raises(JobError), launch.last_checks.failure_shared():
            raise JobError("Too many rows failed.")
        launch.card.leave()

    def stop_with_peer(launch):
        with pytest.raises(JobError, match="Another launch .* Too many rows failed."):
            launch.last_checks.wait_for_turn()
        launch.card.leave()

    first, second, lenient = join(), join(), join(max_error_rate=0.5)
    fail(first)
    stop_with_peer(second)
    later, its_peer = join(), join()
    fail(later)
    stop_with_peer(its_peer)
    assert lenient.last_checks.wait_for_turn()


def test_a_finished_run_is_opened_without_reading_unchanged_parts(join, monkeypatch, tmp_path):
    launch = join()
    storage, manifest = launch.store.storage, launch.store.manifest
    for shard in manifest.shards:
        launch.commit(shard, "bad_row")
    checked = Store(storage, manifest, verify=True)
    checked.keep_footers()
    checked.finish()
    storage.put("part-000003.parquet", part_of(manifest, 4))
    opened = []
    open_file = storage.open
    monkeypatch.setattr(storage, "open", lambda name: opened.append(name) or open_file(name))
    run = Contents(storage, manifest)
    assert opened == ["part-000003.parquet"]
    assert (list(run.damaged), run.failed_rows) == ([3], {"bad_row": 39})

    (kept,) = tmp_path.glob("_run/*/footers")
    kept.write_bytes(kept.read_bytes().replace(b"bad_row", b"bad_rox"))
    assert Contents(storage, manifest).failed_rows == {"bad_row": 39}


def test_requests_grow_with_the_job_and_not_with_the_launches():
    few, many = (Crowd(launches, 24 // launches, 40_000).run() for launches in (6, 24))
    for figures in (few, many):
        assert figures["shards begun"] < 1.2 * figures["parts"]
    assert many["requests"] - few["requests"] < 18 * figures["parts"]
