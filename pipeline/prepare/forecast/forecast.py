"""What `pipeline.plan` says. It writes nothing to the output."""

from collections.abc import Iterator

from pipeline.base.errors import JobError
from pipeline.config.schema import Config
from pipeline.environment.process import find_function
from pipeline.model.files import ModelFiles
from pipeline.prepare.forecast.memory import forecast_memory
from pipeline.prepare.forecast.rows import Survey
from pipeline.prepare.image_search import plan_images
from pipeline.prepare.job import plan_inputs
from pipeline.prepare.reuse import EarlierRuns
from pipeline.prepare.turns import require_turns_possible
from pipeline.prompts.fewshot import open_examples
from pipeline.prompts.plan import read_template
from pipeline.sources.opening import open_source
from pipeline.tasks.columns import OutputColumns
from pipeline.tasks.registry import task_class


def forecast(config: Config) -> Iterator[str]:
    """Lines as they become known. It ends in a JobError if the run would fail."""
    template = read_template(config.prompt)
    source = open_source(config, template)
    examples = open_examples(config, template)
    EarlierRuns(config.reuse).close()  # only to check that they exist
    files = ModelFiles(config, {})
    output = config.output_folder()
    if config.download:
        files.download()
        for rows in filter(None, (source, examples)):
            rows.stage()
        yield "The model and the data are staged. On a node with no network, set HF_HUB_OFFLINE=1."

    survey = Survey(config, source)
    prompts = plan_inputs(config, template, survey.columns, survey.rows, files, examples)
    prompts = plan_images(prompts, files, source, survey.columns, survey.rows)
    require_turns_possible(config, prompts)
    find_function(config)
    OutputColumns.declare(config, survey.columns, 0, prompts.batch)
    yield f"Output: {output}"
    yield f"Rows: {survey.count}, from {prompts}." if survey.rows else "Rows: 0"
    model = files.describe({}, config.dtype)
    task = task_class(config)(config, model, prompts, files.tokenizer)
    yield from survey.describe(task, prompts)
    if config.prompt.has_turns:
        yield "These figures are of each conversation's first turn."
    memory = forecast_memory(
        config, files.checkpoint, survey.longest, prompts.has_images, files.draft
    )
    yield from memory.lines
    yield from survey.warnings()
    problems = [problem for problem in (survey.verdict(), memory.problem) if problem]
    if problems:
        raise JobError(" ".join(problems))
