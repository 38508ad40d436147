"""Checks of the whole engine, on a small model with random weights."""

import contextlib
import dataclasses
import functools
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from engine.config import EngineConfig
from engine.core import Engine
from engine.request import Output, Request, SamplingParams
from engine.scheduling.sequence import Sequence
from engine.speculation.costs import Costs
from engine.speculation.drafter import Draft
from engine.speculation.speculator import Speculation

MODEL = {
    "model_type": "qwen3_moe",
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 1024,
    "use_sliding_window": True,
    "sliding_window": 100,
    "mlp_only_layers": [0],
    "num_experts": 6,
    "num_experts_per_tok": 6,  # all, since rounding could change which ones are best
    "moe_intermediate_size": 64,
}
SETTINGS = [
    SamplingParams(max_tokens=20),
    SamplingParams(max_tokens=9, temperature=1, n=3, top_p=0.9, logprobs=2),
    SamplingParams(max_tokens=30, temperature=0.7, top_k=50, stop_token_ids=tuple(range(200))),
    SamplingParams(max_tokens=5, temperature=1, frequency_penalty=0.5),
]


class KnownAnswers:
    """Drafts up to three right tokens, and then token 0, which is nearly always wrong."""

    def __init__(self, answers: dict[Any, list[Output]]) -> None:
        self._answers = answers

    def draft(self, sequences: list[Sequence], most: list[int]) -> list[Draft]:
        return list(map(self._draft, sequences, most))

    def forget(self, sequence: Sequence) -> None:
        pass

    def _draft(self, sequence: Sequence, most: int) -> Draft:
        done = len(sequence.tokens) - sequence.prompt_length
        ahead = self._answers[sequence.request.id, sequence.sample][done : done + 3]
        tokens = [*(output.token for output in ahead), 0][:most]
        return Draft(tokens, ["known"] * len(tokens))


class StepChecks:
    def __init__(self, folder: Path, config: EngineConfig) -> None:
        (folder / "config.json").write_text(json.dumps(MODEL))
        tuning = dataclasses.replace(
            config.tuning, kv_cache_gib=0.25, max_num_seqs=64, speculation="off"
        )
        self._config = dataclasses.replace(
            config, model=str(folder), tuning=tuning, random_weights=True, steps_in_flight=2
        )
        chance = random.Random(0)
        text = chance.choices(range(4096), k=300)
        self._requests = [
            Request(i, text[: i // 10 * 100] + chance.sample(text, 1 + 3 * i), params, (i,))
            for i, params in enumerate(SETTINGS * 10)
        ]

    def all(self) -> Iterator[tuple[str, Callable[[], None]]]:
        same = functools.partial(functools.partial, self._same)
        if self._config.device == "cuda":  # first, or the others would have compiled everything
            yield "engine: no wait and no compile after warm-up", self._never_waits
        yield "engine: against the reference", self._near_reference
        yield "engine: batch against alone", same(max_num_seqs=1, prefix_cache=False)
        yield "engine: whole prompts against chunks", same(max_num_batched_tokens=45)
        yield "engine: overlap on against off", same(steps_in_flight=1)
        yield "engine: drafts against none", self._same_with_drafts
        if self._config.device == "cuda":
            yield "engine: graph against eager", same(graphs=False)
            yield "engine: fast mode", functools.partial(self._near_reference, reproducible=False)

    @functools.cached_property
    def _expected(self) -> dict[Any, list[Output]]:
        return self._generate(self._load())

    def _load(self, **changes: Any) -> Engine:
        own = {name: changes.pop(name) for name in vars(self._config) if name in changes}
        tuning = dataclasses.replace(self._config.tuning, **changes)
        return Engine.load(dataclasses.replace(self._config, tuning=tuning, **own))

    def _generate(self, engine: Engine) -> dict[Any, list[Output]]:
        found: dict[Any, list[Output]] = {}
        for output in engine.generate(self._requests):
            assert output.finish != "error", f"request {output.request_id} has non-finite logits"
            found.setdefault((output.request_id, output.sample), []).append(output)
        return found

    def _same(self, **changes: Any) -> None:
        self._compare(self._generate(self._load(**changes)))

    def _same_with_drafts(self) -> None:
        engine = Engine(self._load().executor, Speculation(KnownAnswers(self._expected), Costs()))
        self._compare(self._generate(engine))
        assert engine.stats.accepted_tokens, "no draft token was accepted"

    def _compare(self, found: dict[Any, list[Output]]) -> None:
        wrong = [key for key, outputs in self._expected.items() if found[key] != outputs]
        assert not wrong, f"{len(wrong)} of {len(found)} samples differ, such as {wrong[0]}"

    def _near_reference(self, **changes: Any) -> None:
        """Up to each sample's first other token: rounding makes them part ways sooner or later."""
        found = self._generate(self._load(**changes))
        expected = self._generate(self._load(kernels="reference", dtype="float32"))
        errors = []
        for key, outputs in expected.items():
            for ours, theirs in zip(found[key], outputs, strict=False):
                if ours.token != theirs.token:
                    break
                errors.append(abs(ours.logprob - theirs.logprob))
        assert len(errors) >= len(expected) // 2, f"only {len(errors)} tokens agree"
        limit = 1e-3 if self._config.dtype == "float32" else 0.15
        assert max(errors) < limit, f"log-probabilities differ by up to {max(errors):.3g}"

    def _never_waits(self) -> None:
        engine = self._load()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with compiles() as names:
                self._generate(engine)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not names, f"compiled after warm-up: {names}"


@contextlib.contextmanager
def compiles() -> Iterator[list[str]]:
    """The names of the Triton kernels compiled meanwhile."""
    from triton import knobs

    names: list[str] = []
    before = knobs.runtime.jit_post_compile_hook
    knobs.runtime.jit_post_compile_hook = lambda **event: names.append(event["fn"].name)
    try:
        yield names
    finally:
        knobs.runtime.jit_post_compile_hook = before
