"""Turns a config into a job, making every check that needs no weights."""

import dataclasses
import functools
import logging
import secrets
from collections import Counter
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import xxhash
from tqdm import tqdm

from pipeline.base.errors import JobError
from pipeline.base.fingerprints import Fingerprints, is_by_etag
from pipeline.config.legacy import under_format
from pipeline.config.schema import Config
from pipeline.environment.process import find_function
from pipeline.model.advice import advise
from pipeline.model.files import ModelFiles
from pipeline.model.last_opened import LastOpened
from pipeline.prepare import implementation
from pipeline.prepare.image_search import plan_images
from pipeline.prepare.job import (
    RATE_FROM_ROWS,
    Input,
    Job,
    ModelWatch,
    plan_inputs,
    too_many_errors,
    wanted_columns,
)
from pipeline.prepare.reuse import EarlierRuns
from pipeline.prepare.same_job import pinned_commits, require_same_job
from pipeline.prepare.turns import require_turns_possible
from pipeline.prompts.fewshot import open_examples
from pipeline.prompts.plan import PromptPlan, read_template
from pipeline.sources.format_1 import warn_if_read_otherwise
from pipeline.sources.opening import open_source
from pipeline.sources.remote_files import write_pins
from pipeline.sources.source import Columns, Source
from pipeline.sources.watch import DataWatch
from pipeline.store.manifest import (
    TURNED_EAGER,
    Manifest,
    cut_shards,
    find_manifest,
    publish_manifest,
)
from pipeline.store.storage import Storage
from pipeline.tasks.columns import OutputColumns
from pipeline.tasks.registry import task_class
from pipeline.tasks.settings import worst_case

log = logging.getLogger(__name__)

FIRST_ROWS = 512  # as many as a worker admits at first
PACKAGES = ("arriero", "torch", "transformers", "tokenizers", "pyarrow")


@dataclass(frozen=True)
class Scan:
    """What one pass over the input finds."""

    columns: Columns
    cuts: list[int]  # each shard's first row, and then the number of rows
    size: int  # in bytes, of the input and its worst-case output

    @property
    def rows(self) -> int:
        return self.cuts[-1]


class Preparation:
    """Creating one finds the data, which is quick. `build_job` does the slow rest."""

    def __init__(self, config: Config, storage: Storage, models: LastOpened | None = None) -> None:
        self._storage = storage
        self._models = models or LastOpened()
        self._manifest = find_manifest(storage)
        self._turns_eager = implementation.may_turn_eager(config, storage, self._manifest)
        if self._manifest and self._turns_eager:
            self._manifest = self._manifest.model_copy(update={"model_impl": "eager"})
        self._current_config = config  # with no old rules, whatever the run's format
        if self._manifest:
            config = under_format(config, self._manifest.format_version)
        self._config = config
        self._commits = pinned_commits(config, self._manifest) if self._manifest else {}
        self._template = read_template(config.prompt)
        known_files = self._manifest.files if self._manifest else {}
        self._source = open_source(config, self._template, self._commits.get("data"), known_files)
        self._watch = DataWatch(self._source, storage.root)
        self._examples = open_examples(config, self._template, self._commits.get("fewshot"))
        self.earlier = EarlierRuns(config.reuse)
        self._files: ModelFiles | None = None

    def open_model(self) -> ModelFiles:
        """The first step of `build_job`. It writes nothing, so a caller may take it sooner."""
        if self._files is None:
            self._files = self._reopen(self._manifest) if self._manifest else self._open()
        return self._files

    def build_job(
        self, device: str, capability: tuple[int, int] | None
    ) -> tuple[Job, Manifest, Input]:
        """`device` and `capability` are those of the oldest device, and settle `dtype=auto`."""
        files = self.open_model()
        scan = self._scan_or_recall(files)
        config = implementation.pinned(self._config, files.checkpoint.model_impl)
        self.earlier.warn_unless_made_with(files.checkpoint.model_impl)
        prompts = self._plan_prompts(config, files, scan)
        require_turns_possible(config, prompts)
        function = find_function(config)
        outputs = OutputColumns.declare(config, scan.columns, scan.size, prompts.batch)
        if not self._manifest:
            with self._watch.reading():
                self._try_first_rows(files, prompts, scan.columns, min(scan.rows, FIRST_ROWS))

        hashes = Fingerprints(self._manifest.files if self._manifest else files.hashes)
        model_watch = ModelWatch(files, hashes)
        if not self._manifest:
            files.hashes = dict(hashes.known)
        fingerprints = model_watch.identity | self._input_fingerprints(prompts, hashes)
        if function:
            fingerprints["prompt.environment"] = function.fingerprint
        manifest = self._manifest
        if not manifest:
            dtype = files.checkpoint.resolve_dtype(config.dtype, device, capability)
            ours = self._new_manifest(files, scan, prompts, outputs, dtype, fingerprints, hashes)
            manifest = publish_manifest(self._storage, ours)  # a peer's may win
        require_same_job(config, fingerprints, manifest, self._storage.root)
        if self._turns_eager:
            self._storage.publish(TURNED_EAGER, b"")
        if manifest.rows:
            self._announce(prompts, scan.columns, manifest.rows)
            advise(config, files.checkpoint, device, is_new=not self._manifest)

        model = files.describe(model_watch.identity, manifest.dtype)
        outputs = OutputColumns(manifest.output_schema, manifest.carried)
        job = Job(config, model, prompts, scan.columns, outputs, manifest.run_id, function)
        run_input = Input(self._source, self.earlier, job, manifest, self._watch, model_watch)
        return job, manifest, run_input

    def _open(self) -> ModelFiles:
        return self._models.open(self._config, self._commits)

    def _reopen(self, manifest: Manifest) -> ModelFiles:
        # First, since a changed setting may be why a column is not found.
        require_same_job(self._config, {}, manifest, self._storage.root)
        return implementation.open_as_before(self._config, self._commits, manifest, self._storage)

    def _scan_or_recall(self, files: ModelFiles) -> Scan:
        """A resume takes the scan's results from the manifest."""
        if self._manifest:
            return Scan(_inputs(self._manifest), self._manifest.cuts, size=0)
        with self._watch.reading():
            return self._scan(files)

    def _plan_prompts(self, config: Config, files: ModelFiles, scan: Scan) -> PromptPlan:
        inputs = scan.columns
        prompts = plan_inputs(config, self._template, inputs, scan.rows, files, self._examples)
        with self._watch.reading():
            return plan_images(prompts, files, self._source, inputs, scan.rows, self._manifest)

    def _input_fingerprints(self, prompts: PromptPlan, hashes: Fingerprints) -> dict[str, Any]:
        manifest = self._manifest
        by_content = manifest is not None and not is_by_etag(manifest.fingerprints["data"])
        return {
            "data": self._watch.fingerprint(hashes, by_content),
            "prompt.template": self._template,
            "fewshot": prompts.shots and xxhash.xxh3_128_hexdigest(repr(prompts.shots).encode()),
        }

    def _new_manifest(
        self,
        files: ModelFiles,
        scan: Scan,
        prompts: PromptPlan,
        outputs: OutputColumns,
        dtype: str,
        fingerprints: dict[str, Any],
        hashes: Fingerprints,
    ) -> Manifest:
        commits = {**files.commits, "data": self._source.commit}
        commits["fewshot"] = self._examples.commit if self._examples else None
        return Manifest(
            run_id=secrets.token_hex(8),
            config=dataclasses.asdict(self._config),
            settings=self._config.settings(),
            fingerprints=fingerprints,
            commits={name: commit for name, commit in commits.items() if commit},
            files=hashes.known | write_pins(self._source.files, self._source.row_counts),
            versions=_versions(),
            dtype=dtype,
            model_impl=files.checkpoint.model_impl,
            chat=prompts.chat,
            batch=prompts.batch,
            has_images=prompts.has_images,
            opens_thought=prompts.opens_thought,
            input_schema=scan.columns.schema,
            json_columns=sorted(scan.columns.as_json),
            output_schema=outputs.schema,
            carried=outputs.carried,
            cuts=scan.cuts,
        )

    def _announce(self, prompts: PromptPlan, inputs: Columns, rows: int) -> None:
        config = self._config
        if config.legacy:
            wanted = wanted_columns(config, prompts, inputs)
            warn_if_read_otherwise(
                self._source, self._open_as_new_run, inputs, wanted, config.limit
            )
        log.info("Prompts: %s rows from %s.", f"{rows:,}", prompts)

    def _open_as_new_run(self) -> Source:
        return open_source(self._current_config, self._template, self._source.commit)

    def _scan(self, files: ModelFiles) -> Scan:
        config = self._config
        rows = self._source.scan(config.limit, config.sampling.from_columns)
        answers = config.prompt.max_turns if config.prompt.has_turns else 1
        sizes = (
            answers * worst_case(config, row, size, files.max_model_len)
            for size, row in tqdm(rows, "Scanning", unit=" rows", delay=2, disable=None)
        )
        cuts, size = cut_shards(sizes, config.checkpoint.unit_rows)
        return Scan(self._source.scanned_columns(), cuts, size)

    def _try_first_rows(
        self, files: ModelFiles, prompts: PromptPlan, inputs: Columns, count: int
    ) -> None:
        """If they all fail, no weights need load to show it. A small job stores its errors."""
        if count < RATE_FROM_ROWS:
            return
        config = self._config
        source = self._source
        failures = []
        model = files.describe({}, config.dtype)
        task = task_class(config)(config, model, prompts, files.tokenizer)
        wanted = wanted_columns(config, prompts, inputs)
        columns = inputs.only(wanted)
        for index in range(count):
            rows = source.read(index, index + 1, columns, wanted)
            samples, records = task.start(index, rows.values[0], source.folder_of(index))
            if samples or not records:  # `where` leaves it out
                return
            failures.append(records[0])
        codes = Counter(record["error_code"] for record in failures)
        example = "row {row_index}: {error}".format_map(failures[0])
        if problem := too_many_errors(codes, count, config.max_error_rate, example):
            raise JobError(problem)


@functools.cache
def _versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in PACKAGES}


def _inputs(manifest: Manifest) -> Columns:
    return Columns(manifest.input_schema, frozenset(manifest.json_columns))
