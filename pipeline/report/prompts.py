"""The prompts that a run's model read. Those that it did not store are rendered again."""

import functools
import logging
from pathlib import Path
from typing import Any

from engine import EngineError
from pipeline.base.errors import JobError
from pipeline.base.redaction import was_redacted
from pipeline.config.legacy import under_format
from pipeline.config.validation import validate
from pipeline.prepare.implementation import open_as_before
from pipeline.prepare.job import plan_inputs
from pipeline.prompts.fewshot import open_examples
from pipeline.sources.source import Columns
from pipeline.store.contents import Contents
from pipeline.tasks.registry import task_class
from pipeline.tasks.task import Task

IDENTITY = ("model", "tokenizer", "adapter")


class Prompts:
    def __init__(self, run: Contents) -> None:
        self._run = run
        self.problem: str | None = None  # why some could not be rendered again

    def of(self, record: dict[str, Any]) -> str | None:
        manifest = self._run.manifest
        if manifest.settings.get("prompt.store"):
            return record["rendered_prompt"]
        if record["request_hash"] is None or self._task is None:
            return None
        if self._task.config.prompt.has_turns:
            self.problem = "A run with turns keeps its last prompts only under prompt.store."
            return None
        row = {name: record[stored] for stored, name in manifest.carried.items()}
        samples, _ = self._task.start(record["row_index"], row, Path())
        for sample in samples:
            if sample.record["request_hash"] == record["request_hash"]:  # so it is the same prompt
                return sample.record["rendered_prompt"]
        self.problem = self._lost_url() or "The stored columns do not give the same requests again."
        return None

    @functools.cached_property
    def _task(self) -> Task | None:
        logging.disable(logging.WARNING)  # the run has given these warnings already
        try:
            return _task_of(self._run)
        except (JobError, EngineError, OSError) as error:
            self.problem = self._lost_url() or str(error)
            return None
        finally:
            logging.disable(logging.NOTSET)

    def _lost_url(self) -> str | None:
        """Some servers give the same file without the query, so this is asked only on failure."""
        url = self._run.manifest.settings.get("fewshot.data")
        if not url or not was_redacted(url):
            return None
        return (
            f"They need the examples at fewshot.data={url}, but a run stores no URL's query or "
            "password, which may be secret."
        )


def _task_of(run: Contents) -> Task:
    manifest = run.manifest
    # A folder may be a stranger's, so no code is run and no image is read on its word.
    changes: dict[str, Any] = {"trust_remote_code": False, "where": None, "skip_rows": []}
    changes["prompt"] = manifest.config["prompt"] | {"store": True}
    config = under_format(validate(manifest.config | changes), manifest.format_version)
    template = manifest.fingerprints.get("prompt.template")
    files = open_as_before(config, manifest.commits, manifest, run.storage)
    examples = open_examples(config, template, manifest.commits.get("fewshot"))
    inputs = Columns(manifest.input_schema, frozenset(manifest.json_columns))
    plan = plan_inputs(config, template, inputs, manifest.rows, files, examples)
    identity = {name: manifest.fingerprints.get(name) for name in IDENTITY}
    model = files.describe(identity, manifest.dtype)
    return task_class(config)(config, model, plan, files.tokenizer, lambda _: "it is not read")
