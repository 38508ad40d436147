"""What a job with turns or an environment must be, and where its first prompts come from."""

import logging
from dataclasses import replace
from typing import Any

from pipeline.base.errors import JobError
from pipeline.config.schema import Config
from pipeline.prompts.plan import PromptPlan
from pipeline.sources.source import Columns

log = logging.getLogger(__name__)


def first_turn_config(config: Config, columns: Columns, tokenizer: Any) -> Config:
    """The config by which to plan the prompts: always chats, and from `turns_column` if set."""
    settings = config.prompt
    if not settings.has_turns:
        return config
    if settings.chat is False or not (settings.chat_template or tokenizer.chat_template):
        raise JobError(
            f"{_key(config)} needs a chat template. Use a chat model or set prompt.chat_template, "
            "and do not set prompt.chat=false."
        )
    if settings.turns_column is None:
        return config
    column = columns.find(settings.turns_column, "prompt.turns_column")
    return replace(config, prompt=replace(settings, column=column, turns_column=None, chat=True))


def require_turns_possible(config: Config, plan: PromptPlan) -> None:
    if not config.prompt.has_turns:
        return
    obstacles = {
        "a Batch file": plan.batch,
        "images": plan.has_images,
        "token ids": plan.names and not plan.chat,
    }
    for name, applies in obstacles.items():
        if applies:
            raise JobError(f"{_key(config)} cannot go with {name}. Give the rows as text or chats.")
    if plan.reasons and not config.splits_answers:
        log.warning(
            "Warning: this chat template lets the model reason first, and later turns will take "
            "its reasoning for its answer. Set parse=[reasoning]."
        )


def _key(config: Config) -> str:
    return "prompt.turns_column" if config.prompt.turns_column else "prompt.environment"
