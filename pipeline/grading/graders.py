"""Every grader, by its name in `eval.grader`, and the two that need no gold answer."""

from pipeline.config.schema import Eval
from pipeline.grading import answers
from pipeline.grading.choice import Choice
from pipeline.grading.custom import Custom
from pipeline.grading.fields import Fields, Record
from pipeline.grading.grader import Grade, Grader
from pipeline.grading.matching import Exact, Math, Number, Regex
from pipeline.prompts.expressions import as_number


class Perplexity(Grader):
    metric = "perplexity"
    needs_whole_answer = False
    ignored_keys = ("answer_column", "column", "pattern", "k", "grade_cut_off")

    def __init__(self, settings: Eval, fields: Fields) -> None:
        super().__init__(settings, fields)
        fields.require_completion("A perplexity needs task=score.")
        fields.read("logprob", "completion_tokens", "completion")

    def grade(self, record: Record) -> Grade:
        sizes = {"tokens": record["completion_tokens"], "bytes": len(record["completion"].encode())}
        return Grade(record["logprob"], extras=sizes)


class Mean(Grader):
    metric = "mean"
    needs_whole_answer = False
    ignored_keys: tuple[str, ...] = ("k", "grade_cut_off")

    def __init__(self, settings: Eval, fields: Fields) -> None:
        super().__init__(settings, fields)
        self._value = fields.graded(settings.column or settings.answer_column)
        if settings.column:
            self.ignored_keys += ("answer_column",)

    def grade(self, record: Record) -> Grade | None:
        value = self._value(record)
        if isinstance(value, str):
            value = answers.normalised(self._narrowed(value))
        if isinstance(value, list) and len(value) == 1:  # as a reward model's scores are
            (value,) = value
        number = as_number(value)
        return None if number is None else Grade(number, value)


GRADERS: dict[str, type[Grader]] = {
    "number": Number,
    "math": Math,
    "exact": Exact,
    "choice": Choice,
    "regex": Regex,
    "perplexity": Perplexity,
    "mean": Mean,
}


def make_grader(settings: Eval, fields: Fields) -> Grader:
    return GRADERS.get(str(settings.grader), Custom)(settings, fields)
