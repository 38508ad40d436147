"""Which of the data's columns hold the prompts and the answers, and in what form."""

import pyarrow as pa

from pipeline.base.errors import JobError
from pipeline.config.schema import Config
from pipeline.prompts.chats import is_chat_name
from pipeline.sources.source import PROMPT_NAMES, Columns, match_column


def detect_prompt_column(config: Config, columns: Columns, taken: set[str | None]) -> str:
    names = columns.schema.names
    for setting in filter(is_named, (config.prompt.system_column, config.prompt.tools_column)):
        taken = taken | {match_column(str(setting), names)}
    found = [name for name in names if name.strip().casefold() in PROMPT_NAMES]
    found = found or [name for name in names if is_chat_name(name)]
    found = found or [
        field.name for field in columns.schema if prompt_kind(field) and field.name not in taken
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


def answers_column(config: Config, columns: Columns) -> str | None:
    settings = config.prompt
    if settings.continuation_column:
        return columns.find(settings.continuation_column, "prompt.continuation_column")
    if settings.pair_column:
        return columns.find(settings.pair_column, "prompt.pair_column")
    if config.task.name == "choose" and not settings.choices:
        return columns.find(settings.choices_column or "choices", "prompt.choices_column")
    return None


def prompt_kind(field: pa.Field) -> str | None:
    """What a column could hold as a prompt: "text", "chat" or "ids"."""
    item = getattr(field.type, "value_type", field.type)
    if field.name.casefold() == "messages" or (item != field.type and pa.types.is_struct(item)):
        return "chat"
    if pa.types.is_nested(field.type):
        return "ids" if pa.types.is_integer(item) else None
    return "text" if item in (pa.string(), pa.large_string(), pa.string_view()) else None


def is_named(column_setting: str | None) -> bool:
    return column_setting not in (None, "auto")


def may_hold_chats(columns: Columns, column: str) -> bool:
    if is_chat_name(column) or column in columns.as_json:
        return True
    return prompt_kind(columns.schema.field(column)) == "chat"
