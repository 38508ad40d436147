"""Speculation: where drafts come from, how many are verified, and that they change no bit."""

import functools
import random
from dataclasses import replace

import pytest
import torch

from engine import (
    AfterThought,
    Engine,
    EngineError,
    GrammarCompiler,
    Request,
    SamplingParams,
    Thought,
    Vocabulary,
)
from engine.caches import CacheGroup
from engine.execution.memory import DEFAULTS
from engine.scheduling.sequence import make_sequences
from engine.speculation.choice import choose_speculation
from engine.speculation.costs import MeasuredCosts
from engine.speculation.drafter import NO_DRAFT, Draft
from engine.speculation.forced import ForcedDrafter
from engine.speculation.model_costs import ModelCosts
from engine.speculation.ngrams import NgramDrafter
from engine.speculation.speculator import Speculation
from tests.support.doubles import FULL, NUMERICS, STATE, PagedExecutor, Script, limits
from tests.support.drafters import Oracle, assert_drafts_change_nothing
from tests.support.engines import cache_gib, edit_weights, generate, load, requests
from tests.support.multimodal import image_requests, picture, save_multimodal
from tests.support.tiny import EOS, VOCAB_SIZE, byte_tokenizer, save_model

THINK, END_THINK = 5, 6


def sequences_of(prompt, *completions, guide=None):
    request = Request(0, prompt, sampled=dict(enumerate(completions)), guide=guide)
    return make_sequences(request, limits(), salt=b"")


@pytest.mark.parametrize(
    ("prompt", "completions", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 7], [[2]], [3, 4, 5, 6]),
        ([1, 2, 3], [[4]], []),
        ([1, 2, 3, 4, 5, 6, 9, 2, 7], [[1, 2]], [3, 4, 5, 6]),  # the longest match
        ([2, 3, 2, 4, 5, 6, 7], [[2]], [4, 5, 6, 7]),  # the latest
        ([9], [[1, 2, 3, 1]], [2, 3, 1, 2]),  # a loop
        ([256, 0, 5], [[1]], []),  # the bytes of 1 lie across two tokens
        ([1, 7, 8, 9, 256, 0, 5], [[1]], [7, 8, 9, 256]),
        ([2, 9], [[1, 2], [7, 1, 2, 3, 4]], [3, 4]),  # a sibling's match is longer
        ([2, 9], [[1, 2], [7, 1, 2]], [9, 1, 2, 9]),  # but nothing follows it yet
    ],
)
def test_ngrams_draft_what_followed_the_longest_match(prompt, completions, expected):
    (draft,) = NgramDrafter().draft(sequences_of(prompt, *completions)[:1], [4])
    assert draft.tokens == expected
    assert len(draft.evidence) == len(expected)


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer(add_bos=False)


@pytest.fixture(scope="module")
def grammar(tokenizer):
    from llguidance import LLMatcher

    compiler = GrammarCompiler(Vocabulary(tokenizer.backend_tokenizer.to_str(), VOCAB_SIZE, [EOS]))

    def grammar(regex, budget=None):
        answer = LLMatcher.grammar_from_regex(regex)
        if budget is None:
            return compiler.compile(answer)
        bridge = tuple(tokenizer.encode("\n\n"))
        thought = Thought(b"<think>", b"</think>", (THINK,), (END_THINK,), bridge, True, budget)
        return compiler.compile(AfterThought(thought, answer))

    return grammar


@pytest.mark.parametrize(
    ("prompt", "completion", "budget", "expected"),
    [
        ("?", "1", None, " is "),
        ("1 is 7.", "1", None, " is 7."),  # the n-gram goes on where the grammar leaves a choice
        ("1 or 7.", "1", None, " is "),
        ("?", "1 is 7", None, ""),
        ("?", "h", 2, ""),
        ("?", "hm", 2, "</think>\n\n"),
        ("?", "hm</think>\n", 2, "\n"),
        ("?", "hm</think>\n\n1", 2, " is "),
    ],
)
def test_a_grammar_drafts_what_it_forces(tokenizer, grammar, prompt, completion, budget, expected):
    guide = grammar("[0-9] is [0-9][.!]", budget)
    sequences = sequences_of(tokenizer.encode(prompt), tokenizer.encode(completion), guide=guide)
    (draft,) = ForcedDrafter(NgramDrafter()).draft(sequences, [6])
    assert tokenizer.decode(draft.tokens) == expected
    assert len(draft.evidence) == len(draft.tokens)


def steered_jobs(grammar):
    """A row for each thing that a draw can depend on."""
    stops = tuple(range(0, VOCAB_SIZE, 5))
    settings = [
        {"temperature": 0, "logprobs": 3},
        {"n": 3, "top_p": 0.9, "top_k": 50, "min_p": 0.01},
        {"repetition_penalty": 1.3, "presence_penalty": -2, "frequency_penalty": 0.4, "n": 2},
        {"logit_bias": ((9, 4.0), (11, -3.0)), "logprobs": 1},
        {"stop_token_ids": stops, "min_tokens": 9, "n": 3},
        {"stop_token_ids": stops, "n": 3},
        {"max_tokens": 2},
    ]
    jobs = [requests([5 + 3 * i], **{"max_tokens": 30} | own)[0] for i, own in enumerate(settings)]
    (guided,) = requests([9], max_tokens=40, stop_token_ids=(EOS,), frequency_penalty=0.5, n=2)
    jobs.append(replace(guided, guide=grammar("([a-z]{3} is [0-9], ){2}")))
    jobs.append(replace(guided, guide=grammar("[0-9]{9}!", budget=6)))
    jobs.append(replace(jobs[2], sampled={1: [7, 7, 8]}))  # as after a resume
    return [replace(job, id=index, seed=(index,)) for index, job in enumerate(jobs)]


@pytest.mark.parametrize(
    ("name", "dtype", "steps_in_flight"),
    [("llama", "float32", 1), ("gemma3_text", "bfloat16", 2), ("deepseek_v3", "float32", 3)],
)
def test_drafts_change_no_bit_whatever_steers_a_row(
    tmp_path, monkeypatch, grammar, name, dtype, steps_in_flight
):
    # So that a draft's logits come in several slices.
    monkeypatch.setitem(DEFAULTS, "cpu", DEFAULTS["cpu"]._replace(logits=16 * VOCAB_SIZE))
    model = save_model(tmp_path, name)
    plain = load(model, dtype)
    tight = load(model, dtype, steps_in_flight, kv_cache_gib=2 * cache_gib(plain, 64))
    engine = assert_drafts_change_nothing(plain, steered_jobs(grammar), tight.executor)
    assert engine.stats.preemptions > 0


def test_drafts_after_an_image_take_their_places_in_m_rope(tmp_path):
    saved = save_multimodal(tmp_path, "qwen3_vl")
    jobs = image_requests(saved, [["a", picture(20, 50), "b"], ["c"]], max_tokens=24)
    assert_drafts_change_nothing(load(tmp_path, more={"images": True}), jobs)


def test_a_draft_token_that_breaks_the_model_harms_nothing(copy):
    """Its keys and values stay in the block, behind the tokens that follow."""

    class Poisoner(NgramDrafter):
        def draft(self, sequences, most):
            return [Draft([9] * count, [object()] * count) for count in most]

    edit_weights(copy, lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(torch.nan))
    params = SamplingParams(max_tokens=20, temperature=1, logit_bias=((9, -100),))
    jobs = [Request(row, [10 + row] * 3, params, (row,)) for row in range(2)]
    for dtype in ("float32", "bfloat16"):
        plain = load(copy, dtype)
        engine = assert_drafts_change_nothing(plain, jobs, drafter=Poisoner(), accepts=False)
        assert engine.stats.drafted_tokens > 100


def test_a_broken_result_ends_its_sample_even_if_its_draft_goes_on():
    script = Script(tokens=(1,))
    script.limits = limits(steps_in_flight=1)
    script.requests = {}
    engine = Engine(script, choose_speculation("ngram", script))
    engine.add(Request(0, [1] * 9))
    engine.step()
    script.not_finite_rows = (0,)
    assert [output.finish for output in engine.step()] == ["error"]
    assert engine.stats.drafted_tokens > 0


@pytest.mark.parametrize(
    ("changes", "reproducible", "auto", "ngram"),
    [
        ({}, True, True, True),
        ({}, False, False, True),
        ({"cache_groups": (CacheGroup(FULL), CacheGroup(STATE))}, True, False, False),
        ({"cache_groups": ()}, True, False, False),
        ({"pools": True}, True, False, False),
    ],
)
def test_auto_drafts_only_where_no_bit_can_change(changes, reproducible, auto, ngram):
    executor = PagedExecutor(limits(**changes))
    executor.numerics = replace(NUMERICS, reproducible=reproducible)
    assert choose_speculation("off", executor) is None
    assert bool(choose_speculation("auto", executor)) == auto
    if ngram:
        assert choose_speculation("ngram", executor)
    else:
        with pytest.raises(EngineError, match="speculation=ngram needs"):
            choose_speculation("ngram", executor)


def test_auto_is_off_if_the_job_gives_up_equal_bits(tiny):
    assert load(tiny, speculation="auto")._speculator
    assert not load(tiny, speculation="auto", reproducible=False)._speculator


@pytest.mark.parametrize(("rows", "most_in_flight"), [(2, 0), (3, 1)])
def test_a_draft_model_has_the_device_to_itself_unless_there_are_too_many_rows(
    rows, most_in_flight
):
    speculation = Speculation(NgramDrafter(), ModelCosts(most_decodes=2, clock=lambda: 0.0))
    engine = Engine(PagedExecutor(limits(steps_in_flight=2)), speculation)
    for row in range(rows):
        engine.add(Request(row, [row]))
    for _ in range(5):
        engine.step()
        assert len(engine._in_flight) == most_in_flight


class Machine(Script):
    """Its clock moves only by what steps and drafts are said to take. Every answer is all ones."""

    def __init__(self, free_tokens, accuracy, draft_seconds, steps_in_flight):
        super().__init__(tokens=(1,))
        self.limits = limits(max_num_seqs=64, max_model_len=512, steps_in_flight=steps_in_flight)
        self.requests = {}
        self.now = 0.0
        self.free_tokens = free_tokens  # a step with fewer still takes as long
        self.draft_seconds = draft_seconds  # for one token of every row
        self.oracle = Oracle(lambda _: [1] * 512, accuracy, vocab_size=9)
        self.noise = random.Random(0)

    def submit(self, step):
        wait = super().submit(step)

        def timed_wait():
            seconds = 0.01 * max(1, len(step.tokens) / self.free_tokens)
            disturbed = self.noise.random() < 0.05
            self.now += seconds * (3 if disturbed else self.noise.uniform(0.97, 1.03))
            return wait()

        return timed_wait

    def draft(self, sequences, most):
        self.now += self.draft_seconds * max(most)
        return self.oracle.draft(sequences, most)

    def forget(self, sequence):
        self.oracle.forget(sequence)

    def seconds(self, rows, speculates):
        speculation = Speculation(self, MeasuredCosts(clock=lambda: self.now))
        engine = Engine(self, speculation if speculates else None)
        self.now = 0.0
        generate(engine, [Request(row, [1], SamplingParams(max_tokens=400)) for row in range(rows)])
        return self.now


class BlockingMachine(Machine):
    """Submitting drafts waits for all steps, as it does for rows with penalties."""

    def __init__(self, *settings):
        super().__init__(*settings)
        self.waits = []

    def submit(self, step):
        self.waits.append(functools.cache(super().submit(step)))
        if step.draft_chunks:
            for wait in self.waits[-self.limits.steps_in_flight :]:
                wait()
        return self.waits[-1]

    def draft(self, sequences, most):
        """Only now and then, so that each draft is submitted behind a plain step."""
        if len(self.waits) % 4:
            return [NO_DRAFT] * len(sequences)
        return super().draft(sequences, most)


def test_drafts_that_block_behind_a_step_in_flight_do_not_seem_free():
    plain, drafted = (BlockingMachine(1, 0.7, 0, 2).seconds(4, on) for on in (False, True))
    assert plain / drafted > 0.95


@pytest.mark.parametrize(
    ("rows", "free_tokens", "accuracy", "draft_seconds", "steps_in_flight", "least_speedup"),
    [
        (1, 8, 0.95, 0, 1, 3.5),
        (8, 128, 0.7, 0, 2, 1.6),
        (1, 8, 0.8, 0.002, 1, 1.3),  # as a draft model
        (1, 8, 0.0, 0, 1, 0.97),
        (1, 8, 0.5, 0.02, 1, 0.95),  # a drafter that is slower than the model
        (16, 4, 0.6, 0, 1, 0.97),  # no compute to spare
    ],
)
def test_measured_costs_gain_where_drafts_repay_and_lose_little_elsewhere(
    rows, free_tokens, accuracy, draft_seconds, steps_in_flight, least_speedup
):
    plain, drafted = (
        Machine(free_tokens, accuracy, draft_seconds, steps_in_flight).seconds(rows, speculates)
        for speculates in (False, True)
    )
    assert plain / drafted > least_speedup
