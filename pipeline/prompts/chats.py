"""Chats: one form whichever file format they came through."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from pipeline.base import json_text
from pipeline.base.errors import RowError
from pipeline.prompts.images import source_of
from pipeline.store.view import is_seen_conversation

log = logging.getLogger(__name__)

Message = dict[str, Any]  # its content is text, and any images are listed under IMAGES
IMAGES = "image sources"
# Of a message that came in parts with images: its texts in order, and None for each image.
PARTS = "texts and images"
IMAGE_PARTS = ("image", "image_url")
OTHER_MEDIA = ("audio", "video")
CHAT_NAMES = ("messages", "conversations", "conversation")  # of columns that hold chats
# ShareGPT's and OpenAI's words for the same things.
KEYS = {"role": "role", "content": "content", "from": "role", "value": "content"}
ROLES = {"human": "user", "observation": "tool", "developer": "system"}
ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")


def is_chat_name(column: str) -> bool:
    return column.strip().casefold() in CHAT_NAMES


def is_stored_chat_name(column: str) -> bool:
    """Among a run's columns, which may have an earlier stage's conversation."""
    return is_chat_name(column) or is_seen_conversation(column)


def user_message(text: str) -> Message:
    return {"role": "user", "content": text}


def chat_in(cell: str) -> str | list[Any]:
    """A CSV can hold a chat only as JSON text. Other text is a plain prompt."""
    try:
        return json_text.loads(cell) if re.match(r"\s*\[\s*[{\]]", cell) else cell
    except ValueError as error:
        raise RowError("bad_row", f"the chat {error}; write it with json.dumps") from None


def clean_chat(chat: list[Any], continued: bool = False) -> list[Message]:
    """`continued` allows the assistant's message at the end."""
    messages = [_message(number, _without_nulls(item)) for number, item in enumerate(chat, 1)]
    if messages[-1]["role"] == "assistant" and not continued:
        raise RowError(
            "bad_row",
            "the chat ends with an assistant message: it holds the answer; to continue it, set "
            "prompt.chat_template_kwargs.continue_final_message=true",
        )
    return messages


def with_images(chat: list[Message], sources: list[Any], token: str) -> tuple[list[Message], list]:
    """The chat with a place for each of a column's images, and all of the chat's images."""
    parts = [source for message in chat for source in message.get(IMAGES, ())]
    if not parts:
        if sources and not any(token in message["content"] for message in chat):
            first = next((i for i, message in enumerate(chat) if message["role"] != "system"), 0)
            chat = list(chat)
            chat[first] = chat[first] | {IMAGES: sources}
        return chat, sources
    empty = parts.count(None)
    if empty != len(sources):
        problem = f"the chat has {empty} empty image parts for the row's {len(sources)} images"
        raise RowError("bad_row", problem)
    spare = iter(sources)
    return chat, [next(spare) if source is None else source for source in parts]


def split_answer(value: str | list[Any]) -> tuple[str | list[Any], list[str]]:
    """A chat without the assistant's last message, and that message's text. Else no text."""
    if not (isinstance(value, list) and isinstance(value[-1], dict)):
        return value, []
    last = _message(len(value), _without_nulls(value[-1]))
    if last["role"] != "assistant" or len(value) == 1:
        raise RowError("bad_row", "a chat to score must end with the assistant's answer to it")
    if last.get("tool_calls") and last["content"]:
        log.warning("A chat's answer has tool calls. Only its text is scored.")
    return value[:-1], [last["content"]]


def with_system(chat: list[Message], system: str | None) -> list[Message]:
    if system is None or chat[0]["role"] == "system":
        return chat
    return [{"role": "system", "content": system}, *chat]


def in_parts(message: Message) -> Message:
    """As a vision model's template takes it. Unless it has an order, its images come first."""
    parts = message.get(PARTS)
    if parts is None:
        parts = [None] * len(message.get(IMAGES, ()))
        if message["content"] or not parts:
            parts.append(message["content"])
    content = [{"type": "image"} if t is None else {"type": "text", "text": t} for t in parts]
    return message | {"content": content}


def without_order(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != PARTS}


def texts_of(message: Message) -> list[str]:
    if PARTS not in message:
        return [message["content"]]
    return [part for part in message[PARTS] if part is not None]


def with_texts(message: Message, texts: Iterator[str]) -> Message:
    """Takes as many from `texts` as `texts_of` gives."""
    if PARTS not in message:
        return message | {"content": next(texts)}
    parts = [None if part is None else next(texts) for part in message[PARTS]]
    return message | {PARTS: parts, "content": "\n".join(texts_of({PARTS: parts}))}


def _without_nulls(value: Any) -> Any:
    """A table has nulls for absent keys, and chat templates test whether a key is there.

    Within a tool call's arguments, a null is a value like any other.
    """
    if isinstance(value, dict):
        return {
            key: item if key == "arguments" else _without_nulls(item)
            for key, item in value.items()
            if item is not None
        }
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _message(number: int, message: Any) -> Message:
    if isinstance(message, dict) and "role" not in message:
        message = {KEYS.get(key.casefold(), key): value for key, value in message.items()}
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RowError("bad_row", f"message {number} has no role; messages have role and content")
    role = message["role"].strip().casefold()
    message["role"] = ROLES.get(role, role)
    content = message.get("content", "" if message["role"] == "assistant" else None)
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        _refuse_other_media(number, content)
        image_parts = [part for part in content if part.get("type") in IMAGE_PARTS]
        if image_parts:  # one that names no source is a place for an image from a column
            message = message | {IMAGES: [source_of({"url": None} | part) for part in image_parts]}
            message[PARTS] = [None if p in image_parts else str(p.get("text")) for p in content]
        texts = [part.get("text") for part in content if part.get("type") not in IMAGE_PARTS]
        content = "\n".join(map(str, texts)) if None not in texts else None
    if not isinstance(content, str):
        raise RowError("bad_row", f"the content of message {number} is not text")
    return message | {"content": content}


def _refuse_other_media(number: int, parts: list[dict[str, Any]]) -> None:
    """Their types have many spellings, such as `input_audio` and `video_url`."""
    for kind in OTHER_MEDIA:
        if any(kind in str(part.get("type")) for part in parts):
            problem = f"message {number} has {kind}, which is not supported"
            raise RowError("bad_row", problem)
