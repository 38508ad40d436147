"""From a row to its prompt's token ids."""

import contextlib
import functools
import json
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from engine import Image
from pipeline.config import Prompt
from pipeline.errors import RowError
from pipeline.model import token_ids
from pipeline.prompts import images
from pipeline.prompts.chats import IMAGES, Message, apply_chat_template, clean_chat, with_images
from pipeline.prompts.plan import PromptPlan
from pipeline.prompts.template import Template

log = logging.getLogger(__name__)

Build = Callable[[list[str]], list[int]]


class Encoded(NamedTuple):
    ids: list[int]
    truncated: int  # the number that were cut
    images: tuple[tuple[int, Image], ...] = ()


class PromptEncoder:
    def __init__(
        self,
        settings: Prompt,
        plan: PromptPlan,
        tokenizer: Any,
        vocab_size: int,
        vision: Any = None,
    ) -> None:
        """`vision` is the model's image processor, if it has one."""
        self._vision = vision
        self._image_token = vision and tokenizer.convert_ids_to_tokens(vision.placeholder)
        self._settings = settings
        self._plan = plan
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._template = None if plan.template is None else Template(plan.template, plan.names)
        self._left = settings.truncate == "left"
        self._bos = tokenizer.bos_token_id
        self._warned_of_bos = False

    def encode(
        self, row: dict[str, Any], limit: int, read: Callable[[str], bytes | str]
    ) -> Encoded:
        """At most `limit` ids. `read` gives the file that a path in the row names."""
        value = self._value(row)
        sources = images.sources_in(row.get(self._plan.images)) if self._plan.images else []
        pieces, build, sources = self._pieces(row, value, sources)
        cropped = self._vision.crop(images.decode(sources, read)) if sources else []
        extra = sum(image.tokens - 1 for image in cropped)  # until now, each has one token
        whole, room = build(pieces or []), max(1, limit - extra)
        if pieces is None:
            ids = self._cut_ids(whole, room)
        else:
            ids = self._cut_text(whole, pieces, build, room)
        self._check(ids, len(whole) + extra, len(ids) + extra > limit, limit)
        if not self._vision:
            return Encoded(ids, len(whole) - len(ids))
        expanded, placed = images.expand(ids, self._vision.placeholder, cropped)
        return Encoded(expanded, len(whole) - len(ids), placed)

    def _check(self, ids: list[int], length: int, too_long: bool, limit: int) -> None:
        if not ids:
            raise RowError("bad_row", "the prompt has no tokens")
        if min(ids) < 0 or max(ids) >= self._vocab_size:
            bad = next(token for token in ids if not 0 <= token < self._vocab_size)
            raise RowError("bad_row", f"token id {bad} is outside 0 to {self._vocab_size - 1}")
        if too_long:
            problem = f"the prompt has {length} tokens and may have {limit}"
            keys = "max_model_len, prompt.max_tokens and prompt.truncate"
            raise RowError("prompt_too_long", f"{problem}; see {keys}", length)
        if ids[:2] == [self._bos] * 2 and not self._warned_of_bos:
            self._warned_of_bos = True
            log.warning(
                "A prompt starts with the BOS token twice. For text that is already rendered, set "
                "prompt.chat=false prompt.add_special_tokens=false."
            )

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

    def _pieces(
        self, row: dict[str, Any], value: str | list[Any], sources: list[Any]
    ) -> tuple[list[str] | None, Build, list[Any]]:
        """The texts that truncation may shorten, what makes a prompt of them, and its images."""
        if isinstance(value, list) and all(type(item) is int for item in value):
            return None, lambda _: value, sources
        if isinstance(value, list):
            chat = clean_chat(value)
            if self._vision:
                chat, sources = with_images(chat, sources, self._image_token)
            elif any(IMAGES in message for message in chat):
                raise RowError("bad_row", "the chat has an image, but the model takes only text")
            spoken = [i for i, message in enumerate(chat) if message["role"] != "system"]

            def build(texts: list[str]) -> list[int]:
                new = dict(zip(spoken, texts, strict=True))
                return self._chat(
                    [m | {"content": new.get(i, m["content"])} for i, m in enumerate(chat)]
                )

            return [chat[i]["content"] for i in spoken], build, sources
        template, column = self._template, self._plan.truncate_column
        text = functools.partial(self._text, sources)
        if template is None or column is None:
            return [value], lambda texts: text(texts[0]), sources
        if not isinstance(row.get(column), str):
            return [], lambda _: text(value), sources
        return [row[column]], lambda texts: text(template.render(row | {column: texts[0]})), sources

    def _text(self, sources: list[Any], text: str) -> list[int]:
        if self._plan.chat:
            chat = [{"role": "user", "content": text}]
            return self._chat(with_images(chat, sources, self._image_token)[0] if sources else chat)
        special = self._settings.add_special_tokens is not False
        return token_ids(self._tokenizer, text, special)

    def _chat(self, chat: list[Message]) -> list[int]:
        if not self._plan.chat:
            raise RowError("bad_row", "the prompt is a chat, but no chat template is in use")
        try:
            return apply_chat_template(self._settings, self._tokenizer, chat, bool(self._vision))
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
