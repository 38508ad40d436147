"""Whether a job has any image. One that has none leaves a multimodal model's tower unloaded."""

import contextlib
import dataclasses
from typing import Any

import pyarrow as pa

from pipeline.base.errors import RowError
from pipeline.model.files import ModelFiles
from pipeline.prompts import openai_batch
from pipeline.prompts.chats import IMAGE_PARTS, chat_in, is_chat_name
from pipeline.prompts.plan import PromptPlan
from pipeline.sources.source import Columns, Row, Source
from pipeline.store.manifest import Manifest

ROWS_AT_A_TIME = 64  # one can hold megabytes


def plan_images(
    plan: PromptPlan,
    files: ModelFiles,
    source: Source,
    columns: Columns,
    rows: int,
    manifest: Manifest | None = None,
) -> PromptPlan:
    """Settles `has_images`, and refuses a model that could not use them."""
    if not files.vision:
        return plan
    if not manifest:
        found = _has_images(plan, source, columns, rows)
    elif manifest.has_images is None:
        found = files.sees_images
    else:
        found = manifest.has_images
    if found:
        files.vision.check()
    return dataclasses.replace(plan, has_images=found)


def _has_images(plan: PromptPlan, source: Source, columns: Columns, rows: int) -> bool:
    """The rows are read only if their types leave it open, and only up to the first image."""
    if plan.images:
        return True
    if not plan.column or not (plan.batch or _may_have_parts(columns, plan.column)):
        return False
    wanted = sorted(plan.columns)
    columns = columns.only(wanted)
    for start in range(0, rows, ROWS_AT_A_TIME):
        read = source.read(start, min(start + ROWS_AT_A_TIME, rows), columns, wanted)
        if any(_has_image_part(_prompt_of(plan, row)) for row in read.values):
            return True
    return False


def _may_have_parts(columns: Columns, column: str) -> bool:
    kind = columns.schema.field(column).type
    if not pa.types.is_nested(kind):
        return column in columns.as_json or is_chat_name(column)
    message = getattr(kind, "value_type", kind)
    if not pa.types.is_struct(message):
        return not pa.types.is_integer(message)
    return any(field.type not in (pa.string(), pa.large_string()) for field in message)


def _prompt_of(plan: PromptPlan, row: Row) -> Any:
    """None for a row that is going to fail."""
    if isinstance(row, RowError):
        return None
    with contextlib.suppress(RowError):
        value = openai_batch.prompt_of(row) if plan.batch else row.get(plan.column or "")
        return chat_in(value) if isinstance(value, str) else value
    return None


def _has_image_part(value: Any) -> bool:
    if isinstance(value, dict):
        return value.get("type") in IMAGE_PARTS or any(map(_has_image_part, value.values()))
    return isinstance(value, list) and any(map(_has_image_part, value))
