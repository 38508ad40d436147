"""The scheduler and the block pool, against slow models that are obviously right."""

import itertools
import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from engine import CacheTooSmall, Engine, Request, SamplingParams, draws
from engine.caches import CacheGroup, KvCache, slabs_for
from engine.request import Image
from engine.scheduling.blocks import BlockPool, SlabPool, make_pool
from engine.speculation.ngrams import NgramDrafter
from tests.support.doubles import FULL, STATE, PagedExecutor, limits, next_token
from tests.support.drafters import DRAFTERS, Oracle, verifying_all
from tests.support.schedules import alone, assert_nothing_is_held, completions

SEEDS = 70


def window(size):
    return KvCache(FULL.heads, size)


MODELS = {
    "full": [FULL],
    "windows": [window(2), window(7)],
    "full and window": [FULL, window(5)],
    "state": [STATE],
    "state and full": [STATE, FULL],
    "all kinds": [window(3), STATE, FULL],
    "no cache": [],
}
IMAGE = Image(b"same", 3, (1, 1), None, bidirectional=True)


def each_model(*drafted):
    """Every model without drafts, and then these names of a model and a drafter."""
    cases = [pytest.param(specs, None, id=name) for name, specs in MODELS.items()]
    for name, drafter in drafted:
        cases.append(pytest.param(MODELS[name], drafter, id=f"{name}, {drafter} drafts"))
    return pytest.mark.parametrize(("specs", "drafter"), cases)


def random_job(chance, specs):
    size = chance.choice([1, 2, 4])
    budget = chance.choice([1, 3, 16, 100])
    groups = tuple(CacheGroup(spec, chance.choice([1, 1, 2, 5])) for spec in specs)
    # As in Gemma, whose image tokens see each other. A window must then hold a whole image too.
    images = STATE not in specs and budget >= IMAGE.tokens and chance.random() < 0.3
    spare = chance.choice([0, 1, chance.randrange(12), chance.randrange(60)]) + 6 * images
    bounds = limits(
        block_size=size,
        num_slabs=slabs_for(groups, 24, size, longest=24) + spare,
        cache_groups=groups,
        max_idle_slabs=chance.choice([0, 3, 100]),
        max_num_batched_tokens=budget,
        max_num_seqs=chance.randint(1, 8),
        max_model_len=24,
        vocab_size=chance.choice([2, 5]),  # so that prefixes collide all the time
        steps_in_flight=chance.randint(1, 3),
        prefix_cache=chance.random() < 0.8,
        stages=chance.choice([1, 1, 2, 3]),
    )
    requests = [
        Request(
            index,
            chance.choices([0, 1], [4, 1], k=chance.randint(1, 20)),
            SamplingParams(
                max_tokens=chance.randint(1, 16),
                temperature=1,
                n=chance.choice([1, 2, 3, 9]),
                stop_token_ids=chance.choice([(), (1,)]),
                presence_penalty=chance.choice([0, 0, 1]),
            ),
            (index,),
            guide=chance.choice([None, None, object]),  # it sits out while its token is in flight
        )
        for index in range(chance.randint(1, 14))
    ]
    for index, request in enumerate(requests):
        if images and len(request.prompt) >= 6 + IMAGE.tokens:
            requests[index] = replace(request, images=((chance.choice([0, 3, 6]), IMAGE),))
    return bounds, requests


def paged_engine(bounds, drafter):
    if drafter is None:
        return Engine(PagedExecutor(bounds))
    if drafter == "ngram":
        return verifying_all(PagedExecutor(bounds), NgramDrafter())

    def answer(sequence):
        return alone(sequence.request, sequence.sample, bounds)

    oracle = Oracle(answer, DRAFTERS[drafter], bounds.vocab_size)
    return verifying_all(PagedExecutor(bounds), oracle)


@each_model(("full", "good"), ("full", "bad"), ("full", "ngram"), ("windows", "random"))
def test_any_schedule_gives_each_sample_what_it_gets_alone(specs, drafter):
    seen = Counter()
    for seed in range(SEEDS):
        chance = random.Random(seed)
        bounds, requests = random_job(chance, specs)
        engine, queue, outputs, aborted = paged_engine(bounds, drafter), requests[::-1], [], {}
        engine.expect(requests if seed % 3 else [])
        while queue or engine.unfinished:
            while queue and chance.random() < 0.5:
                engine.add(queue.pop())
            outputs += engine.step(queue.pop() for _ in range(len(queue) * (seed % 2)))
            if (added := len(requests) - len(queue)) and chance.random() < 0.02:
                key = chance.randrange(added), 0
                engine.abort(*key)
                aborted.setdefault(key, len(completions(outputs)[key]))

        found = completions(outputs)
        for request in requests:
            for sample in range(request.params.n):
                key = request.id, sample
                assert found[key] == alone(request, sample, bounds)[: aborted.get(key)], seed
        assert_nothing_is_held(engine)
        prompt_tokens = sum(len(request.prompt) * request.params.n for request in requests)
        seen["hits"] += not aborted and engine.stats.computed_prompt_tokens < prompt_tokens
        seen["preemptions"] += engine.stats.preemptions > 0
        seen["aborts"] += bool(aborted)
        seen["accepted"] += engine.stats.accepted_tokens
        seen["rejected"] += engine.stats.drafted_tokens - engine.stats.accepted_tokens
    assert (seen["accepted"] > 100) == (drafter not in (None, "bad"))
    assert (seen["rejected"] > 100) == (drafter not in (None, "good"))
    assert seen["aborts"] > 5
    assert seen["hits"] > 5 or not specs
    assert seen["preemptions"] > 5 or specs in ([], [STATE])  # those never grow


@pytest.mark.parametrize("seed", range(50))
def test_pools_against_a_list_of_owners(seed):
    chance = random.Random(seed)
    slabs = SlabPool(12, chance.choice([0, 2, 12]))
    pools = {per_slab: make_pool(slabs, per_slab) for per_slab in (1, 3)}
    owners, content = [], {}
    for _ in range(200):
        held = {(per_slab, block) for per_slab, blocks in owners for block in blocks}
        users = {(block // per_slab, per_slab) for per_slab, block in held}
        assert slabs.free == 12 - len(users) == 12 - len(dict(users))
        if owners and chance.random() < 0.45:
            per_slab, blocks = owners.pop(chance.randrange(len(owners)))
            pools[per_slab].release(blocks)
            continue
        per_slab, pool = chance.choice([*pools.items()])
        text = bytes(chance.choices(b"ab", k=chance.randint(1, 5)))
        digests = [text[: end + 1] for end in range(len(text))]
        blocks = [pool.cached[d] for d in itertools.takewhile(pool.cached.__contains__, digests)]
        assert [content[per_slab, block] for block in blocks] == digests[: len(blocks)]
        pool.hold(blocks)
        missing = digests[len(blocks) :]
        if (free := slabs.free - pool.slabs_for(len(missing))) >= 0:
            for digest in missing:
                (block,) = pool.take(1)
                assert (per_slab, block) not in held and block not in blocks
                for other, spoilt in [*content]:
                    if other != per_slab and spoilt // other == block // per_slab:
                        del content[other, spoilt]
                content[per_slab, block] = digest
                pool.publish(block, digest)
                blocks.append(block)
            assert slabs.free == free
        owners.append((per_slab, blocks))


def test_pool_touches_no_more_memory_than_it_holds_plus_its_idle_allowance():
    slabs = SlabPool(1000, max_idle=5)
    pool, touched = BlockPool(slabs), set()
    for index in range(100):
        (block,) = pool.take(1)
        pool.publish(block, bytes([index]))
        pool.release([block])
        touched.add(block)
    assert len(touched) == slabs.touched == 6


def test_a_prefix_is_computed_once_within_one_step():
    engine = Engine(PagedExecutor(limits()))
    list(engine.generate(Request(i, [7] * 40 + [i], SamplingParams(1)) for i in range(10)))
    assert (engine.stats.steps, engine.stats.computed_prompt_tokens) == (1, 40 + 10)


def test_a_step_takes_only_the_requests_that_it_has_room_for():
    engine = Engine(PagedExecutor(limits(max_num_batched_tokens=25)))
    more = (Request(i, [i] * 10) for i in range(10))
    engine.step(more)
    assert (engine.unfinished, next(more).id) == (3, 3)


@pytest.mark.parametrize("in_flight", [1, 2, 3])
def test_a_request_that_a_step_refuses_harms_no_other(in_flight):
    bounds = limits(steps_in_flight=in_flight)
    engine, outputs, refused = Engine(PagedExecutor(bounds)), [], 0
    good = [Request(i, [i] * 10, SamplingParams(max_tokens=9, temperature=1)) for i in range(6)]
    more = (each for request in good for each in (request, Request("empty", [])))
    for _ in range(30):
        try:
            outputs += engine.step(more)
        except ValueError:
            refused += 1
        assert len(engine._in_flight) <= in_flight
    assert refused == len(good)
    assert completions(outputs) == {(r.id, 0): alone(r, 0, bounds) for r in good}


def test_a_reset_drops_tokens_in_flight_even_if_their_id_is_used_again():
    engine = Engine(PagedExecutor(limits(steps_in_flight=3)))
    engine.add(Request(0, [1] * 9))
    engine.step()
    engine.reset()
    request = Request(0, [1] * 8 + [2], SamplingParams(max_tokens=2))
    assert completions(engine.generate([request])) == {(0, 0): alone(request, 0, engine.limits)}
    assert engine.stats.computed_prompt_tokens == 1


def test_samples_share_their_prompt_even_with_the_prefix_cache_off():
    engine = Engine(PagedExecutor(limits(prefix_cache=False)))
    params = SamplingParams(max_tokens=1, temperature=1, n=4)
    list(engine.generate(Request(i, [7] * 41, params) for i in range(2)))
    assert engine.stats.computed_prompt_tokens == 2 * 41


@pytest.mark.parametrize("length", [40, 41])
@pytest.mark.parametrize(
    "bounds",
    [{}, {"max_num_seqs": 1}, {"max_num_seqs": 5, "max_num_batched_tokens": 7, "stages": 3}],
)
def test_a_prompt_is_computed_once_for_all_samples_and_choices(length, bounds):
    prompt = [*range(length)]
    params = SamplingParams(max_tokens=3, temperature=1, n=50)
    choices = {0: [1], 1: [2], 2: [3, 4, 5], 3: [6, 7]}
    for request, own_tokens in [
        (Request(0, prompt, params), 0),
        (Request(0, prompt, params, sampled={0: [5], 1: [], 2: [6, 7], 3: []}), 0),
        (Request(0, prompt, continuations=choices), 2 + 1),  # a choice's last is only predicted
    ]:
        engine = Engine(PagedExecutor(limits(**bounds)))
        assert len(completions(engine.generate([request]))) == len(request.samples)
        assert engine.stats.computed_prompt_tokens == length + own_tokens


def test_samples_run_in_a_cache_that_holds_only_one_of_them():
    bounds = limits(num_slabs=3)
    request = Request(0, [1] * 9, SamplingParams(max_tokens=3, temperature=1, n=3))
    found = completions(Engine(PagedExecutor(bounds)).generate([request]))
    assert found == {(0, sample): alone(request, sample, bounds) for sample in range(3)}


def test_a_sample_with_penalties_runs_in_every_step():
    engine = Engine(PagedExecutor(limits(steps_in_flight=2)))
    engine.add(Request(0, [1], SamplingParams(max_tokens=4, frequency_penalty=1)))
    engine.add(Request(1, [2], SamplingParams(max_tokens=4)))
    assert [len(engine.step()) for _ in range(5)] == [0, 2, 2, 2, 2]


def test_a_step_starts_before_the_last_one_is_collected():
    engine = Engine(PagedExecutor(limits(steps_in_flight=3)))
    engine.add(Request(0, [1, 2, 3], SamplingParams(max_tokens=5)))
    assert [len(engine.step()) for _ in range(7)] == [0, 0, 1, 1, 1, 1, 1]
    assert (engine.unfinished, engine.stats.steps) == (0, 5)


@pytest.mark.parametrize("in_flight", [1, 2, 3])
@pytest.mark.parametrize(("length", "max_tokens"), [(40, 1), (30, 50)])
def test_work_that_can_never_fit_is_named(length, max_tokens, in_flight):
    engine = Engine(PagedExecutor(limits(num_slabs=8, steps_in_flight=in_flight)))
    requests = [Request("short", [1], SamplingParams(4))]
    requests.append(Request("long", [2] * length, SamplingParams(max_tokens)))
    finished = []
    with pytest.raises(CacheTooSmall, match="holds 32. Raise engine.kv_cache_gib") as caught:
        finished += (output.request_id for output in engine.generate(requests) if output.finish)
    assert (caught.value.request_id, finished) == ("long", ["short"])


@pytest.mark.parametrize("prompt", [[], [-1], [1 << 20], [1] * 256])
def test_the_engine_refuses_prompts_that_its_kernels_cannot_take(prompt):
    with pytest.raises(ValueError, match="prompt has|Token ids"):
        Engine(PagedExecutor(limits())).add(Request(0, prompt))


def test_draws_are_frozen():
    # The published first outputs of SplitMix64 from state 0.
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert draws.uniforms([0, 0], [0, 1]).tolist() == [(x >> 11) / 2**53 for x in published]
    assert draws.stream((0, 5), 2) == 0x8078E39C58D5F2F2


@each_model(("full", "random"))
def test_any_schedule_scores_each_token_once_after_its_own_history(specs, drafter):
    """The executor's answer to a score is a hash of the token and all that precedes it."""
    for chance in map(random.Random, range(SEEDS)):
        (bounds, requests), expected = random_job(chance, specs), {}
        for index, request in enumerate(requests):
            if chance.random() < 0.7:
                given = {n: chance.choices([0, 1], k=chance.randint(1, 5)) for n in range(3)}
                done = {n: tokens[: chance.randrange(len(tokens))] for n, tokens in given.items()}
                requests[index] = Request(index, request.prompt, continuations=given, sampled=done)
                expected |= {
                    (index, n): [
                        next_token([*request.prompt, *tokens[:at]], tokens[at], 1009)
                        for at in range(len(done[n]), len(tokens))
                    ]
                    for n, tokens in given.items()
                }
            else:
                expected |= {(index, n): alone(request, n, bounds) for n in request.samples}
        engine = paged_engine(bounds, drafter)
        assert completions(engine.generate(requests)) == expected
        assert_nothing_is_held(engine)


def converse(engine, requests, turns):
    """Each answer, with one more token, becomes its sample's next prompt. Returns the requests."""
    asked = {request.id: request for request in requests}
    answers = defaultdict(list)
    for request in requests:
        engine.add(request)
    while engine.unfinished:
        for output in engine.step():
            request = asked[output.request_id]
            answer = answers[request.id, output.sample]
            answer.append(output.token)
            if not output.finish:
                continue
            assert answer == alone(request, output.sample, engine.limits)
            prompt = [*request.prompt, *answer, 0]
            key = f"{request.id} {output.sample}"
            if len(key.split()) <= turns and len(prompt) < engine.limits.max_model_len:
                asked[key] = replace(request, id=key, prompt=prompt, sampled={0: ()})
                engine.add(asked[key])
    return list(asked.values())


@each_model(("full and window", "random"))
def test_turns_that_go_on_from_cached_answers_get_what_they_get_alone(specs, drafter):
    for seed in range(SEEDS // 5):
        bounds, requests = random_job(random.Random(seed), specs)
        engine = paged_engine(bounds, drafter)
        converse(engine, [replace(request, followed=True) for request in requests], turns=3)
        assert_nothing_is_held(engine)


@pytest.mark.parametrize("name", ["full", "full and window", "state and full"])
def test_a_turn_reuses_its_last_answer_or_with_a_state_its_last_prompt(name):
    groups = tuple(map(CacheGroup, MODELS[name]))
    engine = Engine(PagedExecutor(limits(cache_groups=groups, max_idle_slabs=0)))
    first = [
        Request(row, [row] * 40, SamplingParams(max_tokens=30), followed=True) for row in range(3)
    ]
    later = converse(engine, first, turns=5)[3:]
    most = 31 + 8 if STATE in MODELS[name] else 5
    assert len(later) == 12
    assert engine.stats.computed_prompt_tokens <= 3 * 40 + 12 * most
