"""Launches on a simulated machine: a disk that forgets, a clock that is set, and workers that run
in their launcher's thread."""

import errno
import io
import itertools
import os
from dataclasses import dataclass
from pathlib import Path

from engine import TokenBatch
from pipeline.launch.worker import Worker
from pipeline.model.files import load_tokenizer
from pipeline.store.disk import Disk
from pipeline.store.storage import Version
from pipeline.tasks.generate import Generate
from pipeline.worker import messages as m
from pipeline.worker.open_rows import OpenShard, tokenise_rows
from pipeline.worker.output_processor import OutputProcessor

FOLDER = "a folder"


class Crash(BaseException):
    pass


@dataclass
class File:
    data: bytes
    synced: bool = False


class Volume:
    def __init__(self):
        self.entries = {}
        self.durable = {}

    def storage(self, before=lambda writes: None):
        return SimulatedDisk(self, before)

    def files(self):
        return {name: file.data for name, file in self.entries.items() if file is not FOLDER}

    def lose_power(self, chance, odds):
        """Each unsynced change survives with these odds, whatever happens to the others."""
        kept = {".": FOLDER}
        for name in sorted(self.entries | self.durable):
            entry = (self.entries if chance.random() < odds else self.durable).get(name)
            if entry and (os.path.dirname(name) or ".") in kept:
                kept[name] = entry
            if isinstance(entry, File) and not entry.synced:
                entry.data, entry.synced = entry.data[: int(odds * len(entry.data))], True
        del kept["."]
        self.entries, self.durable = kept, dict(kept)


class SimulatedDisk(Disk):
    """`before(writes)` runs ahead of every operation, and may raise or wait."""

    def __init__(self, volume, before=lambda writes: None):
        super().__init__(Path("/simulated"))
        self.volume, self.before = volume, before

    def version(self, name):
        self.before(False)
        file = self.volume.entries.get(name)
        if not isinstance(file, File):
            return None
        return Version(len(file.data), str(hash(file.data)))

    def list_folder(self, folder):
        self.before(False)
        return [os.path.basename(name) for name in _inside(self.volume.entries, folder)]

    def exists(self, name):
        self.before(False)
        return name in self.volume.entries

    def open(self, name):
        if (data := self.read(name)) is None:
            raise FileNotFoundError(name)
        return io.BytesIO(data)

    def read(self, name):
        self.before(False)
        return self.volume.entries[name].data if name in self.volume.entries else None

    def make_folder(self, name):
        self.before(True)
        for folder in [Path(name), *Path(name).parents][:-1]:
            self.volume.entries[str(folder)] = FOLDER

    def create(self, name, data):
        self.before(True)
        self._add(name, file := File(data[: len(data) // 2]))
        self.before(True)
        file.data = data

    def link(self, name, new):
        self.before(True)
        self._add(new, self.volume.entries[name])

    def rename(self, name, new):
        self.before(True)
        self.volume.entries[new] = self.volume.entries.pop(name)

    def remove(self, name):
        self.before(True)
        self.volume.entries.pop(name, None)

    def sync(self, name="."):
        self.before(True)
        entries, durable = self.volume.entries, self.volume.durable
        if isinstance(entries.get(name), File):
            entries[name].synced = True
        for old in _inside(durable, name):
            del durable[old]
        durable.update({new: entries[new] for new in _inside(entries, name)})

    def _add(self, name, file):
        if name in self.volume.entries:
            raise FileExistsError(errno.EEXIST, name)
        if (folder := os.path.dirname(name)) and folder not in self.volume.entries:
            raise FileNotFoundError(errno.ENOENT, folder)
        self.volume.entries[name] = file


def _inside(entries, folder):
    return [name for name in entries if (os.path.dirname(name) or ".") == (folder or ".")]


class InlineWorker(Worker):
    """The real output processor and task, with no process and no thread. `work` takes one step."""

    tokenizers = {}
    pids = itertools.count()

    def _start(self):
        self._steps = 0
        self._pid = next(self.pids)  # so that no two workers' parts have the same bytes

    def describe(self, rank=0):
        return {"rank": self.replica, "host": "here", "pid": self._pid, "device": "cpu"}

    def brief(self, start):
        self.send(start)

    def end_job(self):
        pass

    def kill(self):
        pass

    def join(self, seconds):
        pass

    def send(self, command):
        match command:
            case m.Start(job, config, load_engine):
                folder = job.model.tokenizer_folder
                if folder not in self.tokenizers:
                    self.tokenizers[folder] = load_tokenizer(folder, False)
                self._engine = load_engine(config)
                self._task = Generate(job.config, job.model, job.prompts, self.tokenizers[folder])
                self._output_processor = OutputProcessor(command, self._task, self._engine.numerics)
                self._emit(m.Ready(self._engine.numerics, 0), m.RequestWork(2))
            case m.Save():
                self._emit(self._output_processor.update(save=True))
            case m.Drop(shard):
                self._output_processor.drop(shard)
            case m.Shards(shards):
                for shard in map(OpenShard, shards):
                    rows = tokenise_rows(self._task, [(shard, index) for index in shard.span])
                    for request in filter(
                        None, [row.remaining_request(self._task, {}) for row in rows]
                    ):
                        self._engine.add(request)
                    self._output_processor.open(rows)
                self._emit(m.RequestWork(2))

    def work(self):
        tokens = TokenBatch.of(self._engine.step_tokens())
        for sample in self._output_processor.take(tokens):
            self._engine.abort(*sample)
        self._steps += 1
        self._emit(m.Heartbeat(self._steps), self._output_processor.update(save=False))

    def _emit(self, *events):
        for event in events:
            self._hear(0, event)
