"""The whole engine on small random models, with Transformers as the reference."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from engine import Checkpoint, EngineError, Request, SamplingParams
from engine.execution import inputs
from engine.execution.block_tables import GroupInputs
from engine.execution.graphs import Graphs
from engine.execution.memory import DEFAULTS, IDLE_BYTES
from engine.kernels.cpu import library
from tests.support import doubles
from tests.support.engines import (
    BOTH,
    assert_matches_transformers,
    edit_weights,
    generate,
    load,
    poison_new_blocks,
    requests,
)
from tests.support.tiny import (
    VOCAB_SIZE,
    edit_json,
    load_reference,
    reference_logits,
)


@pytest.mark.parametrize(("tied", "stored"), [(True, True), (True, False), (False, True)])
def test_the_head_is_loaded_or_tied(copy, tied, stored):
    edit_json(copy / "config.json", tie_word_embeddings=tied)
    if not stored:
        edit_weights(copy, lambda tensors: tensors.pop("lm_head.weight"))
    assert_matches_transformers(copy)


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_missing_tensor_is_named(copy, name):
    edit_weights(copy, lambda tensors: tensors.pop(name))
    with pytest.raises(EngineError, match=name):
        load(copy)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_block_edges_reuse_and_preemption_change_no_bit(tiny, dtype):
    distinct = requests([7, 8, 9, 16, 17], n=2, max_tokens=24, top_p=0.9, logprobs=2)
    distinct += requests([20], frequency_penalty=0.5)
    jobs = [Request(i, r.prompt, r.params, (i,)) for i, r in enumerate(distinct * 10)]
    alone = load(tiny, dtype, max_num_seqs=1, max_num_batched_tokens=3, prefix_cache=False)
    expected = generate(alone, jobs)
    for steps_in_flight in (1, 2, 3):
        blocks = 96 // alone.limits.block_size
        size = blocks * alone.limits.slab_bytes / 2**30
        engine = load(tiny, dtype, steps_in_flight, kv_cache_gib=size)
        assert generate(engine, jobs) == expected
        assert engine.stats.preemptions > 0
        assert engine.scheduler.caches.slabs.free == blocks
    roomy = load(tiny, dtype)
    assert generate(roomy, jobs) == expected
    assert roomy.stats.computed_prompt_tokens < alone.stats.computed_prompt_tokens


def test_a_graph_finds_each_input_and_padding_after_it():
    def sizes(tokens):
        groups = [GroupInputs(tokens, [3, 2]), GroupInputs(tokens, [1])]
        return inputs.Inputs(tokens, tokens, 2, groups)

    def arrays(tokens):
        values = itertools.count(1)
        return sizes(tokens).map(lambda size: np.fromiter(values, int, size))

    cuda = SimpleNamespace(capture=lambda forward: (lambda: None, forward()))
    bounds = doubles.limits(max_num_batched_tokens=4, max_num_seqs=2)
    graphs = Graphs(cuda, bounds, inputs.unpack, sizes, torch.device("cpu"))
    assert graphs.fits(arrays(4)) and not graphs.fits(arrays(5))
    graphs.run(arrays(4))
    assert graphs.run(arrays(3)).map(torch.Tensor.tolist) == inputs.Inputs(
        input_ids=[1, 2, 3, 0],
        positions=[4, 5, 6, -1],
        logits_indices=[7, 8],
        groups=[
            GroupInputs([9, 10, 11, 0], [[12, 13, 14], [15, 16]]),
            GroupInputs([17, 18, 19, 0], [[20]]),
        ],
    )


def test_the_cache_is_still_counted_in_blocks(tiny):
    engine = load(tiny, kv_cache_gib=2**-10)
    limits = engine.limits
    caches = engine.executor.forward.memory.caches
    assert limits.num_blocks == 2**20 // limits.block_bytes
    assert caches[0].nbytes == limits.num_blocks * limits.block_bytes  # all layers share it
    assert limits.block_bytes == sum(cache[0].nbytes for cache in caches)
    assert limits.max_idle_blocks == IDLE_BYTES // limits.block_bytes
    generate(engine, requests([2 * limits.block_size + 1], max_tokens=1))
    assert engine.stats.peak_blocks == 3


@BOTH
def test_stale_cache_memory_is_never_read(tiny, kernels):
    jobs = requests([*range(1, 10)] * 3)
    clean, dirty = (load(tiny, kernels=kernels, max_num_seqs=9) for _ in range(2))
    for cache in clean.executor.forward.memory.caches:
        cache.zero_()
    poison_new_blocks(dirty)
    assert generate(dirty, jobs) == generate(clean, jobs)


def test_overflow_in_float16_is_an_error_and_not_token_zero(copy):
    edit_weights(copy, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].mul_(3e4))
    jobs = requests([5], temperature=0)
    assert generate(load(copy, "float16", kernels="reference"), jobs)[0, 0][-1].finish == "error"
    assert generate(load(copy, "float32", kernels="reference"), jobs)[0, 0][-1].finish == "length"


@BOTH
def test_a_broken_row_leaves_its_neighbours_intact(tiny, copy, kernels):
    edit_weights(copy, lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(torch.nan))
    params = SamplingParams(max_tokens=1, temperature=1)
    jobs = [Request(last, [8] * 33 + [last], params) for last in range(9, 17)]
    found, expected = (generate(load(folder, kernels=kernels), jobs) for folder in (copy, tiny))
    assert found.pop((9, 0))[0].finish == "error"
    assert found == {key: outputs for key, outputs in expected.items() if key != (9, 0)}


@BOTH
def test_penalties_steer_the_choice_but_logprobs_stay_raw(tiny, kernels):
    penalties = {"repetition_penalty": 1.3, "presence_penalty": -2.0, "frequency_penalty": 0.4}
    (job,) = requests([60], temperature=0, max_tokens=40, logprobs=3, **penalties)
    outputs = generate(load(tiny, kernels=kernels, steps_in_flight=2), [job])[0, 0]
    tokens = [output.token for output in outputs]
    assert len(set(tokens)) < len(tokens)
    for position, logits in enumerate(reference_logits(load_reference(tiny), job.prompt, tokens)):
        raw, best = logits.log_softmax(-1), logits.topk(3).indices.tolist()
        for token in {*job.prompt, *tokens[:position]}:
            logits[token] *= 1 / 1.3 if logits[token] > 0 else 1.3
        for token in set(tokens[:position]):
            logits[token] -= -2.0 + 0.4 * tokens[:position].count(token)
        output = outputs[position]
        assert output.token == logits.argmax()
        assert output.logprob == pytest.approx(raw[output.token].item(), abs=1e-4)
        assert output.top_logprobs == [(t, pytest.approx(raw[t].item(), abs=1e-4)) for t in best]


def test_min_tokens_holds_stop_tokens_back(tiny):
    stops = tuple(range(1, VOCAB_SIZE))
    outputs = generate(load(tiny), requests([5], min_tokens=4, stop_token_ids=stops))[0, 0]
    assert [output.token for output in outputs[:4]] == [0] * 4
    assert (len(outputs), outputs[-1].finish) == (5, "stop")


def test_logits_in_slices_change_nothing(tiny, monkeypatch):
    jobs = requests(range(1, 12), logprobs=1, presence_penalty=1)
    expected = generate(load(tiny), jobs)
    monkeypatch.setitem(DEFAULTS, "cpu", DEFAULTS["cpu"]._replace(logits=3 * VOCAB_SIZE))
    assert generate(load(tiny), jobs) == expected


def test_without_the_compiled_kernels_the_reference_runs_and_says_so(tiny, monkeypatch, caplog):
    monkeypatch.setattr(library, "usable_builds", list)
    assert not load(tiny).numerics.reproducible
    assert "install g++" in caplog.text
    with pytest.raises(EngineError, match="not built"):
        load(tiny, kernels="cpu")


@pytest.mark.parametrize(("capability", "dtype"), [((8, 0), "bfloat16"), ((7, 5), "float16")])
def test_auto_is_16_bit_on_a_gpu(tiny, monkeypatch, caplog, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert Checkpoint(str(tiny)).resolve_dtype("auto", "cuda:0") == dtype
    assert ("lacks bfloat16" in caplog.text) == (dtype == "float16")


@pytest.mark.e2e
def test_importing_the_engine_does_not_import_torch():
    code = "import sys, engine, pipeline.run; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
