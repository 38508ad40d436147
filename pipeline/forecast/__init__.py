"""What `pipeline.plan` says. It writes nothing to the output."""

from collections.abc import Iterator

from pipeline.config import Config
from pipeline.errors import JobError
from pipeline.forecast.memory import fit
from pipeline.forecast.rows import Survey
from pipeline.job import plan_inputs
from pipeline.model import ModelFiles
from pipeline.prompts import read_template
from pipeline.reuse import EarlierRuns
from pipeline.sources import open_source
from pipeline.tasks.columns import OutputColumns
from pipeline.tasks.generate import Generate


def forecast(config: Config) -> Iterator[str]:
    """Lines as they become known. It ends in a JobError if the run would fail."""
    template, source = read_template(config.prompt), open_source(config)
    EarlierRuns(config.reuse).close()
    files, output = ModelFiles(config, {}), config.output_folder()
    if config.download:
        files.download()
        source.stage()
        yield "The model and the data are staged. On a node with no network, set HF_HUB_OFFLINE=1."

    survey = Survey(config, source)
    prompts = plan_inputs(config, template, survey.columns, survey.rows, files)
    OutputColumns.declare(config, survey.columns, 0)
    yield f"Output: {output}"
    yield f"Rows: {survey.count}" + f", from {prompts}." * bool(survey.rows)
    task = Generate(config, files.describe({}, config.dtype), prompts, files.tokenizer)
    yield from survey.describe(task, prompts, files.tokenizer)
    lines, misfit = fit(config, files.checkpoint, survey.longest)
    yield from lines
    if problems := " ".join(filter(None, [survey.verdict(), misfit])):
        raise JobError(problems)
