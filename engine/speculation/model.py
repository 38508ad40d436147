"""Drafts from a small model, which follows each sequence in a cache of its own.

It draws with the target's settings and random numbers, so the two often agree even when sampling.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable

import numpy as np

from engine.scheduling.cache_manager import CacheManager
from engine.scheduling.sequence import Sequence, make_sequences
from engine.speculation.costs import DEEPEST
from engine.speculation.drafter import NO_DRAFT, Draft, count_right
from engine.speculation.model_costs import ModelCosts
from engine.step import Executor, NewRequest, Step

LEAST_PROBABILITY = 0.4  # a token below it is the last of its draft, since it is probably wrong
KINDS_OF_EVIDENCE = 5  # equal ranges of probability
MOST_LAG = 2 * DEEPEST  # tokens. A follower that lacks more has to catch up before it drafts


class Follower:
    """The draft model's copy of a sequence: the target's tokens, and then the last draft."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.draft = Draft([], [])
        self.end = 0  # the length at which the draft stops

    @property
    def drafting(self) -> bool:
        return len(self.sequence.tokens) < self.end

    @property
    def confirmed(self) -> int:
        return len(self.sequence.tokens) - len(self.draft.tokens)

    def restart(self, target: Sequence, end: int) -> None:
        """Takes the target's new tokens, and keeps what it has computed of those."""
        own = self.sequence
        confirmed = self.confirmed
        news = target.tokens[confirmed:]
        agreed = confirmed + count_right(self.draft.tokens, news)
        own.tokens[confirmed:] = news
        own.computed = min(own.computed, agreed, len(own.tokens) - 1)
        self.draft = Draft([], [])
        self.end = end

    def append(self, token: int, logprob: float) -> None:
        probability = math.exp(logprob) if math.isfinite(logprob) else 0
        kind = min(int(probability * KINDS_OF_EVIDENCE), KINDS_OF_EVIDENCE - 1)
        self.sequence.tokens.append(token)
        self.draft.tokens.append(token)
        self.draft.evidence.append(("model", kind))
        if probability < LEAST_PROBABILITY or token in self.sequence.stop_tokens:
            self.end = 0


class ModelDrafter:
    """A sequence costs nothing until its first draft. One that has no room here gets none."""

    def __init__(self, executor: Executor, clock: Callable[[], float] = time.perf_counter) -> None:
        self.executor = executor
        self._limits = executor.limits
        self.costs = ModelCosts(self._limits.max_num_seqs, clock)
        self._caches = CacheManager(self._limits)
        self._free_slots = list(range(self._limits.max_num_seqs))
        self._followers: dict[Sequence, Follower] = {}
        self._step = Step()  # the next to be submitted

    def draft(self, sequences: list[Sequence], most: list[int]) -> list[Draft]:
        wanted = {target: count for target, count in zip(sequences, most, strict=True) if count}
        behind = [target for target in wanted if self._is_behind(target)]
        if behind and self.costs.may_catch_up:
            with self.costs.catching_up():
                self._draft(dict.fromkeys(behind, 1))
        level = {target: count for target, count in wanted.items() if not self._is_behind(target)}
        drafts = self._draft(level)
        return [drafts.get(target, NO_DRAFT) for target in sequences]

    def forget(self, sequence: Sequence) -> None:
        if follower := self._followers.pop(sequence, None):
            self._caches.release(follower.sequence.tables)
            self._free_slots.append(follower.sequence.slot)

    def _is_behind(self, target: Sequence) -> bool:
        follower = self._followers.get(target)
        return not follower or len(target.tokens) - follower.confirmed > MOST_LAG

    def _draft(self, wanted: dict[Sequence, int]) -> dict[Sequence, Draft]:
        self._step = Step()
        followers = {}
        for target, count in wanted.items():
            if follower := self._prepare(target, count):
                followers[target] = follower
            else:
                self.forget(target)

        drafting = list(followers.values())
        while drafting:
            results = self._sample([follower.sequence for follower in drafting])
            for follower, (token, logprob) in zip(drafting, results, strict=True):
                follower.append(token, logprob)
            drafting = [follower for follower in drafting if follower.drafting]
        return {target: follower.draft for target, follower in followers.items()}

    def _prepare(self, target: Sequence, count: int) -> Follower | None:
        """Its follower, with the blocks for a draft of so many tokens. None if it cannot be had."""
        end = min(len(target.tokens) + count, self._limits.max_model_len)
        if end <= len(target.tokens):  # the draft model's context is shorter
            return None
        follower = self._followers.get(target) or self._admit(target)
        if not follower or not self._knows(target.tokens[follower.confirmed :]):
            return None

        follower.restart(target, end)
        own = follower.sequence
        if not self._caches.extend(own, end - 1, self._step):  # its last token is only drawn
            return None
        # Followers are computed in the order in which they come here, so later ones can share it.
        self._caches.publish(own, own.computed, own.prompt_length)
        # Each time, so that the penalties forget the tokens of a rejected draft.
        self._step.new_requests.append(NewRequest(own.slot, own.request, own.stream, own.tokens))
        return follower

    def _admit(self, target: Sequence) -> Follower | None:
        if not self._free_slots:
            return None
        # It sees no image and follows no grammar, which only makes its guesses worse.
        completion = target.tokens[len(target.request.prompt) :]
        request = dataclasses.replace(
            target.request, sampled={target.sample: completion}, images=(), guide=None
        )
        biased = [token for token, _ in request.params.logit_bias]
        if not self._knows([*target.tokens, *target.stop_tokens, *biased]):
            return None
        (own,) = make_sequences(request, self._limits, salt=b"")
        most_blocks = own.max_hit_length // self._limits.block_size
        hit = self._caches.lookup(own.block_hashes[:most_blocks])
        if self._caches.allocate(own, hit, spare=len(self._followers)) is None:
            return None
        own.slot = self._free_slots.pop()
        self._caches.add_tables(own, self._step)
        self._followers[target] = Follower(own)
        return self._followers[target]

    def _knows(self, tokens: Iterable[int]) -> bool:
        """The target's embedding may be padded further than this one's."""
        return max(tokens, default=0) < self._limits.vocab_size

    def _sample(self, sequences: list[Sequence]) -> list[tuple[int, float]]:
        """Computes what each has left, and draws its next token, with the log-probability."""
        budget = self._limits.max_num_batched_tokens
        results = []
        for own in sequences:
            while own.computed < len(own.tokens):
                if len(self._step.tokens) == budget:
                    results += self._run_step()
                start = own.computed
                own.computed = min(len(own.tokens), start + budget - len(self._step.tokens))
                caught_up = own.computed == len(own.tokens)
                self._step.add_chunk(own.slot, start, own.tokens[start : own.computed], caught_up)
        return results + self._run_step()

    def _run_step(self) -> list[tuple[int, float]]:
        wait = self.executor.submit(self._step)
        self._step = Step()
        sampled = wait()
        tokens = np.asarray(sampled.tokens, np.int32).tolist()
        return list(zip(tokens, np.asarray(sampled.logprobs).tolist(), strict=True))
