"""Loads an engine, runs requests on it, and compares it with Transformers."""

import dataclasses
import functools
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import Engine, EngineConfig, Request, SamplingParams, Tuning
from engine.caches import slabs_for
from engine.kernels.cpu import library
from tests.support.tiny import VOCAB_SIZE, largest_error, load_reference

BOTH = pytest.mark.parametrize("kernels", ["cpu", "reference"])
# The dtype and the build of each set of CPU kernels that this machine can run.
SETUPS = [("float32", build) for build in library.usable_builds()]
SETUPS += [("bfloat16", build) for build in library.usable_builds("bfloat16")[:1]]
SETUPS += [("bfloat16", library.AMX_BUILD)] if library.enable_amx() else []


def load(folder, dtype="auto", steps_in_flight=None, more=None, **tuning):
    """It has no drafts unless asked, since under `auto` the steps would depend on the clock."""
    tuning = Tuning(**{"kv_cache_gib": 0.01, "speculation": "off"} | tuning)
    config = EngineConfig(str(folder), dtype=dtype, tuning=tuning, steps_in_flight=steps_in_flight)
    return Engine.load(dataclasses.replace(config, **more or {}))


def cache_gib(engine, tokens):
    """The smallest cache that holds a row of this length."""
    limits = engine.limits
    slabs = slabs_for(limits.cache_groups, tokens, limits.block_size, longest=tokens)
    return slabs * limits.slab_bytes / 2**30


def poison_new_blocks(engine):
    """Fills each block with NaN as it is taken. There must be only one step in flight."""
    memory, specs = engine.executor.forward.memory, engine.executor.forward.model.cache_specs

    def take_poisoned(take, group, count):
        blocks = take(count)
        for spec, cache in zip(specs, memory.caches, strict=True):
            if spec == group.spec:
                cache[memory.rows(spec, np.array(blocks, int))] = torch.nan
        return blocks

    for kind, group in zip(engine.scheduler.caches.kinds, engine.limits.cache_groups, strict=True):
        kind.pool.take = functools.partial(take_poisoned, kind.pool.take, group)


def requests(lengths, **params):
    chance, params = (
        random.Random(0),
        SamplingParams(**{"max_tokens": 12, "temperature": 1} | params),
    )
    prompts = [chance.choices(range(VOCAB_SIZE), k=length) for length in lengths]
    return [Request(i, prompt, params, (i,)) for i, prompt in enumerate(prompts)]


def generate(engine, requests):
    found = defaultdict(list)
    for output in engine.generate(requests):
        found[output.request_id, output.sample].append(output)
    return found


def assert_matches_transformers(
    folder, kernels="cpu", reference=None, lengths=(1, 7, 8, 9, 100), chunk=23, within=1e-4, **more
):
    jobs, reference = requests(lengths), reference or load_reference(folder)
    found = generate(load(folder, more=more, kernels=kernels, max_num_batched_tokens=chunk), jobs)
    for job in jobs:
        tokens, logprobs = zip(*[(o.token, o.logprob) for o in found[job.id, 0]], strict=True)
        assert len(tokens) == 12
        assert largest_error(reference, job.prompt, tokens, logprobs) < within


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
