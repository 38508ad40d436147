"""Applies the chat template, so that a prompt holds all that it was given and never varies."""

import contextlib
import datetime
import functools
import json
import logging
import re
from typing import Any, NamedTuple

from pipeline.base.errors import JobError, suggest
from pipeline.config.schema import Prompt
from pipeline.prompts.chats import IMAGES, Message, in_parts, with_system
from pipeline.prompts.jinja_source import names_in, require_no_randomness
from pipeline.prompts.probe import TURNS, Probe, messages_of
from pipeline.prompts.tool_calls import (
    as_json_values,
    map_calls,
    with_object_arguments,
    with_text_arguments,
    with_tool_calls,
)

log = logging.getLogger(__name__)

# Transformers acts on these itself.
OWN_OPTIONS = {"add_generation_prompt", "continue_final_message", "chat_template"}
ADDRESS = re.compile(r" at 0x[0-9a-f]+>", re.IGNORECASE)  # as in `<generator object f at 0x7f…>`
KEPT_SHAPES = 256
# Transformers removes a null content before the template sees it, so the template restores it.
NULL_CONTENT = (
    "{% set restored = namespace(messages=[]) %}{% for m in messages %}"
    "{% set m = dict(m, content=none) if m.tool_calls and not m.content else m %}"
    "{% set restored.messages = restored.messages + [m] %}"
    "{% endfor %}{% set messages = restored.messages %}\n"
)


class CallFormat(NamedTuple):
    """Templates differ in how they take a tool call, and do not say how."""

    text_arguments: bool = False  # else an object
    null_content: bool = False  # else "", beside calls that come with no text


CALL_FORMATS = [
    CallFormat(),
    CallFormat(text_arguments=True),
    CallFormat(null_content=True),
    CallFormat(text_arguments=True, null_content=True),
]


class Dropped(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(f"it leaves out {what}")
        self.what = what


def template_sources(settings: Prompt, tokenizer: Any) -> list[str]:
    """A tokenizer can have several, such as one for chats with tools."""
    if settings.chat_template:
        return [tokenizer.get_chat_template(settings.chat_template)]
    own = tokenizer.chat_template
    return list(own.values()) if isinstance(own, dict) else [own or ""]


class ChatTemplate:
    def __init__(self, settings: Prompt, tokenizer: Any, only_parts: bool) -> None:
        """With `only_parts`, even a message with no image goes to the template as a list."""
        self._settings = settings
        self._tokenizer = tokenizer
        self._only_parts = only_parts
        self.source = "\n".join(template_sources(settings, tokenizer))
        self._options = {"add_generation_prompt": True, "chat_template": settings.chat_template}
        self._options |= settings.chat_template_kwargs
        self.continues = bool(self._options.get("continue_final_message"))
        self._preamble = fixed_clock(settings.date, self.source + str(self._options))
        self._passed: dict[str, CallFormat] = {}  # by the shape of the probe
        self._warn_once = functools.cache(log.warning)

    def check(self) -> None:
        """Refuses the job for what is wrong whatever the rows are."""
        require_no_randomness(self.source, "The chat template")
        names = names_in(self.source)
        for name in sorted(self._settings.chat_template_kwargs.keys() - names - OWN_OPTIONS):
            raise JobError(
                f"prompt.chat_template_kwargs.{name} would have no effect, since the chat template "
                f"does not use it.{suggest(name, sorted(names))} Remove it, or set "
                "prompt.chat_template."
            )
        if self._settings.date != Prompt.date and not self._preamble:
            log.warning("Warning: prompt.date has no effect: the chat template reads no clock.")

    def render(self, chat: list[Message], tools: list[Any] | None = None) -> str:
        """Raises Dropped, or whatever the template does."""
        convert = "function_call" not in self.source
        chat = [with_tool_calls(m, convert) for m in with_system(chat, self._settings.system)]
        tools = as_json_values(tools) if tools else None
        text = self._apply_checked(chat, tools)
        self._refuse_addresses(text, chat, tools)
        return text

    def _refuse_addresses(self, text: str, chat: list[Message], tools: list[Any] | None) -> None:
        """An address in memory may stand in the prompt only if the template was given it."""
        addresses = {address.lower() for address in ADDRESS.findall(text)}
        if addresses:
            given = ADDRESS.findall(repr([chat, tools, self._options, self.source]))
            if addresses - {address.lower() for address in given}:
                raise ValueError("it prints a Python object, whose address differs at each launch")

    def _apply_checked(self, chat: list[Message], tools: list[Any] | None) -> str:
        """Most rows have a shape whose probe has passed, and so are rendered only once."""
        probe = Probe(chat, tools)
        known_format = self._passed.get(probe.shape())
        if known_format is not None:
            # A row that fails gets a probe of its own, so that no other row sways its error.
            with contextlib.suppress(Exception):
                return self._apply(chat, tools, known_format)
        return self._apply(chat, tools, self._call_format(probe))

    def _call_format(self, probe: Probe) -> CallFormat:
        """The first in which the template shows everything."""
        has_calls = any("tool_calls" in message for message in probe.chat)
        missing: list[str] = []
        for call_format in CALL_FORMATS if has_calls else CALL_FORMATS[:1]:
            try:
                text = self._apply(probe.chat, probe.tools, call_format)
            except Exception:  # the template is a program, and can raise anything
                continue
            if not probe.garbles_arguments(text, call_format.text_arguments):
                missing = probe.missing_from(text)
                if not missing:
                    if len(self._passed) >= KEPT_SHAPES:
                        self._passed.clear()
                    self._passed[probe.shape()] = call_format
                    return call_format
        self._refuse_if_dropped(missing)
        return CallFormat()  # if the template failed, the row itself will show how

    def _refuse_if_dropped(self, missing: list[str]) -> None:
        # No model's template skips the user. One that the job brings and does so picks its turns
        # on purpose, as `messages[-1]` does.
        if self._settings.chat_template and messages_of("user") in missing:
            self._warn_once("Warning: prompt.chat_template leaves out some of the user's messages.")
            missing = [what for what in missing if what not in TURNS]
        if missing:
            raise Dropped(missing[0])

    def _apply(self, chat: list[Message], tools: list[Any] | None, call_format: CallFormat) -> str:
        spell = with_text_arguments if call_format.text_arguments else with_object_arguments
        chat = [map_calls(message, spell) for message in chat]
        preamble = self._preamble + (NULL_CONTENT if call_format.null_content else "")
        return self._transformers(chat, tools, preamble)

    def _transformers(self, chat: list[Message], tools: list[Any] | None, preamble: str) -> str:
        options: dict[str, Any] = self._options | ({"tools": tools} if tools else {})
        if self.continues and "add_generation_prompt" not in self._settings.chat_template_kwargs:
            is_begun = chat[-1]["role"] == "assistant"
            options["add_generation_prompt"] = not is_begun
            if not is_begun:
                del options["continue_final_message"]
        if preamble:
            chosen = self._tokenizer.get_chat_template(
                options["chat_template"], options.get("tools")
            )
            options["chat_template"] = preamble + chosen
        messages = [in_parts(m) if self._only_parts or IMAGES in m else m for m in chat]
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)


def fixed_clock(date: str, formats: str) -> str:
    """Jinja that redefines `strftime_now`, for the directives that occur in `formats`.

    Transformers lets only plain data into a template, so a function cannot be passed.
    """
    if "strftime_now" not in formats:
        return ""
    moment = datetime.datetime.fromisoformat(date)
    moment = moment.replace(tzinfo=moment.tzinfo or datetime.UTC)
    directives = sorted(set(re.findall(r"%[-_0^]?[A-Za-z]", formats)))
    values = {directive: moment.strftime(directive) for directive in directives}
    values["%s"] = str(int(moment.timestamp()))  # the C library would use the local time zone
    filters = "".join(f"|replace('{key}', {json.dumps(value)})" for key, value in values.items())
    return (
        "{% macro strftime_now(format) %}{% for part in format.split('%%') %}"
        "{{ part" + filters + " }}{{ '' if loop.last else '%' }}"
        "{% endfor %}{% endmacro %}\n"
    )
