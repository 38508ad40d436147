"""A job, its input, and the checks of them that `plan` makes too."""

from collections import Counter
from dataclasses import dataclass

from pipeline.base.errors import JobError
from pipeline.base.fingerprints import Fingerprints
from pipeline.config.logit_bias import biases_in
from pipeline.config.schema import Config
from pipeline.environment.process import Function
from pipeline.model.files import Model, ModelFiles
from pipeline.prepare import implementation
from pipeline.prepare.reuse import EarlierRuns
from pipeline.prepare.turns import first_turn_config
from pipeline.prompts.fewshot import read_shots
from pipeline.prompts.plan import PromptPlan, plan_prompts
from pipeline.prompts.reasoning_warnings import warn_of_sampling
from pipeline.sources.source import Columns, Rows, Source
from pipeline.sources.watch import DataWatch
from pipeline.store.manifest import (
    Manifest,
)
from pipeline.tasks.columns import OutputColumns
from pipeline.tasks.grammars import check_grammar

RATE_FROM_ROWS = 100


@dataclass(frozen=True)
class Job:
    """All that a worker is told. It is plain data."""

    config: Config
    model: Model
    prompts: PromptPlan
    inputs: Columns
    outputs: OutputColumns
    run_id: str
    environment: Function | None = None


class ModelWatch:
    """Workers load a local model long after it was hashed, and again when they are restarted."""

    def __init__(self, files: ModelFiles, fingerprints: Fingerprints) -> None:
        self._files = files
        self._fingerprints = fingerprints
        self.identity = files.identify(fingerprints)

    def require_same(self) -> None:
        for name, fingerprint in self._files.identify(self._fingerprints).items():
            if fingerprint != self.identity[name]:
                raise JobError(
                    f"The files of the {name} changed during the run, and no row was computed with "
                    "the new ones. Restore them, and the run resumes. For the new ones, choose "
                    "another output."
                )


class Input:
    """A run's rows, shard by shard, and the results that it may reuse."""

    def __init__(
        self,
        source: Source,
        earlier: EarlierRuns,
        job: Job,
        manifest: Manifest,
        data_watch: DataWatch,
        model_watch: ModelWatch,
    ) -> None:
        self.earlier = earlier
        self._source = source
        self._manifest = manifest
        self._wanted = wanted_columns(job.config, job.prompts, job.inputs)
        self._columns = job.inputs.only([*self._wanted, *job.outputs.carried.values()])
        self._has_images = job.prompts.has_images
        self._data_watch = data_watch
        self._model_watch = model_watch

    def read(self, shard: int) -> Rows:
        start, stop = self._manifest.cuts[shard : shard + 2]
        with self._data_watch.reading():
            rows = self._source.read(start, stop, self._columns, self._wanted)
        if len(rows.values) != stop - start:
            raise JobError("The data changed during the run. Restore it, and the run resumes.")
        if self._has_images:
            return Rows(rows.values, rows.table, [*map(self._source.folder_of, range(start, stop))])
        return rows

    def require_same_data(self) -> None:
        self._data_watch.require_same_content()

    def require_same_model(self) -> None:
        self._model_watch.require_same()


def plan_inputs(
    config: Config,
    template: str | None,
    inputs: Columns,
    rows: int,
    files: ModelFiles,
    examples: Source | None,
) -> PromptPlan:
    check_grammar(config.sampling)
    if max(config.sampling.stop_token_ids, default=0) >= files.checkpoint.vocab_size:
        raise JobError("sampling.stop_token_ids has an id outside the model's vocabulary.")
    if max(dict(biases_in(config.sampling.logit_bias)), default=0) >= files.checkpoint.vocab_size:
        raise JobError("sampling.logit_bias has an id outside the model's vocabulary.")
    last = max(config.skip_rows, default=-1)
    if last >= rows:
        raise JobError(f"skip_rows has {last}, but the data has {rows:,} rows, from 0.")
    if not rows:
        return PromptPlan.of_no_rows(config, inputs)
    implementation.refuse_images(config, files.checkpoint, inputs)
    shots = read_shots(config, examples) if examples else None
    config = first_turn_config(config, inputs, files.tokenizer)
    prompts = plan_prompts(config, template, inputs, files.tokenizer, files.vision, shots)
    wanted_columns(config, prompts, inputs)
    if config.task.name == "generate" and not prompts.batch:  # a Batch line has its own settings
        warn_of_sampling(config.sampling, prompts.reasons)
    return prompts


def wanted_columns(config: Config, prompts: PromptPlan, inputs: Columns) -> list[str]:
    names = config.sampling.from_columns if inputs.schema.names else ()
    wanted = {*prompts.columns, *(inputs.find(name, "sampling.from_columns") for name in names)}
    return sorted(inputs.schema.names if config.prompt.environment else wanted)


def too_many_errors(
    failed: Counter[str], admitted: int, limit: float, example: str | None = None
) -> str | None:
    failed = failed - Counter(skipped=failed["skipped"])  # those were asked for
    errors = failed.total()
    if not errors or errors / admitted <= limit:
        return None
    if admitted < RATE_FROM_ROWS and errors < admitted:  # too few for a rate, and some succeeded
        return None
    codes = ", ".join(f"{count:,} {code}" for code, count in failed.most_common())
    return (
        f"{errors:,} of {admitted:,} rows failed ({codes}), above max_error_rate={limit}. "
        + (f"The first was {example}. " if example else "")
        + "Mend the rows, or raise max_error_rate and the same command goes on."
    )
