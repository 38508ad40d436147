"""Decides, once for the job and before any weights load, how rows become prompts."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from engine import Vision
from pipeline.base.errors import JobError
from pipeline.base.paths import local_path
from pipeline.config.legacy import warn_of_old_rule
from pipeline.config.schema import Config, Prompt
from pipeline.prompts import openai_batch
from pipeline.prompts.chat_use import ReasoningTraits, try_chat_template, uses_chat
from pipeline.prompts.expressions import Expression
from pipeline.prompts.fewshot import Shots, as_turns
from pipeline.prompts.image_columns import image_column
from pipeline.prompts.jinja_source import names_in
from pipeline.prompts.prefill import prefill_names
from pipeline.prompts.prompt_columns import (
    answers_column,
    detect_prompt_column,
    is_named,
    may_hold_chats,
    prompt_kind,
)
from pipeline.prompts.rules import OLD_RULES, RULES, Rules
from pipeline.prompts.sandbox import Cells
from pipeline.prompts.template import SHOTS, Template, template_names
from pipeline.sources.source import Columns, match_column

log = logging.getLogger(__name__)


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
    answers = answers_column(config, columns)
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
        column = settings.column or detect_prompt_column(config, columns, {images, answers})
        column = columns.find(column, "prompt.column")
        names = {column: column}
        kind = prompt_kind(columns.schema.field(column))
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
    chat = uses_chat(config, tokenizer, column, kind, bool(images))
    traits = ReasoningTraits()
    if chat:
        only_parts = bool(vision and vision.images_first)
        chat_template = rules.chat_template(settings, tokenizer, only_parts)
        traits = try_chat_template(config, chat_template, strict=kind == "text")
    elif settings.date != Prompt.date:
        log.warning("Warning: prompt.date has no effect, since no chat template is in use.")
    plan = PromptPlan(
        column=column,
        template=template,
        names=names,
        truncate_column=cut,
        chat=chat,
        images=images,
        answers=answers,
        shots=shots,
        batch=batch,
        rules=rules,
        prefill=prefill_names(settings.prefill, columns),
        reasons=traits.reasons,
        opens_thought=traits.opens_thought and not batch,  # a Batch line has its own switches
        whole_chats=config.task.pools,
    )
    return dataclasses.replace(
        plan,
        system=_column_beside_chat(config, columns, plan, "system", settings.system_column),
        tools=_column_beside_chat(config, columns, plan, "tools", settings.tools_column),
        where=_where_columns(config, columns),
    )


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
    if is_named(setting):
        if plan.batch:
            raise JobError(f"{key} does not apply to a Batch file, whose bodies hold everything.")
        return columns.find(str(setting), key)
    found = match_column(name, columns.schema.names)
    if setting is None or found is None or found in plan.columns or plan.column is None:
        return None
    if plan.batch or not (plan.chat and may_hold_chats(columns, plan.column)):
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
