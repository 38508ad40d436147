"""Gathers what the page shows, and fills its template."""

import functools
import json
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from pipeline.base.errors import JobError
from pipeline.config.schema import DEFAULTS
from pipeline.grading import words
from pipeline.grading.scores import Score, against_first
from pipeline.grading.settings import NoGrader, settings_of
from pipeline.report import charts
from pipeline.report.comparison import CHANGES, compare, job_differences
from pipeline.report.figures import SHOWN, stats
from pipeline.report.samples import Samples
from pipeline.report.workers import speculation_of, workers_of
from pipeline.results.names import distinct_names, run_names
from pipeline.status import in_words, status
from pipeline.store.contents import Contents

JINJA = Environment(
    loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
)
JINJA.filters |= {"count": "{:,.0f}".format, "percent": "{:.2%}".format, "in_words": in_words}
JINJA.filters["as_typed"] = functools.partial(json.dumps, ensure_ascii=False)
JINJA.globals |= {"chart": charts.chart, "words": words, "KINDS": SHOWN, "CHANGES": CHANGES}


class Described:
    def __init__(self, run: Contents, name: str, keys: dict[str, Any]) -> None:
        self.name = name
        self.path = run.storage.root
        self.task = run.manifest.config["task"]["name"]
        self.settings = DEFAULTS | run.manifest.settings
        self.status = status(run)  # before the long pass over the rows, when a launch may end
        self.score: Score | None = None
        self.why_no_score: str | None = None
        try:
            self.score = Score(run, settings_of(run, keys), name)
        except JobError as error:
            if keys:
                raise
            if not isinstance(error, NoGrader):
                self.why_no_score = str(error)
        self.samples = Samples(run, self.score)

    def sampling(self) -> dict[str, Any]:
        """With the defaults, since a reader cannot know them."""
        keys = [key for key in self.settings if key.startswith("sampling.")]
        applying = keys if self.task == "generate" else ["sampling.logprobs"]
        return {key: self.settings[key] for key in applying}


def render_page(runs: Sequence[Contents], keys: dict[str, Any], asked: Container[int]) -> str:
    """`keys` are those of `eval.*`, and `asked` has rows that must be on the page."""
    named = zip(runs, _names(runs), strict=True)
    described = [Described(run, name, keys) for run, name in named]
    scores = [each.score for each in described if each.score]
    first, *others = described
    values: dict[str, Any] = {"other": None}
    if others:
        values = {
            "other": others[0],
            "other_figures": stats(others[0].samples, ()),
            "differing": job_differences(*runs[:2]),
            "comparison": compare(first.samples, others[0].samples, asked),
        }
    return JINJA.get_template("page.html").render(
        run=first,
        figures=stats(first.samples, asked),
        settings={k: v for k, v in runs[0].manifest.settings.items() if k not in first.sampling()},
        workers=workers_of(runs[0]),
        speculation=speculation_of(runs[0]),
        scores=scores,
        paired=against_first(scores),
        names={str(score.path): score.name for score in scores},
        **values,
    )


def _names(runs: Sequence[Contents]) -> list[str]:
    """A sweep's folders end in hashes, which tell a reader nothing."""
    if all(run.manifest.config["output"] for run in runs):
        return distinct_names([run.storage.root for run in runs])
    return run_names(runs)
