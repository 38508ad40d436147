"""A guide for a model that reasons first: it limits the reasoning, and guides only the answer."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol

from engine.sizes import cdiv

ANY_TOKEN = b""
# Yields each mask and is sent the token that was drawn.
Steps = Generator[bytes | None, int, None]


class Thought(NamedTuple):
    """Markers are looked for as text, since one that is no single token has many spellings."""

    start: bytes
    end: bytes
    start_tokens: tuple[int, ...]
    end_tokens: tuple[int, ...]
    # From the end to the answer. A model that has these never starts with its answer.
    bridge_tokens: tuple[int, ...]
    is_open: bool  # the prompt has started it
    budget: int | None  # tokens between the markers


class AnswerMatcher(Protocol):
    def allowed(self, completion: Sequence[int]) -> bytes | None: ...

    def forced(self, completion: Sequence[int]) -> list[int]: ...

    def error(self, completion: Sequence[int]) -> str: ...


class TokenTable:
    def __init__(self, size: int, eos_token_ids: list[int], text: Callable[[int], bytes]) -> None:
        self.text = text
        self._bytes = cdiv(size, 8)
        ends = sum(1 << token for token in set(eos_token_ids))
        self.all_but_eos = self.mask((1 << size) - 1 - ends)

    def mask(self, bits: int) -> bytes:
        return bits.to_bytes(self._bytes, "little")


class ThoughtMatcher:
    """Like any guide, it is a function of the tokens alone, so it can resume."""

    def __init__(self, thought: Thought, tokens: TokenTable, answer: AnswerMatcher | None) -> None:
        self._thought = thought
        self._tokens = tokens
        self._answer = answer
        self._seen = 0  # tokens before the answer
        self._forced: Sequence[int] = ()  # what is left of a marker that it is forcing
        self._steps: Steps | None = self._up_to_the_answer()
        self._mask = next(self._steps)

    def allowed(self, completion: Sequence[int]) -> bytes | None:
        self._consume(completion)
        if self._steps:
            return self._mask
        return self._answer.allowed(completion[self._seen :]) if self._answer else ANY_TOKEN

    def forced(self, completion: Sequence[int]) -> list[int]:
        self._consume(completion)
        if self._steps:
            return list(self._forced)
        return self._answer.forced(completion[self._seen :]) if self._answer else []

    def error(self, completion: Sequence[int]) -> str:
        self.allowed(completion)
        return self._answer.error(completion[self._seen :]) if self._answer else ""

    def _consume(self, completion: Sequence[int]) -> None:
        while self._steps and self._seen < len(completion):
            self._seen += 1
            try:
                self._mask = self._steps.send(completion[self._seen - 1])
            except StopIteration:
                self._steps = None

    def _up_to_the_answer(self) -> Steps:
        if self._thought.is_open:
            yield from self._reason()
        elif self._answer is None:
            yield from self._watch_for_start()
        elif self._thought.bridge_tokens:
            yield from self._force(self._thought.start_tokens)
            yield from self._reason()
        else:
            yield from self._offer_start(self._answer)

    def _watch_for_start(self) -> Steps:
        start = self._thought.start
        text = b""
        while len(text) < len(start) and start.startswith(text):
            text = (text + self._tokens.text((yield ANY_TOKEN))).lstrip()
        if text.startswith(start):
            yield from self._reason()

    def _offer_start(self, answer: AnswerMatcher) -> Steps:
        """The first token starts either the reasoning or the answer."""
        first, *others = self._thought.start_tokens
        of_answer = int.from_bytes(answer.allowed([]) or b"", "little")
        token = yield self._tokens.mask(of_answer | 1 << first)
        if of_answer >> token & 1:
            self._seen = 0
        else:
            yield from self._force(others)
            yield from self._reason()

    def _reason(self) -> Steps:
        thought = self._thought
        free = self._tokens.all_but_eos if self._answer else ANY_TOKEN
        # A token such as `>The` would end the marker and begin an answer that nothing guided.
        last_token = thought.end_tokens[-1]
        nearly_ended = thought.end.removesuffix(self._tokens.text(last_token))
        text = b""
        count = 0
        while thought.end not in text:
            if self._answer and nearly_ended and text.endswith(nearly_ended):
                yield from self._force([last_token])
                break
            if thought.budget is not None and count >= thought.budget:
                yield from self._force(thought.end_tokens + thought.bridge_tokens)
                return
            text = text[-len(thought.end) :] + self._tokens.text((yield free))
            count += 1
        if self._answer:
            yield from self._force(thought.bridge_tokens)

    def _force(self, tokens: Sequence[int]) -> Steps:
        self._forced = tokens
        while self._forced:
            yield self._tokens.mask(1 << self._forced[0])
            self._forced = self._forced[1:]
