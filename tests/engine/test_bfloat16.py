"""The whole engine in bfloat16 on a CPU, and on AMX where this machine has it."""

from pathlib import Path

import pytest
import torch

from engine import EngineError, Request, SamplingParams, has_amx
from engine.kernels import select_kernels
from engine.kernels.cpu import library
from tests.support.engines import edit_weights, generate, load, poison_new_blocks, requests
from tests.support.tiny import MODELS, largest_error, load_reference, reference_logits, save_model

FLAGS = Path("/proc/cpuinfo").read_text().split()
FASTEST = "amx" if library.enable_amx() else "cpu"
EACH = pytest.mark.parametrize("kernels", sorted({"cpu", FASTEST}))


def test_amx_runs_only_when_it_is_named(tiny):
    build = library.BFLOAT16_BUILD if "avx512_bf16" in FLAGS else library.usable_builds()[0]
    assert load(tiny, "bfloat16").numerics.device == library.instruction_set(build)
    assert has_amx() == library.enable_amx() == ("amx_bf16" in FLAGS)
    if has_amx():
        assert load(tiny, "bfloat16", kernels="amx").numerics.device == "amx"


def test_amx_says_why_it_cannot_run(monkeypatch):
    with pytest.raises(EngineError, match="set dtype=bfloat16"):
        select_kernels("amx", "cpu", "float32")
    with pytest.raises(EngineError, match="need device=cpu"):
        select_kernels("amx", "cuda", "bfloat16")
    monkeypatch.setattr(library, "AMX_BUILD", "baseline")  # which is built, and enables nothing
    with pytest.raises(EngineError, match="needs a Xeon with AMX"):
        select_kernels("amx", "cpu", "bfloat16")
    monkeypatch.setattr(library, "AMX_BUILD", "absent")
    with pytest.raises(EngineError, match="not built"):
        select_kernels("amx", "cpu", "bfloat16")


@EACH
def test_it_is_as_close_as_transformers_in_bfloat16(tiny, kernels):
    engine = load(tiny, "bfloat16", kernels=kernels)
    jobs = requests([1, 8, 33, 100], max_tokens=24)
    found, ours, theirs = generate(engine, jobs), [], []
    exact, rounded = load_reference(tiny), load_reference(tiny).bfloat16()
    for job in jobs:
        tokens, logprobs = zip(*[(o.token, o.logprob) for o in found[job.id, 0]], strict=True)
        logits = reference_logits(rounded, job.prompt, tokens).float()
        their_logprobs = logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()
        ours.append(largest_error(exact, job.prompt, tokens, logprobs))
        theirs.append(largest_error(exact, job.prompt, tokens, their_logprobs))
    assert 0 < sum(ours) <= sum(theirs)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_keeps_its_bits(tmp_path, name):
    model = save_model(tmp_path, name)
    jobs = requests([3, 41, 100], max_tokens=4)
    together = load(model, "bfloat16", kernels=FASTEST)
    alone = load(model, "bfloat16", kernels=FASTEST, max_num_seqs=1, max_num_batched_tokens=7)
    assert generate(together, jobs) == generate(alone, jobs)


@EACH
def test_stale_cache_memory_is_never_read(tiny, kernels):
    jobs = requests([1, 2, 31, 32, 33, 63, 64, 65])
    clean, dirty = (load(tiny, "bfloat16", kernels=kernels) for _ in range(2))
    poison_new_blocks(dirty)
    assert generate(dirty, jobs) == generate(clean, jobs)


@EACH
def test_a_broken_token_leaves_the_prefix_before_it_intact(tiny, copy, kernels):
    edit_weights(copy, lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(torch.nan))
    params = SamplingParams(max_tokens=1, temperature=1)
    jobs = [Request(last, [8] * 33 + [last], params) for last in (9, 10)]
    found, expected = (
        generate(load(folder, "bfloat16", kernels=kernels), jobs) for folder in (copy, tiny)
    )
    assert found[9, 0][0].finish == "error"
    assert found[10, 0] == expected[10, 0]
