"""Second implementations of the seams: executors with no tensors, and quickly started workers."""

import itertools
import math
import multiprocessing
import os
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from engine import Engine, Numerics, die_with_parent
from engine.caches import CacheGroup, DeltaHeads, Heads, KvCache, StateCache
from engine.config import Limits
from engine.step import KEPT, Sampled
from pipeline.launch.process import Process
from pipeline.worker import replica
from pipeline.worker.messages import Start
from tests.support.stopping import CountingClient

NUMERICS = Numerics("float32", "scripted", "1", "none", True)
FULL = KvCache(Heads(1, 1, 1))
STATE = StateCache(DeltaHeads(1, 1, 1, 1, 1))


def limits(**changes):
    defaults = {
        "block_size": 4,
        "num_slabs": 4096,
        "max_idle_slabs": 4096,
        "max_num_batched_tokens": 512,
        "max_num_seqs": 16,
        "max_model_len": 256,
        "vocab_size": 1 << 20,
        "steps_in_flight": 2,
        "prefix_cache": True,
        "cache_groups": (CacheGroup(FULL),),
        "sees_images": True,
    }
    return Limits(**defaults | changes)


def next_token(history, stream, vocab_size):
    """The whole model of the paging tests."""
    return hash((*history, stream)) % 1009 % vocab_size


def draws_of(step, new):
    """For each draw and then each fork: its sample, and its position in the completion."""
    new.update({new.slot: new for new in step.new_requests})
    for chunk in step.sampled_chunks:
        sample = new[step.slots[chunk]]
        yield sample, step.starts[chunk] + step.counts[chunk] - len(sample.request.prompt)
    for slot, _ in step.forks:
        yield new[slot], 0


class SlabMemory:
    """Cells by group, block and offset. Writing for one group spoils a slab for the others."""

    def __init__(self, limits):
        self.limits = limits
        self.slabs = {}

    def cells(self, group, block, writing=False):
        slab = block // self.limits.cache_groups[group].blocks_per_slab
        assert 0 <= slab < self.limits.num_slabs
        if writing and self.slabs.get(slab, (None,))[0] != group:
            self.slabs[slab] = group, defaultdict(dict)
        owner, blocks = self.slabs[slab]
        assert owner == group
        return blocks[block]

    def copy(self, copies):
        """In no order."""
        sources = {(group, source) for group, source, _ in copies}
        for group, source, target in copies:
            assert (group, target) not in sources
            sources.add((group, target))
            content = dict(self.cells(group, source))
            self.cells(group, target, writing=True).clear()
            self.cells(group, target).update(content)


class PagedExecutor:
    """Derives each token from the cache entries and states that a real model would read.

    Each of them is the whole history up to its token, so a stale one shows.
    """

    numerics = NUMERICS

    def __init__(self, limits):
        self.limits = limits
        self.memory = SlabMemory(limits)
        self.last_tokens = {}
        self.tables = defaultdict(dict)  # by group and slot
        self.own_caches = {}  # by slot, for a model that has no groups
        self.requests = {}
        self.kept = None

    def submit(self, step):
        limits = self.limits
        assert len(step.tokens) == sum(step.counts) <= limits.max_num_batched_tokens
        chunks = len(step.counts) - len(step.draft_chunks)
        assert chunks == len(set(step.slots)) <= limits.max_num_seqs
        assert limits.stages == 1 or min(step.tokens, default=0) >= 0
        for group, slot, first, blocks in step.new_blocks:
            self.tables[group, slot].update(enumerate(blocks, first))
        draws = list(draws_of(step, self.requests))
        self.memory.copy(step.copies_before)
        histories = self.forward(step)
        self.memory.copy(step.copies_after)

        def hidden(place):
            return self.kept if place == KEPT else histories[place]

        sampled = []
        ends = [*itertools.accumulate(step.counts)]
        places = [ends[chunk] - 1 for chunk in step.sampled_chunks]
        places += [place for _, place in step.forks]
        for place, (draw, position) in zip(places, draws, strict=True):
            history = hidden(place)
            assert len(history) == len(draw.request.prompt) + position
            if draw.request.guide and place not in step.draft_chunks:
                assert tuple(draw.tokens) == history
            sampled.append(next_token(history, draw.stream, limits.vocab_size))
            self.last_tokens[draw.slot] = sampled[-1]
        sampled += [next_token(hidden(place), token, 1009) for place, token, _ in step.scores]
        if step.keep is not None:
            self.kept = hidden(step.keep)
        return lambda: Sampled(sampled, [-1.0] * len(sampled), [None] * len(sampled))

    def forward(self, step):
        """Each token's history, on which all groups must agree."""
        tokens = iter([self.last_tokens[~t] if t < 0 else t for t in step.tokens])
        chunks = []
        for slot, start, count in zip(step.slots, step.starts, step.counts, strict=True):
            assert self.requests[slot].request.chunk_end(start, start + count) == start + count
            chunks.append((slot, start, [*itertools.islice(tokens, count)]))
        layers = [
            self.attend(index, group.spec.window, chunks)
            if isinstance(group.spec, KvCache)
            else self.recur(index, chunks)
            for index, group in enumerate(self.limits.cache_groups)
        ]
        assert all(layer == layers[0] for layer in layers)
        return layers[0] if layers else self.recur(None, chunks)

    def attend(self, group, window, chunks):
        size = self.limits.block_size

        def cells(slot, position, writing=False):
            return self.memory.cells(group, self.tables[group, slot][position // size], writing)

        histories, written = [], set()
        for slot, start, tokens in chunks:
            history = cells(slot, start - 1)[(start - 1) % size] if start else ()
            for position, token in enumerate(tokens, start):
                entry = self.tables[group, slot][position // size], position % size
                assert entry not in written
                written.add(entry)
                history += (token,)
                cells(slot, position, writing=True)[position % size] = history
                histories.append((slot, history))
        for slot, history in histories:  # a layer writes everything before it reads
            for position in range(max(0, len(history) - window), len(history)):
                assert cells(slot, position)[position % size] == history[: position + 1]
        return [history for _, history in histories]

    def recur(self, group, chunks):
        histories = []
        for slot, start, tokens in chunks:
            if group is None:
                state = self.own_caches.setdefault(slot, {})
            else:
                state = self.memory.cells(group, self.tables[group, slot][0], writing=start == 0)
            history = state[0] if start else ()
            assert len(history) == start
            histories += [history + tuple(tokens[: n + 1]) for n in range(len(tokens))]
            state[0] = histories[-1]
        return histories


@dataclass
class Script:
    """Loads an engine that emits `tokens` over and over, or else echoes each prompt."""

    tokens: tuple = ()
    not_finite_rows: tuple = ()
    seconds_per_step: float = 0.0
    num_slabs: int = 4096

    numerics = NUMERICS

    def __call__(self, config):
        self.limits = limits(max_model_len=config.max_model_len, num_slabs=self.num_slabs)
        self.requests = {}
        return Engine(self)

    def submit(self, step):
        time.sleep(self.seconds_per_step)
        tokens, logprobs = [], []
        for draw, position in draws_of(step, self.requests):
            script = self.tokens or draw.request.prompt
            tokens.append(script[position % len(script)])
            logprobs.append(math.nan if draw.request.id in self.not_finite_rows else -0.5)
        return lambda: Sampled(tokens, logprobs, [None] * len(tokens))


@dataclass
class ScriptForTwo(Script):
    """Loads only once two launches have joined the run, or the first could take every row."""

    output: Path = Path()

    def __call__(self, config):
        while len([*self.output.glob("_run/*/owners/[!.]*")]) < 2:
            time.sleep(0.01)
        return super().__call__(config)


class FakeCuda:
    """Reports each of `free` in turn. Its graphs run their work again."""

    def __init__(self, free=(1 << 33, 1 << 33), total=1 << 33):
        self.free, self.total = list(free), total

    def memory(self):
        return self.free.pop(0), self.total

    def peak_of(self, work):
        work()
        return 1 << 28

    def capture(self, work):
        result = work()
        return lambda: result.copy_(work()), result


FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.doubles", "tests.support.preload"])


def _serve(connection, device):
    import torch

    os.environ.update(device.environment())
    torch.set_num_threads(device.threads)
    die_with_parent()
    replica.serve(connection, CountingClient())


@dataclass
class NotesRank:
    """Tells a double which replica it is."""

    load: object
    rank: int

    def __call__(self, config):
        os.environ["RANK_UNDER_TEST"] = str(self.rank)
        return self.load(config)


class Fork(FORKS.Process):
    """As much of Popen as a Process uses."""

    def wait(self):
        self.join()
        return self.exitcode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.join()


class ForkedProcess(Process):
    """A real worker, forked from a process that has its libraries loaded: seconds quicker."""

    def _spawn(self, connection):
        process = Fork(target=_serve, args=(connection, self.device))
        process.start()
        return process

    def send(self, command):
        if isinstance(command, Start) and command.load_engine != Engine.load:
            load = NotesRank(command.load_engine, command.worker["rank"])
            command = replace(command, load_engine=load)
        super().send(command)


def report_environment(config):
    """Stands in for an engine's loader, to show what a worker was given."""
    cores = sorted(os.sched_getaffinity(0))
    seen = [os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"], cores]
    with open(os.environ["REPORT_TO"], "a") as file:
        print(config.device, *seen, file=file)
    return Script(seconds_per_step=0.2)(config)
