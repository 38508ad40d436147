"""Decides, once for the job and before any weights load, how rows become prompts."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from jinja2 import TemplateSyntaxError

from engine import Vision
from pipeline.base.errors import JobError
from pipeline.base.paths import local_path
from pipeline.config.legacy import warn_of_old_rule
from pipeline.config.schema import Config, Prompt
from pipeline.parsing.reasoning import left_open, will_reason
from pipeline.prompts import openai_batch
from pipeline.prompts.chat_template import ChatTemplate, Dropped
from pipeline.prompts.chats import CHAT_NAMES
from pipeline.prompts.expressions import Expression
from pipeline.prompts.fewshot import Shots, as_turns
from pipeline.prompts.image_columns import image_column
from pipeline.prompts.jinja_source import names_in
from pipeline.prompts.prefill import prefill_names
from pipeline.prompts.probe import messages_of
from pipeline.prompts.reasoning_warnings import warn_of_reasoning
from pipeline.prompts.rules import OLD_RULES, RULES, Rules
from pipeline.prompts.sandbox import Cells
from pipeline.prompts.template import SHOTS, Template, template_names
from pipeline.sources.source import PROMPT_NAMES, Columns, match_column

log = logging.getLogger(__name__)

EXAMPLE = "Hello"  # the user's message in the chat that a template is tried on


@dataclass(frozen=True)
class PromptPlan:
    column: str | None  # None with a template
    template: str | None
    names: dict[str, str]  # each name that is read -> its column
    truncate_column: str | None
    chat: bool
    images: str | None = None  # their column
    answers: str | None = None  # the column of continuations or choices
    shots: Shots | None = None
    batch: bool = False  # the rows are lines of an OpenAI Batch file
    system: str | None = None  # the column of system messages
    tools: str | None = None  # their column
    rules: Rules = RULES
    where: tuple[str, ...] = ()  # the columns that `where` reads
    has_images: bool = False  # in their column, or in chats; if not, no tower is loaded
    prefill: dict[str, str] = dataclasses.field(default_factory=dict)  # its `names`
    reasons: bool = False  # the chat template lets the model reason first
    opens_thought: bool = False  # the prompt ends inside the reasoning
    whole_chats: bool = False  # they may end with an answer, since none is to follow

    @classmethod
    def of_no_rows(cls, config: Config, columns: Columns) -> "PromptPlan":
        batch = openai_batch.is_batch(config, columns.schema.names)
        return cls(None, None, {}, None, chat=False, batch=batch)

    @property
    def columns(self) -> set[str]:
        others = [self.images, self.answers, self.system, self.tools]
        return {*self.names.values(), *filter(None, others), *self.where, *self.prefill.values()}

    def __str__(self) -> str:
        if self.batch:
            origin = "OpenAI Batch requests"
        elif self.template is None:
            origin = f"the column {self.column!r}"
        else:
            origin = "the template"
        if not self.shots and SHOTS in names_in(self.template or "") - self.names.keys():
            origin += " (zero-shot)"
        others = {"images": self.images, "system messages": self.system, "tools": self.tools}
        for what, column in others.items():
            if column:
                origin += f" and the {what} in {column!r}"
        return f"{origin}, {'through the' if self.chat else 'with no'} chat template"


def read_template(settings: Prompt) -> str | None:
    if settings.template_file is None:
        return settings.template
    path = local_path(settings.template_file, "prompt.template_file")
    try:
        # Editors end a file with a newline that nobody means as part of the prompt.
        return path.read_text("utf-8-sig").removesuffix("\n")
    except (OSError, UnicodeError) as error:
        raise JobError(f"Cannot read prompt.template_file: {error}") from None


def plan_prompts(
    config: Config,
    template: str | None,
    columns: Columns,
    tokenizer: Any,
    vision: Vision | None = None,
    shots: Shots | None = None,
) -> PromptPlan:
    settings = config.prompt
    answers = _answers(config, columns)
    rules = OLD_RULES if config.legacy else RULES
    if settings.special_tokens == "text" and not tokenizer.is_fast:
        raise JobError("prompt.special_tokens=text needs a tokenizer with a tokenizer.json.")
    if config.pooling.prompt_name and template is not None:
        raise JobError("pooling.prompt_name and prompt.template both give the prompt; keep one.")
    images = image_column(settings, columns, vision)
    in_turns = shots is not None and config.fewshot.answer_template is not None
    if shots and template is None and not in_turns:
        raise JobError(
            "fewshot.n needs a prompt.template that uses shots, or fewshot.answer_template."
        )
    batch = openai_batch.is_batch(config, columns.schema.names)
    kind: str | None
    if batch:
        names = {name: name for name in openai_batch.COLUMNS if name in columns.schema.names}
        column = "body"
        kind = None
    elif template is None:
        column = settings.column or _detect(config, columns, {images, answers})
        column = columns.find(column, "prompt.column")
        names = {column: column}
        kind = _kind(columns.schema.field(column))
    else:
        column = None
        kind = "text"
        sees_shots = shots is not None and not in_turns
        names = template_names(rules.template, template, columns, sees_shots)

    if shots and in_turns:
        if batch or images:
            raise JobError("fewshot.answer_template cannot go with images or a Batch file.")
        question = _prompt_of(column, template, names)
        shots = as_turns(shots, question, str(config.fewshot.answer_template))
    if shots and shots.match:
        names[shots.match] = columns.find(shots.match, "fewshot.match")
    cut = settings.truncate_column
    if cut:
        cut = columns.find(cut, "prompt.truncate_column")
        if cut not in names.values():
            raise JobError(f"prompt.truncate_column is {cut!r}, which the prompt does not use.")
    chat = _uses_chat(config, tokenizer, column, kind, bool(images))
    reasons = False
    opens_thought = False
    if chat:
        chat_template = rules.chat_template(
            settings, tokenizer, bool(vision and vision.images_first)
        )
        example = _try_chat_template(config, chat_template, strict=kind == "text")
        if example is not None:
            example += settings.prefill or ""
            reasons = will_reason(chat_template.source, example)
            # A marker in the system message opens nothing, and a Batch line has its own switches.
            opens_thought = not batch and bool(left_open(example.rpartition(EXAMPLE)[2]))
        if reasons:
            warn_of_reasoning(config, chat_template.source)
    elif settings.date != Prompt.date:
        log.warning("Warning: prompt.date has no effect, since no chat template is in use.")
    plan = PromptPlan(column, template, names, cut, chat, images, answers, shots, batch)
    prefill = prefill_names(settings.prefill, columns)
    plan = dataclasses.replace(plan, prefill=prefill, reasons=reasons, opens_thought=opens_thought)
    system = _column_beside_chat(config, columns, plan, "system", settings.system_column)
    tools = _column_beside_chat(config, columns, plan, "tools", settings.tools_column)
    where = _where_columns(config, columns)
    plan = dataclasses.replace(plan, system=system, tools=tools, rules=rules, where=where)
    return dataclasses.replace(plan, whole_chats=config.task.pools)


def _where_columns(config: Config, columns: Columns) -> tuple[str, ...]:
    if config.where is None:
        return ()
    return tuple(Expression(config.where, "where", columns.schema.names).names.values())


def _prompt_of(
    column: str | None, template: str | None, names: dict[str, str]
) -> Callable[[Cells], Any]:
    """An example's columns may be spelled in another letter case than the job's."""
    compiled = None if template is None else Template(template)

    def prompt(example: Cells) -> Any:
        spelled = {name: match_column(name, list(example)) for name in names.values()}
        row = {name: example[own] if own else None for name, own in spelled.items()}
        return compiled.render(row, names, []) if compiled else row[str(column)]

    return prompt


def _column_beside_chat(
    config: Config, columns: Columns, plan: PromptPlan, name: str, setting: str | None
) -> str | None:
    """The column `system` or `tools`. Beside a chat, its name is enough."""
    key = f"prompt.{name}_column"
    if _is_named(setting):
        if plan.batch:
            raise JobError(f"{key} does not apply to a Batch file, whose bodies hold everything.")
        return columns.find(str(setting), key)
    found = match_column(name, columns.schema.names)
    if setting is None or found is None or found in plan.columns or plan.column is None:
        return None
    if plan.batch or not (plan.chat and _may_hold_chats(columns, plan.column)):
        log.warning(
            "Warning: the column %r does not go into the prompts, which are no column of chats. "
            "%s=%s uses it, and %s=null silences this.",
            *(found, key, found, key),
        )
        return None
    if config.legacy:
        warn_of_old_rule(f"the column {found!r} is ignored")
        return None
    return found


def _is_named(column_setting: str | None) -> bool:
    return column_setting not in (None, "auto")


def _may_hold_chats(columns: Columns, column: str) -> bool:
    by_name = column.strip().casefold() in CHAT_NAMES
    return by_name or column in columns.as_json or _kind(columns.schema.field(column)) == "chat"


def _answers(config: Config, columns: Columns) -> str | None:
    settings = config.prompt
    if settings.continuation_column:
        return columns.find(settings.continuation_column, "prompt.continuation_column")
    if settings.pair_column:
        return columns.find(settings.pair_column, "prompt.pair_column")
    if config.task.name == "choose" and not settings.choices:
        return columns.find(settings.choices_column or "choices", "prompt.choices_column")
    return None


def _uses_chat(
    config: Config, tokenizer: Any, column: str | None, kind: str | None, has_images: bool
) -> bool:
    settings = config.prompt
    has_template = bool(settings.chat_template or tokenizer.chat_template)
    needs_chat = {
        "prompt.chat=true": settings.chat is True,
        f"The column {column!r}, which holds chats,": kind == "chat",
        "fewshot.answer_template": bool(config.fewshot.n and config.fewshot.answer_template),
        "prompt.system": settings.system is not None,
        "prompt.system_column": _is_named(settings.system_column),
        "prompt.tools_column": _is_named(settings.tools_column),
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


def _kind(field: pa.Field) -> str | None:
    """What a column could hold as a prompt: "text", "chat" or "ids"."""
    item = getattr(field.type, "value_type", field.type)
    if field.name.casefold() == "messages" or (item != field.type and pa.types.is_struct(item)):
        return "chat"
    if pa.types.is_nested(field.type):
        return "ids" if pa.types.is_integer(item) else None
    return "text" if item in (pa.string(), pa.large_string(), pa.string_view()) else None


def _detect(config: Config, columns: Columns, taken: set[str | None]) -> str:
    names = columns.schema.names
    for setting in filter(_is_named, (config.prompt.system_column, config.prompt.tools_column)):
        taken = taken | {match_column(str(setting), names)}
    found = [name for name in names if name.strip().casefold() in PROMPT_NAMES]
    found = found or [name for name in names if name.strip().casefold() in CHAT_NAMES]
    found = found or [
        field.name for field in columns.schema if _kind(field) and field.name not in taken
    ]
    if found and set(found) <= {"method", "url"} and "body" in names and not config.legacy:
        raise JobError(
            "The data looks like an OpenAI Batch file, which needs task=generate and a custom_id "
            "on its lines. If it is none, set prompt.column."
        )
    if len(found) != 1:
        raise JobError(
            f"It is ambiguous which column holds the prompt. The columns are {names}. "
            "Set prompt.column or prompt.template. If a CSV has no header, set csv.header_line=0."
        )
    return found[0]


def _try_chat_template(config: Config, template: ChatTemplate, strict: bool) -> str | None:
    """Text prompts all make this same chat, so for them any failure would be every row's."""
    settings = config.prompt
    if template.source == settings.chat_template and "{" not in template.source:
        raise JobError(
            f"prompt.chat_template={template.source} is no template, nor the name of one."
        )
    try:
        template.check()
        text = template.render([{"role": "user", "content": EXAMPLE}])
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
