"""One sample of one request, from admission to its last token."""

from array import array
from collections.abc import Iterable

from engine import draws
from engine.request import Request


class Sequence:
    """There are no phases: a step closes the gap between `computed` and `length`."""

    def __init__(
        self,
        request: Request,
        sample: int,
        sampled: Iterable[int],
        digests: list[bytes],
        max_model_len: int,
    ) -> None:
        params = request.params
        self.request = request
        self.sample = sample
        self.stream = draws.stream(request.seed, sample)
        self.digests = digests  # of the prompt's full blocks
        self.tokens = array("i", request.prompt)  # those that have reached the host
        self.prompt_length = len(self.tokens)
        longest = self.prompt_length + (params.max_tokens or max_model_len)
        self.max_length = min(longest, max_model_len)
        self.tokens.extend(sampled)
        self.length = len(self.tokens)  # counts tokens still in flight too
        self.stop_tokens = params.stop_token_ids
        self.needs_history = params.penalised
        self.computed = 0  # positions whose KV is written, or will be by a step in flight
        self.blocks: list[int] = []
        self.seat: int | None = None  # set while running
        self.finished = False

    @property
    def in_flight(self) -> bool:
        return self.length > len(self.tokens)
