"""Chats: one form whichever file format they came through, and then their tokens."""

from typing import Any

from pipeline.config import Prompt
from pipeline.errors import RowError
from pipeline.model import token_ids

Message = dict[str, Any]


def clean_chat(chat: list[Any]) -> list[Message]:
    messages = [_message(number, _without_nulls(item)) for number, item in enumerate(chat, 1)]
    if messages[-1]["role"] == "assistant":
        raise RowError("bad_row", "the chat ends with an assistant message: it holds the answer")
    return messages


def apply_chat_template(settings: Prompt, tokenizer: Any, chat: list[Message]) -> list[int]:
    if settings.system is not None and chat[0]["role"] != "system":
        chat = [{"role": "system", "content": settings.system}, *chat]
    options = {"add_generation_prompt": True, "chat_template": settings.chat_template}
    options |= settings.chat_template_kwargs
    text = tokenizer.apply_chat_template(chat, tokenize=False, **options)
    return token_ids(tokenizer, text, bool(settings.add_special_tokens))


def _without_nulls(value: Any) -> Any:
    """Arrow pads absent keys with nulls, and chat templates test whether a key is there."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _message(number: int, message: Any) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RowError("bad_row", f"message {number} has no role; messages have role and content")
    content = message.get("content", "" if message["role"] == "assistant" else None)
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        content = "\n".join(map(str, texts)) if None not in texts else None
    if not isinstance(content, str):
        raise RowError("bad_row", f"the content of message {number} is not text")
    return message | {"content": content}
