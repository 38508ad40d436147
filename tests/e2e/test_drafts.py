"""Drafts change no bit with real weights, or over several ranks."""

from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from engine import Engine, Request, SamplingParams
from engine.execution.runner import Runner
from engine.speculation.choice import choose_speculation
from engine.speculation.ngrams import NgramDrafter
from tests.support.drafters import verifying_all
from tests.support.engines import generate, load
from tests.support.jobs import summary
from tests.support.tiny import SMOL

PASSAGE = "The ferry leaves the north pier at seven, and it reaches the island well before noon."


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_real_model_copies_in_fewer_steps_and_to_the_same_bits(dtype):
    chat = [{"role": "user", "content": f"Repeat the following text exactly:\n\n{PASSAGE}"}]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    greedy = SamplingParams(max_tokens=20, logprobs=3)
    sampled = replace(greedy, temperature=0.7, top_p=0.95, n=2, presence_penalty=0.2)
    plain = load(SMOL, dtype, kv_cache_gib=0.1)
    drafting = Engine(plain.executor, choose_speculation("ngram", plain.executor))

    for params in (greedy, sampled):
        jobs = [Request(0, prompt, params)]
        assert generate(drafting, jobs) == generate(plain, jobs)
    assert drafting.stats.accepted_tokens > 15 and drafting.stats.steps < plain.stats.steps


def verifies_all(config):
    return verifying_all(Runner(config), NgramDrafter())


@pytest.mark.slow
@pytest.mark.parametrize("layout", [["tp=2"], ["pp=2"], ["tp=2", "pp=2"]], ids=" ".join)
def test_ranks_verify_drafts_to_the_same_bits(run, layout):
    job = [*layout, "limit=6", "sampling.max_tokens=40", "sampling.temperature=1", "sampling.n=2"]
    # With so few tokens to choose from, some drafts are right and some are wrong.
    job += ["sampling.logit_bias={20:30,21:30}", "sampling.frequency_penalty=0.1"]
    job += ["sampling.logprobs=2", "engine.kv_cache_gib=0.0002"]
    drafted = run(*job, engine=verifies_all)
    assert pq.read_table(drafted) == pq.read_table(run(*job, "engine.speculation=off"))
    assert 0 < summary(drafted)["accepted_tokens"] < summary(drafted)["drafted_tokens"]
