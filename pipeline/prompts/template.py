"""`prompt.template`: sandboxed Jinja over a row. A row's text is only ever a value."""

from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.errors import JobError, RowError
from pipeline.sources import Columns

WHOLE_ROW = "row"  # for names that Jinja cannot spell, as in {{ row["Question text"] }}


class _Null(StrictUndefined):
    """A null cell: false in a test, and an error if it would be printed as "None"."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


def _refuse_null(value: Any) -> Any:
    if value is None:
        raise ValueError("it would print a null value")
    return value


JINJA = ImmutableSandboxedEnvironment(
    undefined=StrictUndefined, keep_trailing_newline=True, finalize=_refuse_null
)
JINJA.tests["none"] = lambda value: value is None or isinstance(value, _Null)


def template_names(source: str, columns: Columns, given: set[str]) -> dict[str, str]:
    """The column behind each name that a template can use. It must use those `given` too."""
    try:
        JINJA.from_string(source)  # finds unknown filters too
        used = meta.find_undeclared_variables(JINJA.parse(source))
    except TemplateSyntaxError as error:
        raise JobError(f"prompt.template, line {error.lineno}: {error.message}") from None
    if unused := given - used:
        raise JobError(f"fewshot.n is set, but prompt.template does not use {min(unused)}.")
    used -= given
    every = {name: name for name in columns.schema.names}
    if not used:
        raise JobError(
            "prompt.template uses no column, so every prompt would be the same. Write "
            f"{{{{ column }}}}, with double braces. The columns are {list(every)}."
        )
    whole = WHOLE_ROW in used and WHOLE_ROW not in every
    names = sorted(used - {WHOLE_ROW} if whole else used)
    return (every if whole else {}) | {n: columns.find(n, "prompt.template") for n in names}


class Template:
    def __init__(self, source: str, names: dict[str, str]) -> None:
        self._template = JINJA.from_string(source)
        self._names = names

    def render(self, row: dict[str, Any], given: dict[str, Any]) -> str:
        values = {
            name: _Null(f"the column {column!r} is null")
            if row.get(column) is None
            else row[column]
            for name, column in self._names.items()
        }
        try:
            return self._template.render({WHOLE_ROW: values} | values | given)
        except Exception as error:  # the template is a program, and can raise anything
            raise RowError("bad_row", f"prompt.template failed: {error}") from None
