"""A run keeps the implementation of its model that it began with."""

import dataclasses
from typing import Any

from engine import BaseCheckpoint, Unsupported
from pipeline.base.errors import JobError
from pipeline.config.schema import Config
from pipeline.model.files import ModelFiles
from pipeline.prompts.image_columns import likely_columns
from pipeline.sources.source import Columns
from pipeline.store.contents import Contents
from pipeline.store.manifest import Manifest
from pipeline.store.storage import Storage


def pinned(config: Config, model_impl: Any) -> Config:
    engine = dataclasses.replace(config.engine, model_impl=model_impl)
    return dataclasses.replace(config, engine=engine)


def open_as_before(
    config: Config, commits: dict[str, str], manifest: Manifest, storage: Storage
) -> ModelFiles:
    """Even if `auto` would now choose otherwise, as it may after an upgrade."""
    try:
        return ModelFiles(pinned(config, manifest.model_impl), commits)
    except Unsupported as error:
        raise JobError(
            f"{storage.root} holds a job that runs with engine.model_impl={manifest.model_impl}. "
            f"{error} Nothing was changed. For another model or implementation, choose another "
            "output."
        ) from None


def may_turn_eager(config: Config, storage: Storage, manifest: Manifest | None) -> bool:
    """The way on for a run whose model failed its comparison at load, and so has no results."""
    if not manifest or (manifest.model_impl, config.engine.model_impl) != ("transformers", "eager"):
        return False
    contents = Contents(storage, manifest)
    return not (contents.parts or contents.damaged or contents.checkpoints.shards())


def refuse_images(config: Config, checkpoint: BaseCheckpoint, inputs: Columns) -> None:
    """Or a multimodal model would answer without having seen them."""
    if checkpoint.model_impl == "native" or not checkpoint.raw.get("vision_config"):
        return
    if column := config.prompt.images or next(iter(likely_columns(inputs)), None):
        raise JobError(
            f"The column {column} holds images, but engine.model_impl={checkpoint.model_impl} "
            "gives a model only text. Choose a model whose images are supported natively, or "
            "remove the column from the data."
        )
