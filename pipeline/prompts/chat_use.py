"""Whether a job uses the chat template, and what one example shows of that template."""

from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError

from pipeline.base.errors import JobError
from pipeline.config.schema import Config
from pipeline.parsing.reasoning import left_open, will_reason
from pipeline.prompts.chat_template import ChatTemplate, Dropped
from pipeline.prompts.chats import user_message
from pipeline.prompts.probe import messages_of
from pipeline.prompts.prompt_columns import is_named
from pipeline.prompts.reasoning_warnings import warn_of_reasoning

EXAMPLE = "Hello"  # the user's message in the chat that a template is tried on


class ReasoningTraits(NamedTuple):
    reasons: bool = False  # the chat template lets the model reason first
    opens_thought: bool = False  # the prompt ends inside the reasoning


def uses_chat(
    config: Config, tokenizer: Any, column: str | None, kind: str | None, has_images: bool
) -> bool:
    settings = config.prompt
    has_template = bool(settings.chat_template or tokenizer.chat_template)
    needs_chat = {
        "prompt.chat=true": settings.chat is True,
        f"The column {column!r}, which holds chats,": kind == "chat",
        "fewshot.answer_template": bool(config.fewshot.n and config.fewshot.answer_template),
        "prompt.system": settings.system is not None,
        "prompt.system_column": is_named(settings.system_column),
        "prompt.tools_column": is_named(settings.tools_column),
        "prompt.chat_template": settings.chat_template is not None,
        "prompt.chat_template_kwargs": bool(settings.chat_template_kwargs),
    }
    reason = next((reason for reason, applies in needs_chat.items() if applies), None)
    if reason:
        if kind == "ids":
            raise JobError(f"{reason} does not apply to token ids, which pass untouched.")
        if settings.pair_column:
            raise JobError(f"{reason} cannot go with prompt.pair_column, which pairs plain texts.")
        if settings.chat is False:
            raise JobError(f"{reason} needs the chat template, but prompt.chat=false.")
        if not has_template:
            raise JobError(
                f"{reason} needs a chat template, and this tokenizer has none. Use a chat model, "
                "or set prompt.chat_template."
            )
        return True
    judges_answers = config.task.name == "classify" and bool(settings.continuation_column)
    usual = config.task.name == "generate" or has_images or judges_answers
    return settings.chat == "auto" and has_template and kind != "ids" and usual


def try_chat_template(config: Config, template: ChatTemplate, strict: bool) -> ReasoningTraits:
    """Text prompts all make one shape of chat. For them it is `strict`, and refuses any failure."""
    example = _render_example(config, template, strict)
    if example is None:
        return ReasoningTraits()
    example += config.prompt.prefill or ""
    reasons = will_reason(template.source, example)
    if reasons:
        warn_of_reasoning(config, template.source)
    after_message = example.rpartition(EXAMPLE)[2]  # a marker in the system message opens nothing
    return ReasoningTraits(reasons, opens_thought=bool(left_open(after_message)))


def _render_example(config: Config, template: ChatTemplate, strict: bool) -> str | None:
    settings = config.prompt
    if template.source == settings.chat_template and "{" not in template.source:
        raise JobError(
            f"prompt.chat_template={template.source} is no template, nor the name of one."
        )
    try:
        template.check()
        text = template.render([user_message(EXAMPLE)])
    except JobError:
        raise
    except Exception as error:  # the template is a program, and can raise anything
        if isinstance(error, Dropped) and error.what == messages_of("system"):
            raise JobError(
                "The chat template leaves out system messages, so prompt.system would never reach "
                "the model. Put its text into prompt.template, or set prompt.chat_template."
            ) from None
        if strict or isinstance(error, TemplateSyntaxError):
            raise JobError(
                f"The chat template fails: {error}. See prompt.system, prompt.chat_template and "
                "prompt.chat_template_kwargs."
            ) from None
        return None
    return text
