"""A small model as the source of drafts."""

import dataclasses

import pytest

from engine import Engine, EngineConfig, EngineError, Tuning
from engine.execution.runner import Runner
from engine.speculation.costs import Costs
from engine.speculation.model import ModelDrafter
from engine.speculation.speculator import Speculation
from tests.support.draft_models import save_confident, save_relative
from tests.support.engines import cache_gib, generate, load, requests
from tests.support.tiny import save_model

SAMPLED = {"max_tokens": 40, "n": 2, "logprobs": 2, "top_k": 50}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_confident(tmp_path_factory.mktemp("target"))


def untimed_drafter(model, **tuning):
    return ModelDrafter(load(model, **tuning).executor, clock=lambda: 0)


def with_drafts(target, draft, **tuning):
    """Its costs are assumed and not timed, so that its counts are always the same."""
    return Engine(load(target).executor, Speculation(untimed_drafter(draft, **tuning), Costs()))


def same_bits(engine, target, jobs):
    return generate(engine, jobs) == generate(load(target), jobs)


@pytest.mark.parametrize("name", ["llama", "ministral"])
def test_a_model_that_drafts_for_itself_is_always_right_even_when_sampling(tmp_path, name):
    """Only if it takes the same random numbers, counts the same penalties, and keeps its cache."""
    model = save_confident(tmp_path, name)
    engine = with_drafts(model, model, max_num_batched_tokens=23)
    assert same_bits(engine, model, requests([1, 16, 70], frequency_penalty=2, **SAMPLED))
    assert engine.stats.accepted_tokens == engine.stats.drafted_tokens > 100


@pytest.mark.parametrize("padding", [45, -40])
def test_wrong_drafts_and_another_size_of_embedding_change_no_bit(target, tmp_path, padding):
    engine = with_drafts(target, save_relative(target, tmp_path / "draft", padding=padding))
    jobs = [dataclasses.replace(job, prompt=[job.id] * 20) for job in requests([0] * 4, **SAMPLED)]
    assert same_bits(engine, target, jobs)
    assert 0 < engine.stats.accepted_tokens < engine.stats.drafted_tokens


def test_after_a_wrong_draft_it_drafts_as_if_it_had_made_none(target, tmp_path):
    draft = save_relative(target, tmp_path / "draft", noise=0.03)
    remembering = untimed_drafter(draft)
    forgetting = untimed_drafter(draft)

    class Both:
        forget = remembering.forget

        def draft(self, sequences, most):
            drafts = remembering.draft(sequences, most)
            assert drafts == forgetting.draft(sequences, most)
            for sequence in sequences:
                forgetting.forget(sequence)
            return drafts

    engine = Engine(load(target).executor, Speculation(Both(), Costs()))
    generate(engine, requests([3, 30], presence_penalty=3, **SAMPLED))
    assert engine.stats.drafted_tokens - engine.stats.accepted_tokens > 20


@pytest.mark.parametrize("limit", ["context", "cache", "slots"])
def test_a_row_that_has_no_room_in_the_draft_model_goes_undrafted(target, limit):
    roomy = with_drafts(target, target)
    limits = {
        "context": {"more": {"max_model_len": 32}},
        "cache": {"kv_cache_gib": cache_gib(roomy, 48)},
        "slots": {"max_num_seqs": 1},
    }
    cramped = with_drafts(target, target, **limits[limit])
    jobs = requests([5, 20, 70], **SAMPLED)
    assert generate(cramped, jobs) == generate(roomy, jobs)
    assert 0 < cramped.stats.accepted_tokens < roomy.stats.accepted_tokens
    assert cramped.stats.accepted_tokens == cramped.stats.drafted_tokens


class Timed:
    """Runs a model and its drafter on a clock that only their steps move."""

    def __init__(self, model):
        self.now = 0.0
        self.computed = 0  # by the draft model
        target, draft = load(model).executor, load(model, max_num_seqs=8).executor
        self._charge(target, share=1)
        self._charge(draft, share=0.2)
        drafter = ModelDrafter(draft, clock=lambda: self.now)
        self.engine = Engine(target, Speculation(drafter, drafter.costs))

    def _charge(self, executor, share):
        def submit(step):
            self.now += share * (0.4 + 0.05 * len(step.tokens))
            if share < 1:
                self.computed += len(step.tokens)
            return Runner.submit(executor, step)

        executor.submit = submit


def test_rows_compute_a_shared_prefix_once_in_the_draft_model_too(target):
    timed = Timed(target)
    generate(timed.engine, requests([200], n=8, max_tokens=6))
    assert 200 < timed.computed < 400


def test_a_long_prompt_does_not_stop_the_drafts_of_its_own_row(target):
    timed = Timed(target)
    generate(timed.engine, requests([190], max_tokens=60))
    assert timed.engine.stats.accepted_tokens > 30


def test_prompts_whose_answers_are_too_short_to_repay_them_are_mostly_left_alone(target):
    timed = Timed(target)
    for job in requests([240] * 12, max_tokens=5):
        generate(timed.engine, [job])
    assert 240 < timed.computed < 3 * 240


def test_full_steps_get_no_drafts_and_the_last_long_row_does(target):
    timed = Timed(target)
    *short, long = requests([100] * 21, max_tokens=10)
    long = dataclasses.replace(long, params=dataclasses.replace(long.params, max_tokens=80))
    generate(timed.engine, [long, *short])
    assert timed.computed < 300 and timed.engine.stats.accepted_tokens > 30


def test_its_weights_and_cache_come_out_of_the_memory_for_the_engine(target, monkeypatch):
    total = 2**28
    monkeypatch.setattr("engine.execution.memory.usable_memory", lambda: total)
    monkeypatch.setattr("engine.speculation.model_loading.usable_memory", lambda: total)
    held = []

    class Measured(Runner):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            held.append(self.limits.weight_bytes + self.limits.num_slabs * self.limits.slab_bytes)

    monkeypatch.setattr("engine.execution.runner.Runner", Measured)
    monkeypatch.setattr("engine.speculation.model_loading.Runner", Measured)
    monkeypatch.setattr("engine.speculation.model_plan.MOST_SEQUENCES", {"cpu": 4096})
    load(target, speculation=str(target), kv_cache_gib=None, memory_fraction=0.5, max_num_seqs=4096)
    assert len(held) == 2 and sum(held) == pytest.approx(total / 2, rel=0.001)


def test_a_recurrent_model_neither_drafts_nor_takes_drafts(target, tmp_path):
    hybrid = save_model(tmp_path, "qwen3_5_text")
    for model, draft in [(target, hybrid), (hybrid, target)]:
        with pytest.raises(EngineError, match=f"{hybrid} has a recurrent state"):
            Engine.load(EngineConfig(str(model), tuning=Tuning(speculation=str(draft))))
