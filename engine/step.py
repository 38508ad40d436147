"""All that scheduling and execution share."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from engine.config import Limits, Numerics
from engine.request import Image, ImageSpan, Request, TopLogprobs

KEPT = -1  # as a token index: the hidden state that an earlier step kept


def integers(values: Iterable[int] = ()) -> "array[int]":
    """It grows like a list, and numpy reads it without a loop."""
    return array("i", values)


class NewRequest(NamedTuple):
    """A sample that starts to run. Later steps know it by its slot alone."""

    slot: int
    request: Request
    stream: int  # of its random draws
    tokens: "array[int]"  # prompt and completion; up to date now, and at each draw if it is guided


class NewBlocks(NamedTuple):
    """Entries of a slot's block table, from `first` on."""

    group: int  # an index into `Limits.cache_groups`
    slot: int
    first: int
    blocks: list[int]


class BlockCopy(NamedTuple):
    group: int
    source: int
    target: int


class Fork(NamedTuple):
    """A sample whose prompt another computed. Its first token is drawn after `token_index`."""

    slot: int
    token_index: int


class Score(NamedTuple):
    token_index: int
    next_token: int  # whose log-probability is wanted
    top: int  # how many of the best tokens to report


@dataclass
class Step:
    """One forward pass. Chunk i computes `counts[i]` tokens from position `starts[i]` on.

    The executor remembers each slot's sample and block tables, and hears only what changed. A token
    index counts in `tokens`.
    """

    # A token that was drawn on the device is written ~slot, so that it need not reach the host
    # first. `Sampler.sample` leaves it in `last_tokens[slot]`, and `InputBatch.batches` puts it in.
    tokens: "array[int]" = field(default_factory=integers)
    slots: "array[int]" = field(default_factory=integers)
    starts: "array[int]" = field(default_factory=integers)
    counts: "array[int]" = field(default_factory=integers)
    sampled_chunks: "array[int]" = field(default_factory=integers)  # a token is drawn after each
    # Decodes whose token is a guess at the one drawn after the chunk before, which has their slot.
    draft_chunks: "array[int]" = field(default_factory=integers)
    forks: list[Fork] = field(default_factory=list)
    keep: int | None = None  # the index of a token whose hidden state later forks will need
    scores: list[Score] = field(default_factory=list)
    new_requests: list[NewRequest] = field(default_factory=list)
    new_blocks: list[NewBlocks] = field(default_factory=list)
    copies_before: list[BlockCopy] = field(default_factory=list)  # the forward pass
    copies_after: list[BlockCopy] = field(default_factory=list)
    # For every new sample, by slot. Unlike `new_requests`, these reach all ranks.
    new_image_spans: list[tuple[int, tuple[ImageSpan, ...]]] = field(default_factory=list)
    # From this token index on, an image's features from a start to an end replace the embeddings.
    images: list[tuple[int, Image, int, int]] = field(default_factory=list)

    def add_chunk(self, slot: int, start: int, tokens: "array[int]", then_sample: bool) -> None:
        if then_sample:
            self.sampled_chunks.append(len(self.slots))
        self.tokens += tokens
        self.slots.append(slot)
        self.starts.append(start)
        self.counts.append(len(tokens))

    @property
    def empty(self) -> bool:
        """A step may only start forks, and compute no token."""
        return not self.counts and not self.new_requests


class Sampled(NamedTuple):
    """One entry for each of a step's sampled chunks, then its forks, and then its scores."""

    tokens: ArrayLike
    logprobs: ArrayLike
    top_logprobs: list[TopLogprobs | None]
    vectors: np.ndarray | None = None  # float32, for each score, if the executor pools


class Executor(Protocol):
    limits: Limits
    numerics: Numerics

    def submit(self, step: Step) -> Callable[[], Sampled]:
        """Starts a step and returns a function that waits for it. Steps run in order."""
