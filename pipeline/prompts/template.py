"""`prompt.template`: sandboxed Jinja over a row. A row's text is only ever a value."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from jinja2 import TemplateSyntaxError, meta

from pipeline.base.errors import JobError, RowError
from pipeline.prompts.jinja_source import require_no_randomness
from pipeline.prompts.misread_text import MisreadTextWarning
from pipeline.prompts.sandbox import (
    MAX_TEXT,
    BoundedSandbox,
    Cells,
    Null,
    PromptSandbox,
    too_much_text,
)
from pipeline.sources.source import Columns, UnknownColumn, match_column

WHOLE_ROW = "row"  # for names that Jinja cannot spell, as in {{ row["Question text"] }}
SHOTS = "shots"


class Template:
    key = "prompt.template"
    sandbox_type: type[BoundedSandbox] = PromptSandbox

    def __init__(self, source: str) -> None:
        """Raises Jinja's TemplateSyntaxError, for an unknown filter too."""
        self._source = source
        self._sandbox = self.sandbox_type()
        self._template = self._sandbox.from_string(self._sandbox.parse(source))
        # Jinja copies its globals for every row, and its ChainMap is slow to copy.
        self._template.globals = dict(self._template.globals)
        tree = self._sandbox.parse(source)
        self._misread_text = MisreadTextWarning(tree, self.key, WHOLE_ROW)
        self.variables = meta.find_undeclared_variables(tree)

    def check(self) -> None:
        require_no_randomness(self._source, self.key)

    def render(
        self, row: dict[str, Any], names: dict[str, str], shots: list[dict[str, Any]]
    ) -> str:
        """`names` gives the column behind each name."""
        cells = {name: _cell(row, column) for name, column in names.items()}
        whole_row = Cells(cells)
        self._misread_text.check(whole_row)
        variables = {WHOLE_ROW: whole_row} | cells
        if shots or SHOTS not in variables:
            variables[SHOTS] = shots
        # Twice, since what a macro prints is printed again by its caller.
        self._sandbox.allowance = 2 * MAX_TEXT
        pieces = []
        size = 0
        try:
            for piece in self._template.generate(variables):
                size += len(piece)
                if size > MAX_TEXT:
                    raise too_much_text()
                pieces.append(piece)
        except RowError:
            raise
        except Exception as error:  # the template is a program, and can raise anything
            raise RowError("bad_row", f"{self.key} failed: {error}") from None
        return "".join(pieces)


def _cell(row: dict[str, Any], column: str) -> Any:
    value = row.get(column)
    return Null(f"the column {column!r} is null") if value is None else value


def compiled(template_type: type[Template], source: str, columns: Columns) -> Template:
    try:
        template = template_type(source)
    except TemplateSyntaxError as error:
        message = f"{template_type.key}, line {error.lineno}: {error.message}"
        raise JobError(message + _spelling(columns)) from None
    template.check()
    return template


def template_names(
    template_type: type[Template], source: str, columns: Columns, has_shots: bool
) -> dict[str, str]:
    """The column behind each name that a template can use."""
    key = template_type.key
    used = set(compiled(template_type, source, columns).variables)
    every = columns.schema.names
    if has_shots and SHOTS not in used:
        raise JobError(f"fewshot.n is set, but prompt.template does not use {SHOTS}.")
    if has_shots or not match_column(SHOTS, every):
        used.discard(SHOTS)
    if not used:
        raise JobError(
            f"{key} uses no column, so every text would be the same. Write "
            f"{{{{ column }}}}, with double braces. The columns are {every}."
        )
    return columns_behind(used, columns, key)


def untyped_columns(names: Iterable[str]) -> Columns:
    """For where only their names are needed."""
    return Columns(pa.schema(dict.fromkeys(names, pa.null())))


def columns_behind(used: set[str], columns: Columns, key: str) -> dict[str, str]:
    """The column behind each of the names that `key` uses. With `row`, that is every column."""
    names = {}
    if WHOLE_ROW in used and WHOLE_ROW not in columns.schema.names:
        used = used - {WHOLE_ROW}
        names = {name: name for name in columns.schema.names}
    try:
        return names | {name: columns.find(name, key) for name in sorted(used)}
    except UnknownColumn as error:
        raise UnknownColumn(f"{error}{_spelling(columns)}", error.name) from None


def _spelling(columns: Columns) -> str:
    """A hint, where the data has a column that Jinja cannot spell."""
    name = next((name for name in columns.schema.names if not name.isidentifier()), None)
    return (
        f"\nA column such as {name!r} is written {{{{ {WHOLE_ROW}[{name!r}] }}}}." if name else ""
    )
