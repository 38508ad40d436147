"""From generated tokens to text, and where a stop string ends it."""

import bisect
import functools
from typing import Any, NamedTuple


class Detokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        if tokenizer.is_fast:  # the same, without a walk over the list in Python
            core = tokenizer.backend_tokenizer
            self._decode = functools.partial(core.decode, skip_special_tokens=False)
        # SentencePiece drops the space that starts a text, so a completion is decoded behind a
        # letter. Behind its own prompt, it could gain a character that the prompt began.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._skip = len(self._decode(self._anchor))
        self.token = functools.cache(lambda token: self.text([token]))

    def text(self, tokens: list[int]) -> str:
        return self._decode(self._anchor + tokens)[self._skip :]


class Stop(NamedTuple):
    tokens: int  # up to the one that completed it
    text: str  # before it
    string: str


class StopStrings:
    """A stop counts if it ends after the first `min_tokens` tokens."""

    def __init__(self, strings: tuple[str, ...], min_tokens: int, detokenizer: Detokenizer) -> None:
        self._strings = strings
        self._min_tokens = min_tokens
        self._text = detokenizer.text
        # A token has at least one byte, and up to three may belong to a cut character.
        self._window = max(len(string.encode()) for string in strings) + 3

    def may_end(self, tokens: list[int]) -> bool:
        """A cheap look at the last few tokens, for use after each one."""
        tail = self._text(tokens[-self._window :])
        return any(string in tail for string in self._strings)

    def find(self, tokens: list[int]) -> Stop | None:
        floor = len(self._text(tokens[: self._min_tokens]))

        def earliest(count: int) -> Stop | None:
            text = self._text(tokens[:count])
            starts = ((text.find(s, max(0, floor + 1 - len(s))), s) for s in self._strings)
            start, string = min((found for found in starts if found[0] >= 0), default=(0, ""))
            return Stop(count, text[:start], string) if string else None

        if not earliest(len(tokens)):
            return None
        counts = range(len(tokens))
        return earliest(bisect.bisect(counts, False, key=lambda n: earliest(n) is not None))
