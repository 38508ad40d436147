"""A row starts from a copy of the block in which it parts from its neighbours."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from engine import Engine, Request, SamplingParams
from engine.caches import CacheGroup, slabs_for
from engine.request import Image
from tests.support.doubles import FULL, PagedExecutor, limits
from tests.support.schedules import alone, assert_nothing_is_held, completions

PREFIX = [7] * 21  # two blocks of eight tokens, and five more


class CountingExecutor(PagedExecutor):
    def __init__(self, limits, seen):
        super().__init__(limits)
        self.seen = seen

    def submit(self, step):
        self.seen["before"] += len(step.copies_before)
        self.seen["after"] += len(step.copies_after) if not step.forks else 0
        return super().submit(step)


def rows(count, own=6, n=1):
    params = SamplingParams(max_tokens=2, temperature=1, n=n)
    return [Request(i, PREFIX + [100 + i] * own, params) for i in range(count)]


def run(requests, **changes):
    bounds = limits(block_size=8, **changes)
    engine = Engine(PagedExecutor(bounds))
    found = completions(engine.generate(requests))
    for request in requests:
        assert found[request.id, 0] == alone(request, 0, bounds)
    return engine.stats


@pytest.mark.parametrize("changes", [{}, {"max_num_seqs": 1}, {"max_num_batched_tokens": 27}])
def test_a_prefix_is_computed_once_to_its_last_token(changes):
    assert run(rows(10), **changes).computed_prompt_tokens == len(PREFIX) + 10 * 6


def test_nothing_is_copied_with_the_prefix_cache_off():
    assert run(rows(10), prefix_cache=False).computed_prompt_tokens == 10 * (len(PREFIX) + 6)


def test_rows_with_samples_do_not_hold_up_the_queue_for_a_copy():
    assert run(rows(4, n=3)).steps == 2


def test_no_more_rows_wait_for_a_copy_than_fill_a_step():
    engine = Engine(PagedExecutor(limits(block_size=8, max_num_batched_tokens=200)))
    engine.step(iter(rows(16, own=100)))
    assert len(engine.scheduler.running) == 1 + 2 + 1  # the donor, those that wait, and a chunk


def test_equal_tokens_of_different_images_are_not_copied():
    requests = [
        replace(request, images=((17, Image(bytes([request.id]), 3, (1, 1), None)),))
        for request in rows(3)
    ]
    assert run(requests).computed_prompt_tokens == 16 + 3 * (5 + 6)


def test_any_schedule_gives_each_sample_what_it_gets_alone():
    seen = Counter()
    for seed in range(150):
        chance = random.Random(seed)
        groups = (CacheGroup(FULL, chance.choice([1, 1, 3])),)
        bounds = limits(
            block_size=8,
            cache_groups=groups,
            num_slabs=slabs_for(groups, 64, 8, longest=64) + chance.choice([0, 1, 4, 50]),
            max_idle_slabs=chance.choice([0, 3, 100]),
            max_num_batched_tokens=chance.choice([5, 30, 200]),
            max_num_seqs=chance.randint(1, 8),
            max_model_len=64,
            vocab_size=2,
            steps_in_flight=chance.randint(1, 3),
            stages=chance.choice([1, 1, 2]),
        )
        requests = []
        for index in range(12):
            prompt = chance.choices([0, 1], [15, 1], k=chance.randint(9, 40))
            params = SamplingParams(chance.randint(1, 24), 1, n=chance.choice([1, 1, 3]))
            requests.append(Request(index, prompt, params, (index,)))
        engine = Engine(CountingExecutor(bounds, seen))
        found = completions(engine.generate(requests))
        for request in requests:
            for sample in range(request.params.n):
                assert found[request.id, sample] == alone(request, sample, bounds), seed
        assert_nothing_is_held(engine)
        seen["preemptions"] += engine.stats.preemptions
    assert min(seen["before"], seen["after"], seen["preemptions"]) > 20
