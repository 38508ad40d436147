"""Embeddings and classifiers' logits: against Transformers, and in any batch."""

import dataclasses

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from engine import (
    GIB,
    CacheTooSmall,
    Engine,
    EngineConfig,
    EngineError,
    MemoryEstimate,
    Pooling,
    Tuning,
    open_checkpoint,
)
from engine.execution.runner import Runner
from tests.support.doubles import FakeCuda
from tests.support.engines import BOTH, cache_gib, edit_weights, load, requests
from tests.support.pooled import (
    LABELS,
    hidden_states,
    save_pooled,
    save_sentence_files,
    write_json,
)
from tests.support.tiny import MODELS, edit_json

POOLS = {
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.amax(0),
    "cls": lambda x: x[0],
    "last": lambda x: x[-1],
}
# RoBERTa gives no position to padding, which is token 0.
JOBS = [
    dataclasses.replace(job, prompt=[token or 1 for token in job.prompt])
    for job in requests((1, 7, 8, 9, 100, 33, 128, 64))
]


def pooling(folder, task="embed", max_model_len=128, pooling=None, **tuning):
    more = {"task": task, "max_model_len": max_model_len, "pooling": pooling or Pooling()}
    return load(folder, more=more, **tuning)


def vectors(engine, jobs=JOBS):
    found = {output.request_id: output.vector for output in engine.generate(jobs)}
    return np.stack([found[job.id] for job in jobs])


def assert_close(found, expected):
    np.testing.assert_allclose(found, torch.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "kind", "kernels", "model_impl"),
    [
        ("bert", "mean", "reference", "native"),
        ("bert", "max", "cpu", "native"),
        ("xlm-roberta", "cls", "cpu", "native"),
        ("qwen3", "last", "cpu", "native"),
        ("mistral", "mean", "cpu", "native"),
        ("qwen3_5_text", "last", "cpu", "native"),
        ("mpnet", "mean", "cpu", "eager"),
    ],
)
def test_embeddings_match_transformers(tmp_path, family, kind, kernels, model_impl):
    model = save_pooled(tmp_path, family, **MODELS.get(family, {}))
    budget = 23 if kind == "last" else None
    engine = pooling(
        tmp_path, pooling=Pooling(kind), kernels=kernels, max_num_batched_tokens=budget
    )
    assert ("eager" in engine.numerics.kernels_version) == (model_impl == "eager")
    assert_close(vectors(engine), [POOLS[kind](hidden_states(model, j.prompt)) for j in JOBS])


@pytest.mark.parametrize("family", ["bert", "roberta", "llama", "gpt2", "electra"])
def test_classifiers_match_transformers(tmp_path, family):
    model = save_pooled(tmp_path, family, classifies=True, **LABELS)
    has_types = family in ("bert", "electra")
    jobs = JOBS
    if has_types:
        jobs = [dataclasses.replace(job, pair_start=len(job.prompt) // 2 + 1) for job in JOBS]

    def logits(job):
        ids = torch.tensor([job.prompt])
        types = {"token_type_ids": (torch.arange(ids.shape[1])[None] >= (job.pair_start or 0)) * 1}
        return model(ids, **types if has_types else {}).logits[0]

    assert_close(vectors(pooling(tmp_path, "classify"), jobs), list(map(logits, jobs)))


@pytest.mark.parametrize(
    ("family", "task", "usable"),
    [("mpnet", "embed", 30), ("camembert", "classify", 31), ("electra", "embed", 32)],
)
def test_the_context_is_what_an_offset_leaves_of_the_positions(tmp_path, family, task, usable):
    save_pooled(tmp_path, family, classifies=task == "classify", max_position_embeddings=32)
    longest = dataclasses.replace(JOBS[0], prompt=[5] * usable)
    for wanted in (None, 32):
        engine = pooling(tmp_path, task, max_model_len=wanted)
        assert engine.limits.max_model_len == usable
        assert np.isfinite(vectors(engine, [longest])).all()


def test_a_decoder_that_attends_both_ways_runs_its_own_code(tmp_path):
    settings = MODELS["gemma3_text"] | {"use_bidirectional_attention": True}
    model = save_pooled(tmp_path, "gemma3_text", **settings)
    assert_close(vectors(pooling(tmp_path)), [hidden_states(model, j.prompt).mean(0) for j in JOBS])


def test_qwens_reward_head(tmp_path):
    model = save_pooled(tmp_path, "qwen2")
    head = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    stored = {f"score.{name}": tensor for name, tensor in head.state_dict().items()}
    edit_weights(tmp_path, lambda tensors: tensors.update(stored))
    edit_json(tmp_path / "config.json", architectures=["Qwen2ForRewardModel"])
    expected = [head(hidden_states(model, job.prompt)[-1]).detach() for job in JOBS]
    assert_close(vectors(pooling(tmp_path, "classify")), expected)


@BOTH
def test_the_sentence_transformers_files_are_followed(tmp_path, kernels):
    model = save_pooled(tmp_path, "bert")
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    save_sentence_files(tmp_path, flags, "Dense", "Normalize", max_seq_length=200)
    write_json(tmp_path / "2_Dense/config.json", {"in_features": 64, "out_features": 10})
    dense = torch.nn.Linear(64, 10).requires_grad_(False)
    stored = {"linear.weight": dense.weight, "linear.bias": dense.bias}
    save_file(stored, tmp_path / "2_Dense/model.safetensors")
    engine = pooling(tmp_path, max_model_len=None, pooling=Pooling(dimensions=6), kernels=kernels)
    assert engine.limits.max_model_len == 200
    cut = [dense(hidden_states(model, job.prompt)[0]).tanh()[:6] for job in JOBS]
    assert_close(vectors(engine), [vector / vector.norm() for vector in cut])


@pytest.mark.parametrize(
    ("family", "task"), [("bert", "embed"), ("bert", "classify"), ("qwen3", "embed")]
)
def test_the_bits_are_the_same_in_any_batch_and_cache(tmp_path, family, task):
    save_pooled(tmp_path, family, classifies=task == "classify", **LABELS)
    settings = {"task": task, "pooling": Pooling(normalize=True)}
    engine = pooling(tmp_path, **settings)
    together = vectors(engine)
    alone = np.concatenate([vectors(engine, [job]) for job in JOBS])
    tight = {"max_num_batched_tokens": 128, "kv_cache_gib": cache_gib(engine, 136)}
    cramped = vectors(pooling(tmp_path, **settings, **tight), JOBS[::-1])[::-1]
    assert together.tobytes() == alone.tobytes() == cramped.tobytes()


@pytest.mark.parametrize(("kind", "shares"), [("last", True), ("mean", False)])
def test_prefixes_are_shared_only_for_the_last_token(tiny, kind, shares):
    prefix = JOBS[4].prompt[:64]
    jobs = [dataclasses.replace(job, prompt=prefix + job.prompt) for job in JOBS[:4]]
    engine = pooling(tiny, pooling=Pooling(kind))
    vectors(engine, jobs)
    saved = sum(len(job.prompt) for job in jobs) - engine.stats.computed_prompt_tokens
    assert saved == (3 * 64 if shares else 0)


def test_a_vector_that_is_not_finite_fails_only_its_request(tmp_path):
    save_pooled(tmp_path, "bert")
    table = "embeddings.word_embeddings.weight"
    edit_weights(tmp_path, lambda tensors: tensors[table][5].fill_(torch.nan))
    jobs = [dataclasses.replace(JOBS[n], prompt=[4, 4 + n, 4]) for n in range(3)]
    outputs = pooling(tmp_path, pooling=Pooling(normalize=True)).generate(jobs)
    assert [output.finish for output in outputs] == ["length", "error", "length"]


def test_what_cannot_work_is_refused_by_name(tmp_path):
    save_pooled(tmp_path, "bert")
    refusals = {
        "task=classify needs": {"task": "classify"},
        "max_num_batched_tokens=64 is below": {"max_num_batched_tokens": 64},
        "model_impl=transformers lacks it": {"model_impl": "transformers"},
        "dimensions=65 is more": {"pooling": Pooling(dimensions=65)},
        "prompt_name=query is none": {"pooling": Pooling(prompt_name="query")},
        "task=classify or task=embed": {"task": None},
    }
    for message, settings in refusals.items():
        with pytest.raises(EngineError, match=message):
            pooling(tmp_path, **settings)
    with pytest.raises(EngineError, match="tp=2 pp=1 cannot work: an encoder"):
        load(tmp_path, more={"task": "embed", "tp": 2})
    save_sentence_files(tmp_path, {"pooling_mode": "weightedmean"})
    with pytest.raises(EngineError, match="weightedmean, is not supported"):
        pooling(tmp_path)
    save_sentence_files(tmp_path, {"pooling_mode": "mean"}, "LSTM")
    with pytest.raises(EngineError, match="has Transformer, Pooling, LSTM"):
        pooling(tmp_path)


def test_a_whole_prompt_that_outgrows_a_windowed_cache_is_named(tmp_path):
    save_pooled(tmp_path, "mistral", sliding_window=8)
    engine = pooling(tmp_path, pooling=Pooling("mean"))
    one_window = cache_gib(engine, 128)
    engine = pooling(tmp_path, pooling=Pooling("mean"), kv_cache_gib=one_window)
    with pytest.raises(CacheTooSmall):
        vectors(engine, [JOBS[6]])


@pytest.mark.parametrize(("kind", "held"), [("mean", 64), ("last", 128)])
def test_a_window_saves_cache_only_if_prompts_are_computed_in_chunks(tmp_path, kind, held):
    save_pooled(tmp_path, "mistral", sliding_window=8)
    limits = pooling(tmp_path, pooling=Pooling(kind), kernels="reference").limits
    token_bytes = limits.slab_bytes / limits.block_size
    tuning = Tuning("reference", kv_cache_gib=64 * token_bytes / GIB)
    settings = {"task": "embed", "max_model_len": 128, "pooling": Pooling(kind), "tuning": tuning}
    config = EngineConfig(str(tmp_path), dtype="float32", **settings)
    estimated = MemoryEstimate(open_checkpoint(config), config, GIB).cache_tokens(tp=1, pp=1)
    for tokens in (estimated, Engine.load(config).limits.cache_tokens):
        assert min(tokens, 128) == held


def test_an_encoder_with_one_token_type_loads_on_a_gpu(tmp_path):
    model = save_pooled(tmp_path, "camembert", type_vocab_size=1)
    config = EngineConfig(str(tmp_path), task="embed", max_model_len=128)
    engine = Engine(Runner(config, FakeCuda()))
    assert_close(vectors(engine), [hidden_states(model, job.prompt).mean(0) for job in JOBS])
