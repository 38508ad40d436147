"""One sample of one request, from admission to its last token."""

from array import array
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from engine import draws
from engine.config import Limits
from engine.request import Request
from engine.scheduling.blocks import hash_blocks

NO_SLOT = -1


class Target(NamedTuple):
    """A token to score, and the position whose logits do that."""

    position: int
    sample: int
    token: int


@dataclass
class Table:
    """A sequence's blocks in one cache group. Those before index `first` have left the window."""

    first: int
    blocks: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


class Siblings:
    """The sequences of one request."""

    def __init__(self) -> None:
        self.unstarted: set[Sequence] = set()
        self.tokens: list[array[int]] = []  # of each, for the others to draft from
        self.leader: Sequence | None = None  # one that is running, and is no fork

    @property
    def computing_prompt(self) -> bool:
        leader = self.leader
        return leader is not None and leader.computed < len(leader.request.prompt)


class Sequence:
    """A step closes the gap between `computed` and `length`.

    Both may be stale while it is `decoding`. `Decodes` then has the live length, and writes them
    back when the sequence ends or is preempted.
    """

    def __init__(
        self,
        request: Request,
        sample: int,
        tokens: "array[int]",
        block_hashes: list[bytes],
        limits: Limits,
        siblings: Siblings,
    ) -> None:
        params = request.params
        self.request = request
        self.sample = sample  # its index among the request's n
        self.samples = {sample}  # a sequence that is scored may serve several
        self.siblings = siblings
        siblings.unstarted.add(self)
        self.stream = draws.stream(request.seed, sample)
        self.stop_tokens = params.stop_token_ids
        self.needs_history = request.guide is not None  # on the host, before its next draw
        self.targets: deque[Target] | None = None  # those not yet scheduled, if it is scored

        self.tokens = tokens  # those that have reached the host, the prompt's too
        siblings.tokens.append(tokens)
        self.prompt_length = len(request.prompt)
        self.length = len(self.tokens)  # counts tokens in flight too; stale while decoding
        longest = self.prompt_length + (params.max_tokens or limits.max_model_len)
        self.max_length = min(longest, limits.max_model_len)
        # Positions that are in the cache, or will be after a step in flight; stale while decoding.
        self.computed = 0

        self.block_hashes = block_hashes  # of the prompt's full blocks
        self.tables: list[Table] = []  # one for each cache group, while it runs
        # The lengths, yet to be reached, of its prefixes that are to be pinned or forked.
        self.retain_at: deque[int] = deque()
        self.shares_prefixes = bool(limits.cache_groups)  # until the cache has no room for that
        self.slot = NO_SLOT  # its row in the executor's tables, while it runs
        self.admission = 0  # counts up, in the order in which sequences last started
        self.decoding = False  # it has caught up, and is one of the `Decodes`
        self.finished = False

    @property
    def in_flight(self) -> bool:
        """If it is not decoding: whether a token of its own has yet to reach the host."""
        return self.length > len(self.tokens)

    @property
    def prefilling(self) -> bool:
        """If it runs: whether it has yet to catch up. A scored one that has is at its longest."""
        return not self.decoding and self.length < self.max_length

    @property
    def max_hit_length(self) -> int:
        """A cache hit ends before the first position whose logits are needed."""
        return self.targets[0].position if self.targets else self.length - 1

    @property
    def shortest_chunk_end(self) -> int:
        """After one token, or after an image whose tokens see each other."""
        if self.request.indivisible:
            return len(self.request.prompt)
        for start, image in self.request.images:
            if image.bidirectional and start <= self.computed < start + image.tokens:
                return start + image.tokens
        return self.computed + 1

    def score(self, samples: list[int]) -> None:
        """Makes it score these samples, whose tokens it holds but for each one's last."""
        continuations = self.request.continuations or {}
        done = self.request.samples
        first_position = len(self.request.prompt) - 1
        targets = [
            Target(first_position + index, sample, token)
            for sample in samples
            for index, token in enumerate(continuations[sample])
            if index >= len(done[sample])
        ]
        self.targets = deque(sorted(targets))
        self.samples = set(samples)
        self.prompt_length = self.length
        self.max_length = self.length + 1


def make_sequences(request: Request, limits: Limits, salt: bytes) -> list[Sequence]:
    """Only requests with the same `salt` can share cached blocks."""
    siblings = Siblings()
    prompt = array("i", request.prompt)
    if not request.continuations:
        block_hashes = hash_blocks(request, prompt, limits.block_size, salt)
        return [
            Sequence(request, sample, prompt + array("i", done), block_hashes, limits, siblings)
            for sample, done in request.samples.items()
        ]
    # Continuations that differ only in their last token need the same logits.
    alike = defaultdict(list)
    for sample in request.samples:
        alike[tuple(request.continuations[sample][:-1])].append(sample)
    sequences = []
    for given, samples in alike.items():
        tokens = prompt + array("i", given)
        block_hashes = hash_blocks(request, tokens, limits.block_size, salt)
        sequences.append(Sequence(request, 0, tokens, block_hashes, limits, siblings))
        sequences[-1].score(samples)
    return sequences
