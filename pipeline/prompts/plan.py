"""Decides, once for the job and before any weights load, how rows become prompts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from jinja2 import TemplateSyntaxError

from pipeline.config import Prompt
from pipeline.errors import JobError
from pipeline.prompts.chats import apply_chat_template
from pipeline.prompts.images import detect_column
from pipeline.prompts.template import template_names
from pipeline.sources import Columns


@dataclass(frozen=True)
class PromptPlan:
    column: str | None  # None with a template
    template: str | None
    names: dict[str, str]  # each name that is read -> its column
    truncate_column: str | None
    chat: bool
    images: str | None = None  # their column

    @property
    def columns(self) -> set[str]:
        return {*self.names.values(), *filter(None, [self.images])}

    def __str__(self) -> str:
        origin = f"the column {self.column!r}" if self.template is None else "the template"
        origin += f" and the images in {self.images!r}" if self.images else ""
        return f"{origin}, {'through the' if self.chat else 'with no'} chat template"


def read_template(settings: Prompt) -> str | None:
    if settings.template_file is None:
        return settings.template
    try:
        # Editors end a file with a newline that nobody means as part of the prompt.
        return Path(settings.template_file).expanduser().read_text("utf-8-sig").removesuffix("\n")
    except (OSError, UnicodeError) as error:
        raise JobError(f"Cannot read prompt.template_file: {error}") from None


def plan_prompts(
    settings: Prompt, template: str | None, columns: Columns, tokenizer: Any, sees_images: bool
) -> PromptPlan:
    if settings.images and not sees_images:
        raise JobError("prompt.images is set, but this model takes only text.")
    images = settings.images or (detect_column(columns) if sees_images else None)
    images = images and columns.find(images, "prompt.images")
    if template is None:
        column = columns.find(settings.column or _detect(columns, images), "prompt.column")
        names, kind = {column: column}, _kind(columns.schema.field(column))
    else:
        column, names, kind = None, template_names(template, columns), "text"

    cut = settings.truncate_column
    if cut and (cut := columns.find(cut, "prompt.truncate_column")) not in names.values():
        raise JobError(f"prompt.truncate_column is {cut!r}, which the prompt does not use.")

    has_template = bool(settings.chat_template or tokenizer.chat_template)
    chat = has_template and kind != "ids" if settings.chat == "auto" else settings.chat
    needs_chat = {
        "prompt.chat=true": settings.chat is True,
        f"The column {column!r}, which holds chats,": kind == "chat",
        "prompt.system": settings.system is not None,
        "prompt.chat_template": settings.chat_template is not None,
        "prompt.chat_template_kwargs": bool(settings.chat_template_kwargs),
    }
    if reason := next((reason for reason, applies in needs_chat.items() if applies), None):
        if kind == "ids":
            raise JobError(f"{reason} does not apply to token ids, which pass untouched.")
        if settings.chat is False:
            raise JobError(f"{reason} needs the chat template, but prompt.chat=false.")
        if not has_template:
            raise JobError(
                f"{reason} needs a chat template, and this tokenizer has none. Use a chat model, "
                "or set prompt.chat_template."
            )
    if chat:
        _try_chat_template(settings, tokenizer, sees_images, strict=kind == "text")
    return PromptPlan(column, template, names, cut, chat, images)


def _kind(field: pa.Field) -> str | None:
    item = getattr(field.type, "value_type", field.type)
    if field.name.casefold() == "messages" or (item != field.type and pa.types.is_struct(item)):
        return "chat"
    if pa.types.is_nested(field.type):
        return "ids" if pa.types.is_integer(item) else None
    return "text" if item in (pa.string(), pa.large_string(), pa.string_view()) else None


def _detect(columns: Columns, images: str | None) -> str:
    names = columns.schema.names
    found = [name for name in names if name.strip().casefold() in ("prompt", "messages")]
    found = found or [
        field.name for field in columns.schema if _kind(field) and field.name != images
    ]
    if len(found) != 1:
        raise JobError(
            f"It is ambiguous which column holds the prompt. The columns are {names}. "
            "Set prompt.column or prompt.template."
        )
    return found[0]


def _try_chat_template(settings: Prompt, tokenizer: Any, in_parts: bool, strict: bool) -> None:
    """Text prompts all make this same chat, so for them any failure would be every row's."""
    try:
        apply_chat_template(settings, tokenizer, [{"role": "user", "content": "Hello"}], in_parts)
    except Exception as error:  # the template is a program, and can raise anything
        if strict or isinstance(error, TemplateSyntaxError):
            raise JobError(
                f"The chat template fails: {error}. See prompt.system, prompt.chat_template and "
                "prompt.chat_template_kwargs."
            ) from None
