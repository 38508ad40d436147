"""From a row to its prompt's text."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from pipeline import openai_batch
from pipeline.config import Prompt
from pipeline.errors import RowError
from pipeline.prompts.chats import (
    CHAT_NAMES,
    IMAGES,
    Message,
    chat_in,
    clean_chat,
    render_chat,
    with_images,
)
from pipeline.prompts.fewshot import SHOTS
from pipeline.prompts.plan import PromptPlan
from pipeline.prompts.template import Template


class Draft(NamedTuple):
    pieces: list[str]  # the texts that truncation may shorten
    render: Callable[[list[str]], str]  # makes the prompt of them
    images: list[Any]
    chat: bool


class Renderer:
    def __init__(
        self, settings: Prompt, plan: PromptPlan, tokenizer: Any, image_token: str | None
    ) -> None:
        self._settings = settings
        self._plan = plan
        self._tokenizer = tokenizer
        self._image_token = image_token
        self._template = None if plan.template is None else Template(plan.template, plan.names)

    def value(self, row: dict[str, Any], may_be_empty: bool = False) -> str | list[Any]:
        """Text, a chat or token ids."""
        column = self._plan.column or ""
        if self._plan.batch:
            value = openai_batch.prompt_of(row)
        else:
            value = self._fill(row) if self._template else row.get(column)
        if column.strip().casefold() in CHAT_NAMES and isinstance(value, str):
            value = chat_in(value)
        if value is None or value == [] or (value == "" and not may_be_empty):
            raise RowError("bad_row", f"the prompt is {'missing' if value is None else 'empty'}")
        if not isinstance(value, str | list):
            kind = type(value).__name__
            raise RowError("bad_row", f"the prompt is {kind}, not text, a chat or token ids")
        return value

    def draft(self, row: dict[str, Any], value: str | list[Any], images: list[Any]) -> Draft:
        if isinstance(value, list):
            return self._draft_chat(row, clean_chat(value), images)
        chat, column = self._plan.chat and not self._plan.batch, self._plan.truncate_column
        wrap: Callable[[str], str] = functools.partial(self._as_message, images) if chat else str
        if self._template is None or column is None:
            return Draft([value], lambda texts: wrap(texts[0]), images, chat)
        if not isinstance(row.get(column), str):
            return Draft([], lambda _: wrap(value), images, chat)
        return Draft([row[column]], lambda t: wrap(self._fill(row | {column: t[0]})), images, chat)

    def _fill(self, row: dict[str, Any]) -> str:
        assert self._template
        shots = self._plan.shots
        return self._template.render(row, {SHOTS: shots.of(row)} if shots else {})

    def _draft_chat(self, row: dict[str, Any], chat: list[Message], images: list[Any]) -> Draft:
        if self._image_token:
            chat, images = with_images(chat, images, self._image_token)
        elif any(IMAGES in message for message in chat):
            raise RowError("bad_row", "the chat has an image, but the model takes only text")
        spoken = [i for i, message in enumerate(chat) if message["role"] != "system"]
        tools = openai_batch.tools_of(row) if self._plan.batch else None

        def render(texts: list[str]) -> str:
            new = dict(zip(spoken, texts, strict=True))
            messages = [m | {"content": new.get(i, m["content"])} for i, m in enumerate(chat)]
            return self._chat(messages, tools)

        return Draft([chat[i]["content"] for i in spoken], render, images, True)

    def _as_message(self, images: list[Any], text: str) -> str:
        chat = [{"role": "user", "content": text}]
        return self._chat(with_images(chat, images, self._image_token or "")[0])

    def _chat(self, chat: list[Message], tools: list[Any] | None = None) -> str:
        if not self._plan.chat:
            raise RowError("bad_row", "the prompt is a chat, but no chat template is in use")
        arguments = self._settings, self._tokenizer, chat, bool(self._image_token)
        try:
            text = render_chat(*arguments, tools)
            ignored = tools and text == render_chat(*arguments)
        except Exception as error:  # the template is a program, and can raise anything
            raise RowError("bad_row", f"the chat template failed: {error}") from None
        if ignored:
            raise RowError("bad_params", "body.tools is given, but the chat template ignores tools")
        return text
