"""From a row to its prompt's text."""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from pipeline.base.errors import RowError
from pipeline.config.schema import Prompt
from pipeline.prompts import openai_batch
from pipeline.prompts.chat_template import ChatTemplate, Dropped
from pipeline.prompts.chats import (
    IMAGES,
    Message,
    chat_in,
    clean_chat,
    is_chat_name,
    texts_of,
    user_message,
    with_images,
    with_system,
    with_texts,
    without_order,
)
from pipeline.prompts.fewshot import after_system
from pipeline.prompts.line_templates import LineTemplates
from pipeline.prompts.plan import PromptPlan
from pipeline.prompts.prefill import Prefill
from pipeline.prompts.probe import TOOLS
from pipeline.prompts.special_tokens import ParsedMarkers
from pipeline.prompts.tool_calls import tools_in

log = logging.getLogger(__name__)


class Draft(NamedTuple):
    pieces: list[str]  # the texts that truncation may shorten
    render: Callable[[list[str]], str]  # makes the prompt of them
    images: list[Any]
    chat: bool


class Renderer:
    def __init__(
        self,
        settings: Prompt,
        plan: PromptPlan,
        tokenizer: Any,
        image_token: str | None,
        markers: ParsedMarkers,
        images_first: bool,
    ) -> None:
        self._settings = settings
        self._plan = plan
        self._image_token = image_token
        self._images_first = images_first
        self._markers = markers
        self._template = None if plan.template is None else plan.rules.template(plan.template)
        self._template_has_markers = markers.occur_in(plan.template or "")
        self._chat_templates = LineTemplates(
            settings, lambda own: plan.rules.chat_template(own, tokenizer, images_first), markers
        )
        self._prefill = None if settings.prefill is None else Prefill(settings.prefill)
        self._warn_once = functools.cache(log.warning)

    def value(self, row: dict[str, Any], may_be_empty: bool = False) -> str | list[Any]:
        """Text, a chat or token ids."""
        column = self._plan.column or ""
        value: Any
        if self._plan.batch:
            value = openai_batch.prompt_of(row)
        elif self._template:
            value = self._fill(row, self._shots(row))
        else:
            value = row.get(column)
        if is_chat_name(column) and isinstance(value, str):
            value = chat_in(value)
        if value is None or value == [] or (value == "" and not may_be_empty):
            raise RowError("bad_row", f"the prompt is {'missing' if value is None else 'empty'}")
        if not isinstance(value, str | list):
            kind = type(value).__name__
            raise RowError("bad_row", f"the prompt is {kind}, not text, a chat or token ids")
        return value

    def draft(self, row: dict[str, Any], value: str | list[Any], images: list[Any]) -> Draft:
        draft = self._draft_prompt(row, value, images)
        if self._prefill is None:
            return draft
        names = self._plan.prefill
        cells = {column: self._markers.from_row(row.get(column)) for column in names.values()}
        prefill = self._prefill.render(cells, names, shots=[])
        return draft._replace(render=lambda pieces: draft.render(pieces) + prefill)

    def _draft_prompt(self, row: dict[str, Any], value: str | list[Any], images: list) -> Draft:
        if isinstance(value, list):
            may_end_with_answer = self._plan.whole_chats or self._chat_template(row).continues
            return self._draft_chat(row, clean_chat(value, may_end_with_answer), images)
        chat = self._plan.chat and not self._plan.batch
        if not chat and self._settings.system is not None:
            self._warn_once("prompt.system is not used for Batch lines that have body.prompt.")

        def wrap(text: str) -> str:
            return self._as_message(row, text, images) if chat else text

        column = self._plan.truncate_column if self._template else None
        if column and isinstance(row.get(column), str):

            def render(texts: list[str]) -> str:
                return wrap(self._fill_minding_markers(row | {column: texts[0]}))

            return Draft([row[column]], render, images, chat)
        if self._template_has_markers:
            text = self._fill_minding_markers(row)
        else:
            text = self._markers.from_row(value)
        if column:  # its cell is null or a number, so there is nothing to cut
            return Draft([], lambda _: wrap(text), images, chat)
        return Draft([text], lambda texts: wrap(texts[0]), images, chat)

    def _shots(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        return self._plan.shots.of(row) if self._plan.shots else []

    def _fill(self, row: dict[str, Any], shots: list[dict[str, Any]]) -> str:
        assert self._template
        return self._template.render(row, self._plan.names, shots)

    def _fill_minding_markers(self, row: dict[str, Any]) -> str:
        from_row = self._markers.from_row
        if not self._template_has_markers:  # so any in its output are the row's
            return from_row(self._fill(row, self._shots(row)))
        cells = {column: from_row(row.get(column)) for column in self._plan.names.values()}
        return self._fill(cells, from_row(self._shots(row)))

    def _draft_chat(self, row: dict[str, Any], chat: list[Message], images: list[Any]) -> Draft:
        if self._image_token:
            chat, images = with_images(chat, images, self._image_token)
        elif any(IMAGES in message for message in chat):
            raise RowError("bad_row", "the chat has an image, but the model takes only text")
        if self._images_first:
            chat = [without_order(message) for message in chat]
        chat = self._markers.from_row(chat)

        def render(pieces: list[str]) -> str:
            texts = iter(pieces)
            messages = [m if m["role"] == "system" else with_texts(m, texts) for m in chat]
            return self._chat(row, messages)

        spoken = [message for message in chat if message["role"] != "system"]
        return Draft([text for m in spoken for text in texts_of(m)], render, images, True)

    def _as_message(self, row: dict[str, Any], text: str, images: list[Any]) -> str:
        chat = [user_message(text)]
        chat, _ = with_images(chat, images, self._image_token or "")
        return self._chat(row, chat)

    def _chat(self, row: dict[str, Any], chat: list[Message]) -> str:
        if not self._plan.chat:
            raise RowError("bad_row", "the prompt is a chat, but no chat template is in use")
        chat = self._with_system_cell(row, chat)
        if self._settings.system is not None and chat[0]["role"] == "system":
            self._warn_once("prompt.system is not used for rows that have a system message.")
        if self._plan.shots:
            chat = after_system(chat, self._markers.from_row(self._plan.shots.in_chat(row)))
        tools = self._markers.from_row(self.tools(row))
        try:
            return self._chat_template(row).render(chat, tools)
        except Dropped as error:
            raise self._explain(error) from None
        except RowError:
            raise
        except Exception as error:  # the template is a program, and can raise anything
            raise RowError("bad_row", f"the chat template failed: {error}") from None

    def _with_system_cell(self, row: dict[str, Any], chat: list[Message]) -> list[Message]:
        column = self._plan.system
        cell = self._markers.from_row(row.get(column)) if column else None
        if cell is None or cell == "":
            return chat
        if not isinstance(cell, str):
            problem = "is not text"
        elif chat[0]["role"] == "system" and chat[0]["content"] != cell:
            problem = "differs from the chat's own system message"
        else:
            return with_system(chat, cell)
        advice = "to ignore it, set prompt.system_column=null"
        raise RowError("bad_row", f"the column {column!r} {problem}; {advice}")

    def _chat_template(self, row: dict[str, Any]) -> ChatTemplate:
        return self._chat_templates.of(row) if self._plan.batch else self._chat_templates.usual

    def tools(self, row: dict[str, Any]) -> list[Any] | None:
        if self._plan.tools:
            return tools_in(row.get(self._plan.tools))
        return tools_in(openai_batch.tools_of(row)) if self._plan.batch else None

    def _explain(self, dropped: Dropped) -> RowError:
        if dropped.what == TOOLS and not self._plan.tools:
            return RowError(
                "bad_params", "body.tools is given, but the chat template ignores tools"
            )
        other_way = "prompt.tools_column=null" if dropped.what == TOOLS else "change the chat"
        problem = f"the chat template leaves out {dropped.what}"
        return RowError("bad_row", f"{problem}; set prompt.chat_template, or {other_way}")
