"""The engine: add requests, step, abort. It owns the steps in flight."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from engine.config import EngineConfig, Limits
from engine.request import Output, Request, StepTokens
from engine.scheduling.decodes import Recipients
from engine.scheduling.results import NO_TOKENS, take_results
from engine.scheduling.scheduler import Scheduler, Stats
from engine.scheduling.sequence import Sequence, Target, make_sequences
from engine.speculation.choice import choose_speculation
from engine.speculation.speculator import Accept, Speculation, Speculator
from engine.step import Executor, Sampled


class InFlight(NamedTuple):
    recipients: Recipients
    scored: list[tuple[Sequence, Target]]
    wait: Callable[[], Sampled]
    accept: Accept | None  # if the engine speculates
    has_drafts: bool


class Engine:
    def __init__(self, executor: Executor, speculation: Speculation | None = None) -> None:
        self.executor = executor
        self.limits = executor.limits
        self.numerics = executor.numerics
        self.scheduler = Scheduler(self.limits)
        self._speculator = Speculator(self.scheduler, speculation) if speculation else None
        self._unfinished: dict[tuple[Hashable, int], Sequence] = {}
        self._in_flight: deque[InFlight] = deque()
        self._salts = itertools.count(1)

    @classmethod
    def load(cls, config: EngineConfig, on_phase: Callable[[str], None] | None = None) -> "Engine":
        """`on_phase` hears "compiling" and "loading" as each begins."""
        from engine.execution.runner import Runner  # the first import of torch
        from engine.speculation.model_loading import load_draft_model

        draft_model = None
        if config.tuning.draft_model:
            draft_model, config = load_draft_model(config, on_phase)
        runner = Runner(config, on_phase=on_phase)
        setting = config.speculation
        if setting == "auto" and not config.tuning.reproducible:  # a CPU's numerics do not say so
            setting = "off"
        return cls(runner, choose_speculation(setting, runner, draft_model))

    @staticmethod
    def follow(config: EngineConfig, loaded: Callable[[Executor], object] = id) -> None:
        """Runs a rank other than 0, until that one ends and this raises RankLost."""
        from engine.execution.runner import Runner

        runner = Runner(config)
        loaded(runner)
        runner.follow()

    @property
    def stats(self) -> Stats:
        return self.scheduler.stats

    @property
    def unfinished(self) -> int:
        """Samples that are running or waiting."""
        return len(self._unfinished)

    def add(self, request: Request) -> None:
        if self.limits.pools:
            request = _as_pooled(request, self.limits)
        _check(request, self.limits)
        if any((request.id, sample) in self._unfinished for sample in request.samples):
            raise ValueError(f"Request {request.id!r} is already running")
        # With the prefix cache off, a salt of its own leaves a request sharing only with itself.
        salt = b"" if self.limits.prefix_cache else next(self._salts).to_bytes(8)
        self.scheduler.expect([request])
        for sequence in make_sequences(request, self.limits, salt):
            for sample in sequence.samples:
                self._unfinished[request.id, sample] = sequence
            self.scheduler.waiting.append(sequence)

    def expect(self, requests: Iterable[Request]) -> None:
        """Tells of requests that are yet to be added, so that prefixes are kept for them.

        Only a model with a window or a recurrent state needs this, and others do not iterate.
        """
        self.scheduler.expect(requests)

    def abort(self, request_id: Hashable, sample: int) -> None:
        """Drops a sample, with any of its tokens in flight. It may have finished already."""
        if (request_id, sample) in self._unfinished:
            self._retire(request_id, sample)

    def reset(self) -> None:
        """Drops every sample, and counts from zero. Cached prefixes stay."""
        for request_id, sample in list(self._unfinished):
            self._retire(request_id, sample)
        while self._in_flight:
            self._collect()
        self.scheduler.reset()

    def step(self, more: Iterable[Request] = ()) -> list[Output]:
        """Starts a step, and returns the oldest one's tokens once enough are in flight.

        It adds requests from `more` only while it has room, so the caller can reorder the rest.
        One that `add` refuses raises here, and the others are unharmed.
        """
        return self.step_tokens(more).outputs()

    def step_tokens(self, more: Iterable[Request] = ()) -> StepTokens:
        """As `step`, without an object for each token."""
        if self._can_start():  # a refusal can leave the most in flight
            started = self._start(iter(more))
            if started and self._can_start():
                return NO_TOKENS
        if self._in_flight:
            return self._collect()
        if self._unfinished:
            raise RuntimeError("The scheduler has unfinished work but can make no progress")
        return NO_TOKENS

    def generate(self, requests: Iterable[Request]) -> Iterator[Output]:
        """Runs requests to their end."""
        for request in requests:
            self.add(request)
        while self._unfinished:
            yield from self.step()

    def _can_start(self) -> bool:
        """Whether another step may join those in flight."""
        # A sequence with a draft cannot go on until it is verified, and a step without it would
        # read the weights for too few. With stages, a sequence always sits out like that.
        speculator = self._speculator
        overlaps = self._in_flight and self.limits.stages == 1
        if speculator and overlaps and self._in_flight[-1].has_drafts:
            return False
        if speculator and overlaps and speculator.needs_idle_device:
            return False
        return len(self._in_flight) < self.limits.steps_in_flight

    def _start(self, more: Iterator[Request]) -> bool:
        """Submits a step, if there is work for one."""
        builder = self.scheduler.schedule_running()
        accept = self._speculator.add_drafts(builder) if self._speculator else None
        try:
            while self.scheduler.schedule_waiting(builder):
                request = next(more, None)
                if request is None:
                    break
                self.add(request)
        finally:  # after a refusal too, since what is scheduled by then must run
            self.scheduler.end_step(builder)
            if not builder.step.empty:
                wait = self.executor.submit(builder.step)
                has_drafts = bool(builder.step.draft_chunks)
                self._in_flight.append(
                    InFlight(builder.recipients(), builder.scored, wait, accept, has_drafts)
                )
        return not builder.step.empty

    def _collect(self) -> StepTokens:
        recipients, scored, wait, accept, _ = self._in_flight.popleft()
        sampled = wait()
        if accept:
            recipients, sampled = accept(recipients, sampled)
        results = take_results(recipients, scored, sampled)
        if sampled.vectors is not None:
            owners = ((sequence.request.id, target.sample) for sequence, target in scored)
            by_owner = dict(zip(owners, sampled.vectors, strict=True))
            kept = zip(results.request_ids, results.samples.tolist(), strict=True)
            results = results._replace(vectors=[by_owner[owner] for owner in kept])
        for entry in results.finishes.nonzero()[0]:
            self._retire(results.request_ids[entry], int(results.samples[entry]))
        return results

    def _retire(self, request_id: Hashable, sample: int) -> None:
        sequence = self._unfinished.pop((request_id, sample))
        sequence.samples.remove(sample)
        if not sequence.samples:
            self.scheduler.finish(sequence)


def _as_pooled(request: Request, limits: Limits) -> Request:
    """To the scheduler, pooling is scoring one token: the prompt runs, and one result comes."""
    one_token = dict.fromkeys(request.sampled or [0], (0,))
    return dataclasses.replace(request, continuations=one_token, indivisible=limits.whole_prompts)


def _check(request: Request, limits: Limits) -> None:
    """Refuses what the kernels could not take."""
    prompt = request.prompt
    continuations = request.continuations or {}
    # Generating needs room for one token. A continuation's last is only predicted, and needs none.
    after_prompt = max(map(len, continuations.values())) - 1 if continuations else 1
    longest = limits.max_model_len - after_prompt
    if not 0 < len(prompt) <= longest:
        raise ValueError(f"A prompt has 1 to {longest} tokens: {len(prompt)}")
    room = min(request.params.max_tokens or longest, limits.max_model_len - len(prompt))
    for sample, done in request.samples.items():
        if len(done) >= (len(continuations[sample]) if continuations else room):
            raise ValueError("A sample must have room for another token")

    lists = (
        prompt,
        request.params.stop_token_ids,
        [token for token, _ in request.params.logit_bias],
        *request.samples.values(),
        *continuations.values(),
    )
    if any(len(ids) and (min(ids) < 0 or max(ids) >= limits.vocab_size) for ids in lists):
        raise ValueError(f"Token ids lie between 0 and {limits.vocab_size - 1}")
    if request.images and not limits.sees_images:
        raise ValueError("This model takes no images, or was loaded without images=True")
    if any(not 0 <= start <= len(prompt) - image.tokens for start, image in request.images):
        raise ValueError("An image's tokens must lie within the prompt")
