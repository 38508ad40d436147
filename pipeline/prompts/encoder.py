"""From a row to its prompt's token ids."""

import contextlib
import json
import logging
from collections.abc import Callable
from typing import Any

from pipeline.config import Prompt
from pipeline.errors import RowError
from pipeline.model import token_ids
from pipeline.prompts.chats import Message, apply_chat_template, clean_chat
from pipeline.prompts.plan import PromptPlan
from pipeline.prompts.template import Template

log = logging.getLogger(__name__)

Build = Callable[[list[str]], list[int]]


class PromptEncoder:
    def __init__(self, settings: Prompt, plan: PromptPlan, tokenizer: Any, vocab_size: int) -> None:
        self._settings = settings
        self._plan = plan
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._template = None if plan.template is None else Template(plan.template, plan.names)
        self._left = settings.truncate == "left"
        self._bos = tokenizer.bos_token_id
        self._warned_of_bos = False

    def encode(self, row: dict[str, Any], limit: int) -> tuple[list[int], int]:
        """At most `limit` ids, and the number that were cut."""
        value = self._value(row)
        if isinstance(value, list) and all(type(item) is int for item in value):
            whole, ids = value, self._cut_ids(value, limit)
        else:
            pieces, build = self._pieces(row, value)
            whole = build(pieces)
            ids = self._cut_text(whole, pieces, build, limit)
        if not ids:
            raise RowError("bad_row", "the prompt has no tokens")
        if min(ids) < 0 or max(ids) >= self._vocab_size:
            bad = next(token for token in ids if not 0 <= token < self._vocab_size)
            raise RowError("bad_row", f"token id {bad} is outside 0 to {self._vocab_size - 1}")
        if len(ids) > limit:
            problem = f"the prompt has {len(whole)} tokens and may have {limit}"
            keys = "max_model_len, prompt.max_tokens and prompt.truncate"
            raise RowError("prompt_too_long", f"{problem}; see {keys}", len(whole))
        if ids[:2] == [self._bos] * 2 and not self._warned_of_bos:
            self._warned_of_bos = True
            log.warning(
                "A prompt starts with the BOS token twice. For text that is already rendered, set "
                "prompt.chat=false prompt.add_special_tokens=false."
            )
        return ids, len(whole) - len(ids)

    def _value(self, row: dict[str, Any]) -> str | list[Any]:
        column = self._plan.column or ""
        value = self._template.render(row) if self._template else row.get(column)
        if column.casefold() == "messages" and isinstance(value, str):  # as a CSV must hold them
            with contextlib.suppress(ValueError, RecursionError):
                value = chat if isinstance(chat := json.loads(value), list) else value
        if value is None or value in ("", []):
            raise RowError("bad_row", f"the prompt is {'missing' if value is None else 'empty'}")
        if not isinstance(value, str | list):
            kind = type(value).__name__
            raise RowError("bad_row", f"the prompt is {kind}, not text, a chat or token ids")
        return value

    def _pieces(self, row: dict[str, Any], value: str | list[Any]) -> tuple[list[str], Build]:
        """The texts that truncation may shorten, and what makes a prompt of them."""
        if isinstance(value, list):
            chat = clean_chat(value)
            spoken = [i for i, message in enumerate(chat) if message["role"] != "system"]

            def build(texts: list[str]) -> list[int]:
                new = dict(zip(spoken, texts, strict=True))
                return self._chat(
                    [m | {"content": new.get(i, m["content"])} for i, m in enumerate(chat)]
                )

            return [chat[i]["content"] for i in spoken], build
        template, column = self._template, self._plan.truncate_column
        if template is None or column is None:
            return [value], lambda texts: self._text(texts[0])
        if not isinstance(row.get(column), str):
            return [], lambda _: self._text(value)
        return [row[column]], lambda texts: self._text(template.render(row | {column: texts[0]}))

    def _text(self, text: str) -> list[int]:
        if self._plan.chat:
            return self._chat([{"role": "user", "content": text}])
        special = self._settings.add_special_tokens is not False
        return token_ids(self._tokenizer, text, special)

    def _chat(self, chat: list[Message]) -> list[int]:
        if not self._plan.chat:
            raise RowError("bad_row", "the prompt is a chat, but no chat template is in use")
        try:
            return apply_chat_template(self._settings, self._tokenizer, chat)
        except Exception as error:  # the template is a program, and can raise anything
            raise RowError("bad_row", f"the chat template failed: {error}") from None

    def _cut_ids(self, ids: list[int], limit: int) -> list[int]:
        if len(ids) <= limit or self._settings.truncate == "error":
            return ids
        kept = int(ids[0] == self._bos) if self._left else limit
        return ids[:kept] + ids[len(ids) - limit + kept :]

    def _cut_text(self, ids: list[int], pieces: list[str], build: Build, limit: int) -> list[int]:
        """Shortens the text and builds the prompt again, so that no markup is ever cut."""
        if self._settings.truncate == "error":
            return ids
        while len(ids) > limit and any(pieces):
            excess = len(ids) - limit
            for index in range(len(pieces))[:: 1 if self._left else -1]:
                if excess > 0:
                    pieces[index], removed = self._shorten(pieces[index], excess)
                    excess -= removed
            if any(pieces):
                ids = build(pieces)
        return ids

    def _shorten(self, text: str, tokens: int) -> tuple[str, int]:
        spans = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        spans = spans["offset_mapping"]
        if tokens >= len(spans):
            return "", len(spans)
        if self._left:
            return text[max(1, spans[tokens - 1][1]) :], tokens
        return text[: min(len(text) - 1, spans[-tokens][0])], tokens
