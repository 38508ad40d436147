"""Whatever fails, and whenever, the run ends with the table of an undisturbed one."""

import contextlib
import dataclasses
import errno
import functools
import io
import itertools
import json
import random
import threading
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline.model.files
from pipeline.base.errors import JobError
from pipeline.config import overrides
from pipeline.launch.launcher import launch
from pipeline.launch.pool import WorkerPool
from tests.support.background import SimulatedBackground
from tests.support.doubles import Script
from tests.support.faulty_bucket import FaultyServer
from tests.support.simulation import Crash, InlineWorker, SimulatedDisk, Volume

PROMPTS = ["abcdefgh", "", "a stop!.", "12", "xyzxyzxy", "last!"]
BUCKET = pytest.param("bucket", marks=pytest.mark.buckets)
FULL_DISK = OSError(errno.ENOSPC, "No space left on device")


class Simulation:
    """A `place` for a run is a disk's `Volume` or a bucket's `FaultyServer`."""

    def __init__(self, config, kind):
        self.config = config
        self.kind = kind
        self.now = 0.0
        self.between_turns = lambda: None
        self.lags = lambda: False
        undisturbed = Volume()
        self.launch(undisturbed.storage())
        self.table = table_of(undisturbed)

    def new_place(self, seed):
        return Volume() if self.kind == "disk" else FaultyServer(random.Random(seed), self.wait)

    def wait(self, seconds):
        self.now += seconds

    def launch(self, storage, dp=1):
        launch(dataclasses.replace(self.config, dp=dp), lambda config: Script()(config), storage)

    def check(self, place):
        """What a reader would see is right so far, and says it is finished only if it is."""
        for part in parts_of(place):
            assert part == self.table.slice(part["row_index"][0].as_py(), len(part))
        assert "_SUCCESS" not in place.files() or table_of(place) == self.table

    def resume(self, place, dp=1):
        self.check(place)
        self.launch(place.storage(), dp)
        files = place.files()
        assert not [name for name in files if "/spills/" in name and "/." not in name]
        place.lose_power(random.Random(), 0)
        assert "_SUCCESS" in place.files() and table_of(place) == self.table
        return json.loads(files["_run/summary.json"])


def parts_of(place):
    files = sorted(place.files().items())
    return [pq.read_table(io.BytesIO(data)) for name, data in files if name.endswith(".parquet")]


def table_of(place):
    return pa.concat_tables(parts_of(place))


@pytest.fixture(params=["disk", BUCKET])
def simulation(request, tiny, jsonl, monkeypatch):
    receive, made = WorkerPool.receive, []

    def take_a_turn(pool, _):
        began = made[0].now
        if pool._inbox.empty():
            SimulatedBackground.catch_up(pool, made[0].lags)
        # Workers are processes of their own, so they go on while a thread waits for the bucket.
        if pool._inbox.empty() or made[0].now > began:
            made[0].now += 0.4
            made[0].between_turns()
            for worker in pool.live:
                worker.work()
        return receive(pool, 0)

    monkeypatch.setattr(WorkerPool, "receive", take_a_turn)
    monkeypatch.setattr("pipeline.launch.pool.Worker", InlineWorker)
    for module in ("supervisor", "driver"):
        monkeypatch.setattr(f"pipeline.launch.{module}.Background", SimulatedBackground)
    monkeypatch.setattr("pipeline.launch.launcher.meanwhile", lambda _, work: nullcontext(work()))
    for module in ("launch.supervisor", "store.cards", "store.buckets.retries"):
        monkeypatch.setattr(f"pipeline.{module}.monotonic", lambda: made[0].now)
    for module in ("last_checks", "picker", "buckets.retries"):
        monkeypatch.setattr(f"pipeline.store.{module}.sleep", lambda seconds: made[0].wait(seconds))
    monkeypatch.setattr("pipeline.store.buckets.retries._jitter", random.Random(0))
    files = pipeline.model.files  # with these cached, a launch takes milliseconds
    monkeypatch.setattr(files, "load_tokenizer", functools.cache(files.load_tokenizer))
    monkeypatch.setattr(files, "open_checkpoint", functools.cache(files.open_checkpoint))
    keys = [f"model={tiny}", f"data={jsonl(PROMPTS)}", "device=cpu", "prompt.chat=false"]
    keys += ["sampling.max_tokens=8", "sampling.stop=!", "sampling.logprobs=0"]
    keys += ["checkpoint.unit_rows=2", "checkpoint.seconds=1.5", "launcher.stall_seconds=3"]
    made.append(Simulation.__new__(Simulation))
    made[0].__init__(overrides.parse(keys), request.param)
    return made[0]


def failing(at, error):
    writes = itertools.count()

    def before(writing):
        if writing and next(writes) >= at:
            raise error

    return before


def fail_everywhere(simulation, error, survival):
    resumed = 0
    for at in range(1000):
        place = simulation.new_place(at)
        try:
            simulation.launch(place.storage(failing(at, error)))
        except Crash:
            place.lose_power(random.Random(at), survival)
        except JobError as failure:
            assert "disk or its quota is full" in str(failure) and "resumes" in str(failure)
        else:
            break
        resumed += simulation.resume(place, dp=1 + at % 2)["resumed_tokens"] > 0
    return at, resumed


@pytest.mark.parametrize("simulation", ["disk"], indirect=True)
@pytest.mark.parametrize(
    ("error", "survival"),
    [(Crash(), 0), (Crash(), 0.5), (FULL_DISK, 1)],
    ids=["power loss", "partial power loss", "full disk"],
)
def test_a_failure_at_every_file_operation(simulation, error, survival):
    operations, resumed_from_checkpoints = fail_everywhere(simulation, error, survival)
    assert operations > 80 and resumed_from_checkpoints > 20


@pytest.mark.parametrize("simulation", [BUCKET], indirect=True)
def test_a_crash_at_every_write_to_a_faulty_bucket(simulation):
    operations, resumed_from_checkpoints = fail_everywhere(simulation, Crash(), 0)
    assert operations > 20 and resumed_from_checkpoints > 5


@pytest.mark.parametrize("simulation", ["disk"], indirect=True)
def test_the_simulation_notices_a_missing_fsync(simulation, monkeypatch):
    sync = SimulatedDisk.sync
    monkeypatch.setattr(
        SimulatedDisk, "sync", lambda disk, name=".": name.endswith(".tmp") or sync(disk, name)
    )
    with pytest.raises(pa.ArrowInvalid, match="0 bytes"):
        fail_everywhere(simulation, Crash(), 0)


def test_a_kill_loses_at_most_one_interval(simulation):
    total = sum(simulation.table["completion_tokens"].to_pylist())
    for turns in range(1, 11):
        place, dead, sampled = simulation.new_place(turns), [], []
        take = pipeline.worker.output_processor.OutputProcessor.take

        def count(output_processor, outputs, take=take, sampled=sampled, dead=dead, turns=turns):
            if len(sampled) == turns:
                dead.append(Crash())
                raise dead[0]
            before, unwanted = (
                output_processor.stats.completion_tokens,
                take(output_processor, outputs),
            )
            sampled.append(output_processor.stats.completion_tokens - before)
            return unwanted

        def before(_, dead=dead):
            if dead:
                raise dead[0]

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Crash):
            patch.setattr(pipeline.worker.output_processor.OutputProcessor, "take", count)
            simulation.launch(place.storage(before))
        place.lose_power(random.Random(), 0)
        again = simulation.resume(place)["completion_tokens"] - (total - sum(sampled))
        assert 0 <= again <= sum(sampled[-4:])  # an interval has four turns


class Baton:
    """Lets one thread run at a time, in a seeded order with long pauses."""

    def __init__(self, chance, threads):
        self.chance = chance
        self.turns = [threading.Semaphore(0) for _ in range(threads)]
        self.running = list(range(threads))
        self.left = 0
        self.local = threading.local()

    def run(self, number, work):
        self.local.number = number
        self.turns[number].acquire()
        try:
            work()
        finally:
            self.running.remove(number)
            self._hand_on()

    def offer(self):
        self.left -= 1
        if self.left <= 0:
            self._hand_on()
            self.turns[self.local.number].acquire()

    def _hand_on(self):
        self.left = self.chance.choice([1] * 40 + [5] * 10 + [300])
        if self.running:
            self.turns[self.chance.choice(self.running)].release()


def interleave(simulation, seed):
    chance, place, failures, kills = random.Random(seed), simulation.new_place(seed), [], []
    longest_life = 200 if simulation.kind == "disk" else 80  # in operations
    baton, first_seen = Baton(chance, 2), {}

    def launch_until_done():
        for _ in range(3):
            life = iter(range(chance.choice([chance.randrange(longest_life), 10**6])))

            def before(_, life=life):
                baton.offer()
                for name, data in place.files().items():  # a part, once there, never changes
                    assert (
                        not name.endswith(".parquet") or first_seen.setdefault(name, data) == data
                    )
                if next(life, None) is None:
                    raise Crash

            try:
                simulation.launch(place.storage(before), chance.randint(1, 2))
                assert "_SUCCESS" in place.files()
                return
            except Crash:
                kills.append(seed)
            except Exception as failure:
                failures.append(failure)

    simulation.between_turns = baton.offer
    simulation.lags = lambda: chance.random() < 0.3
    threads = [threading.Thread(target=baton.run, args=(n, launch_until_done)) for n in range(2)]
    for thread in threads:
        thread.start()
    baton.turns[0].release()
    for thread in threads:
        thread.join()
    simulation.between_turns = lambda: None
    simulation.lags = lambda: False
    assert not failures, seed
    place.lose_power(chance, chance.random())
    simulation.resume(place)
    return len(kills)


def test_two_launches_with_kills_and_pauses(simulation, monkeypatch):
    commands, send = [], InlineWorker.send
    monkeypatch.setattr(
        InlineWorker, "send", lambda w, command: commands.append(command) or send(w, command)
    )
    assert sum(interleave(simulation, seed) for seed in range(60)) > 40
    assert any(type(command).__name__ == "Drop" for command in commands), "nobody was taken over"
