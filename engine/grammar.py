"""Guides that keep a completion within a grammar, through llguidance."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.thoughts import Thought, ThoughtMatcher, TokenTable

KEPT = 256  # compiled grammars


class Vocabulary(NamedTuple):
    tokenizer_json: str
    size: int
    eos_token_ids: list[int]


class AfterThought(NamedTuple):
    """Defines a completion that may reason before it answers."""

    thought: Thought
    answer: str | None  # in llguidance's format, or None for any answer


Definition = str | AfterThought  # text is in llguidance's format


class GrammarMatcher:
    """Says which tokens may come next. It is a function of the tokens alone, so it can resume."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._consumed = 0

    def allowed(self, completion: Sequence[int]) -> bytes | None:
        self._consume(completion)
        mask = self._matcher.compute_bitmask()
        return None if self._matcher.is_error() else mask

    def forced(self, completion: Sequence[int]) -> list[int]:
        """The usual spelling of the text that has to come next, if there is any."""
        self._consume(completion)
        return self._matcher.compute_ff_tokens()

    def error(self, completion: Sequence[int]) -> str:
        self.allowed(completion)
        return self._matcher.get_error().partition("\n")[0]

    def _consume(self, completion: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(completion[self._consumed :]))
        self._consumed = len(completion)


@dataclass(frozen=True)
class Grammar:
    """For `Request.guide`. Another process compiles it again from the first two fields."""

    definition: Definition
    vocabulary: Vocabulary
    compiled: Any  # an LLMatcher that has seen no token, or None for any answer
    tokens: TokenTable | None = None  # for an AfterThought

    @property
    def error(self) -> str:
        """Why it cannot be used, or else nothing."""
        return self.compiled.get_error() if self.compiled else ""

    def __call__(self) -> Any:
        answer = GrammarMatcher(self.compiled.deep_copy()) if self.compiled else None
        if isinstance(self.definition, str):
            return answer
        assert self.tokens
        return ThoughtMatcher(self.definition.thought, self.tokens, answer)


class GrammarCompiler:
    """It imports llguidance late, since most jobs have no grammar."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        from llguidance import LLTokenizer

        self._vocabulary = vocabulary
        self._tokenizer = LLTokenizer(*vocabulary)
        self._tokens = TokenTable(
            vocabulary.size,
            vocabulary.eos_token_ids,
            functools.cache(lambda token: self._tokenizer.decode_bytes([token])),
        )
        self.compile = functools.lru_cache(KEPT)(self._compile)

    def _compile(self, definition: Definition) -> Grammar:
        from llguidance import LLMatcher

        if isinstance(definition, AfterThought):
            answer = self.compile(definition.answer).compiled if definition.answer else None
            return Grammar(definition, self._vocabulary, answer, self._tokens)
        compiled = LLMatcher(self._tokenizer, definition, log_level=0)
        return Grammar(definition, self._vocabulary, compiled)
