"""`prompt.template`: sandboxed Jinja over a row. A row's text is only ever a value."""

from collections.abc import Callable
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range

from pipeline.errors import JobError, RowError
from pipeline.sources import Columns, match_column

WHOLE_ROW = "row"  # for names that Jinja cannot spell, as in {{ row["Question text"] }}
MAX_TEXT = 1 << 23  # characters in a prompt: about two million tokens


def too_much_text() -> RowError:
    return RowError("prompt_too_long", f"the prompt has more than {MAX_TEXT:,} characters")


class Cells(dict[str, Any]):
    """A row whose columns are found in any letter case."""

    def __missing__(self, name: Any) -> Any:
        if isinstance(name, str) and (found := match_column(name, list(self))):
            return self[found]
        raise KeyError(name)


class _Null(StrictUndefined):
    """A null cell: false in a test, and an error if it would be printed as "None"."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class _Sandbox(ImmutableSandboxedEnvironment):
    """A row's values can drive a loop or a repetition, so these draw on an allowance."""

    intercepted_binops = frozenset(("*", "**"))

    def __init__(self) -> None:
        super().__init__(
            undefined=StrictUndefined, keep_trailing_newline=True, finalize=self._printed
        )
        self.allowance = 0
        self.tests["none"] = lambda value: value is None or isinstance(value, _Null)
        self.globals["range"] = lambda *ends: self._spend(safe_range(*ends), len)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for one, other in ((left, right), (right, left)):
            if operator == "*" and isinstance(one, int) and isinstance(other, str | list | tuple):
                self._spend(max(0, one) * len(other), int)
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            self._spend(max(0, right) * left.bit_length(), int)
        return super().call_binop(context, operator, left, right)

    def _printed(self, value: Any) -> Any:
        if value is None:
            raise ValueError("it would print a null value")
        return self._spend(value, len) if isinstance(value, str) else value

    def _spend(self, value: Any, size: Callable[[Any], int]) -> Any:
        self.allowance -= size(value)
        if self.allowance < 0:
            raise too_much_text()
        return value


def template_names(source: str, columns: Columns, given: set[str]) -> dict[str, str]:
    """The column behind each name that a template can use. It must use those `given` too."""
    try:
        (sandbox := _Sandbox()).from_string(source)  # finds unknown filters too
        used = meta.find_undeclared_variables(sandbox.parse(source))
    except TemplateSyntaxError as error:
        message = f"prompt.template, line {error.lineno}: {error.message}"
        raise JobError(message + _spelling(columns)) from None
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
    try:
        return (every if whole else {}) | {n: columns.find(n, "prompt.template") for n in names}
    except JobError as error:
        raise JobError(f"{error}{_spelling(columns)}") from None


def _spelling(columns: Columns) -> str:
    """A hint, where the data has a column that Jinja cannot spell."""
    name = next((name for name in columns.schema.names if not name.isidentifier()), None)
    return (
        f"\nA column such as {name!r} is written {{{{ {WHOLE_ROW}[{name!r}] }}}}." if name else ""
    )


class Template:
    def __init__(self, source: str, names: dict[str, str]) -> None:
        self._sandbox = _Sandbox()
        self._template = self._sandbox.from_string(source)
        self._names = names

    def render(self, row: dict[str, Any], given: dict[str, Any]) -> str:
        values = {
            name: _Null(f"the column {column!r} is null")
            if row.get(column) is None
            else row[column]
            for name, column in self._names.items()
        }
        # Twice, since what a macro prints is printed again by its caller.
        self._sandbox.allowance, pieces, size = 2 * MAX_TEXT, [], 0
        try:
            for piece in self._template.generate({WHOLE_ROW: Cells(values)} | values | given):
                if (size := size + len(piece)) > MAX_TEXT:
                    raise too_much_text()
                pieces.append(piece)
            return "".join(pieces)
        except RowError:
            raise
        except Exception as error:  # the template is a program, and can raise anything
            raise RowError("bad_row", f"prompt.template failed: {error}") from None
