"""Lines of an OpenAI Batch file: their prompts and their settings."""

import functools
import logging
from collections.abc import Collection
from typing import Any

from pipeline.base import json_text
from pipeline.base.errors import RowError
from pipeline.config.schema import Config
from pipeline.parsing.answers import Offer
from pipeline.prompts import tool_choice

log = logging.getLogger(__name__)

COLUMNS = ("custom_id", "url", "body")
# Ours by the same name. The second line is vLLM's.
SAME = {"max_tokens", "temperature", "top_p", "n", "seed", "stop", "presence_penalty"}
SAME |= {"frequency_penalty", "top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos"}
SAME |= {"stop_token_ids", "logit_bias"}
TRANSLATED = {"model", "messages", "prompt", "tools", "logprobs", "top_logprobs"}
TRANSLATED |= {"max_completion_tokens", "response_format", "tool_choice", "parallel_tool_calls"}
EFFORT = "reasoning_effort"
FOR_THE_TEMPLATE = (EFFORT, "continue_final_message", "add_generation_prompt")
TRANSLATED |= {"chat_template_kwargs", *FOR_THE_TEMPLATE}
ONLY_FOR_CHATS = ["messages", "tools", "chat_template_kwargs", *FOR_THE_TEMPLATE]
BOOKKEEPING = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
# Values that ask for nothing but what happens anyway.
IDLE: dict[str, Any] = {"stream": False, "echo": False, "best_of": 1}

_warn_once = functools.cache(log.warning)


def is_batch(config: Config, names: Collection[str]) -> bool:
    """Whether data with these columns is a Batch file. `PromptPlan.batch` keeps the answer."""
    prompt = config.prompt
    if prompt.column or prompt.template or prompt.template_file:
        return False
    return config.task.name in ("generate", "embed") and "custom_id" in names and "body" in names


def prompt_of(row: dict[str, Any]) -> Any:
    body = body_of(row)
    url = row.get("url")
    if is_embedding(row):
        raise RowError("bad_row", "the line asks for an embedding, and its url needs task=embed")
    if url is not None and not str(url).endswith("/completions"):
        raise RowError("bad_row", f"url is {url}; only chat completions and completions are served")
    chat = is_chat(url) if url else "messages" in body
    if chat and not isinstance(body.get("messages"), list):
        raise RowError("bad_row", "body.messages is not a list")
    for name in ["prompt"] if chat else ONLY_FOR_CHATS:
        if name in body:
            raise RowError("bad_params", f"body.{name} does not belong to this kind of request")
    prompt = body.get("messages" if chat else "prompt")
    if chat or not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return prompt
    if len(prompt) > 1:
        raise RowError("bad_params", "body.prompt lists several prompts; give each its own line")
    return prompt[0]


def is_chat(url: str) -> bool:
    return url.endswith("/chat/completions")


def is_embedding(row: dict[str, Any]) -> bool:
    url = row.get("url")
    return str(url).endswith("/embeddings") if url else "input" in body_of(row)


def offer_of(row: dict[str, Any]) -> Offer:
    return tool_choice.offer_of(body_of(row))


def tools_of(row: dict[str, Any]) -> Any:
    """With `tool_choice` at none, the model is not shown them."""
    return offer_of(row).tools or None


def template_options_of(row: dict[str, Any], template_names: Collection[str]) -> dict[str, Any]:
    """The line's own `chat_template_kwargs`, for a template that reads these names."""
    body = body_of(row)
    own = body.get("chat_template_kwargs", {})
    if not isinstance(own, dict) or "chat_template" in own:
        raise RowError("bad_params", "body.chat_template_kwargs must hold the template's options")
    options = {name: body[name] for name in FOR_THE_TEMPLATE if name in body}
    has_only_a_switch = "enable_thinking" in template_names and EFFORT not in template_names
    if EFFORT in options and has_only_a_switch:
        options["enable_thinking"] = options.pop(EFFORT) != "none"
    return options | {name: value for name, value in own.items() if value is not None}


def require_known_fields(body: dict[str, Any], known: Collection[str]) -> None:
    for name in sorted(body.keys() - known):
        if name in BOOKKEEPING:
            _warn_once("body.%s has no effect here.", name)
        elif name not in IDLE or body[name] != IDLE[name]:
            raise RowError("bad_params", f"body.{name} is not supported")


def settings_of(row: dict[str, Any]) -> dict[str, Any]:
    if is_embedding(row):
        return {}
    body = body_of(row)
    require_known_fields(body, SAME | TRANSLATED)
    settings = {name: body[name] for name in SAME & body.keys()}
    if "max_completion_tokens" in body:
        settings["max_tokens"] = body["max_completion_tokens"]
    logprobs = body.get("logprobs", False)
    if logprobs is not False:
        settings["logprobs"] = body.get("top_logprobs", 0) if logprobs is True else logprobs
    if body.get("top_logprobs") and logprobs is not True:
        raise RowError("bad_params", "body.top_logprobs needs body.logprobs to be true")
    match body.get("response_format"):
        case None | {"type": "text"}:
            pass
        case {"type": "json_object"}:
            settings["json_schema"] = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            settings["json_schema"] = schema
        case other:
            raise RowError("bad_params", f"body.response_format cannot be {str(other)[:200]}")
    offer = tool_choice.offer_of(body)
    if offer.forced:
        if "json_schema" in settings:
            raise RowError("bad_params", "body.response_format cannot go with this tool_choice")
        settings["json_schema"] = tool_choice.forced_schema(offer)
    return settings


def body_of(row: dict[str, Any]) -> dict[str, Any]:
    body = row.get("body")
    try:
        body = json_text.loads(body) if isinstance(body, str) else body
    except ValueError as error:
        raise RowError("bad_row", f"body {error}") from None
    if not isinstance(body, dict):
        raise RowError("bad_row", "body is not an object")
    return {name: value for name, value in body.items() if value is not None}
