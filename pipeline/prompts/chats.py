"""Chats: one form whichever file format they came through, and then their tokens."""

import contextlib
import re
from typing import Any

from pipeline import json_text
from pipeline.config import Prompt
from pipeline.errors import RowError
from pipeline.prompts.images import source_of

Message = dict[str, Any]  # its content is text, and any images are listed under IMAGES
IMAGES = "image sources"
REASONING_START, REASONING_END = "<think>", "</think>"
CHAT_NAMES = ("messages", "conversations", "conversation")  # of columns that hold chats
USUAL_ROLES = ("system", "user", "assistant", "tool")
# ShareGPT's and OpenAI's words for the same things.
KEYS = {"role": "role", "content": "content", "from": "role", "value": "content"}
ROLES = {"human": "user", "observation": "tool", "developer": "system"}
ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")


def chat_in(cell: str) -> str | list[Any]:
    """A CSV can hold a chat only as JSON text. Other text is a plain prompt."""
    try:
        return json_text.loads(cell) if re.match(r"\s*\[\s*[{\]]", cell) else cell
    except ValueError as error:
        raise RowError("bad_row", f"the chat {error}; write it with json.dumps") from None


def clean_chat(chat: list[Any]) -> list[Message]:
    messages = [_message(number, _without_nulls(item)) for number, item in enumerate(chat, 1)]
    if messages[-1]["role"] == "assistant":
        raise RowError("bad_row", "the chat ends with an assistant message: it holds the answer")
    return messages


def with_images(chat: list[Message], sources: list[Any], token: str) -> tuple[list[Message], list]:
    """The chat with a place for each of a column's images, and all of the chat's images."""
    parts = [source for message in chat for source in message.get(IMAGES, ())]
    if not parts:
        if sources and not any(token in message["content"] for message in chat):
            first = next((i for i, m in enumerate(chat) if m["role"] != "system"), 0)
            chat = [m | {IMAGES: sources} if i == first else m for i, m in enumerate(chat)]
        return chat, sources
    if (empty := parts.count(None)) != len(sources):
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
    return value[:-1], [last["content"]]


def reasoning_is_open(text: str) -> bool:
    return text.rfind(REASONING_START) > text.rfind(REASONING_END)


def render_chat(
    settings: Prompt, tokenizer: Any, chat: list[Message], in_parts: bool, tools: Any = None
) -> str:
    if settings.system is not None and chat[0]["role"] != "system":
        chat = [{"role": "system", "content": settings.system}, *chat]
    options = {"add_generation_prompt": True, "chat_template": settings.chat_template}
    options |= settings.chat_template_kwargs | ({"tools": tools} if tools else {})
    messages = list(map(_in_parts, chat)) if in_parts else chat
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    for message in chat:  # many templates pass over a role that they do not know
        if message["role"] not in USUAL_ROLES and message["content"].strip() not in text:
            raise ValueError(f"it leaves out messages with the role {message['role']}")
    return text


def _in_parts(message: Message) -> Message:
    """As a vision model's template takes it. LLaVA's puts images first in any case."""
    images = [{"type": "image"} for _ in message.get(IMAGES, ())]
    text = [{"type": "text", "text": message["content"]}] * bool(message["content"] or not images)
    return message | {"content": images + text}


def _without_nulls(value: Any) -> Any:
    """Arrow pads absent keys with nulls, and chat templates test whether a key is there."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _message(number: int, message: Any) -> Message:
    if isinstance(message, dict) and "role" not in message:
        message = {KEYS.get(key.casefold(), key): value for key, value in message.items()}
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RowError("bad_row", f"message {number} has no role; messages have role and content")
    role = message["role"].strip().casefold()
    message["role"] = ROLES.get(role, role)
    for call in calls if isinstance(calls := message.get("tool_calls"), list) else ():
        # OpenAI gives a call's arguments as JSON text, and chat templates take an object.
        with contextlib.suppress(TypeError, KeyError, ValueError, AttributeError):
            call["function"]["arguments"] = json_text.loads(call["function"]["arguments"])
    content = message.get("content", "" if message["role"] == "assistant" else None)
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        kinds = ("image", "image_url")
        if images := [source_of({"url": None} | p) for p in content if p.get("type") in kinds]:
            message = message | {IMAGES: images}
        texts = [part.get("text") for part in content if part.get("type") not in kinds]
        content = "\n".join(map(str, texts)) if None not in texts else None
    if not isinstance(content, str):
        raise RowError("bad_row", f"the content of message {number} is not text")
    return message | {"content": content}
