"""Jinja expressions over a row, as in `where=level > 3`, in the sandbox of templates."""

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from jinja2 import TemplateSyntaxError, Undefined, meta, nodes
from jinja2.parser import Parser

from pipeline.base import json_text
from pipeline.base.errors import JobError, RowError
from pipeline.prompts.jinja_source import require_no_randomness
from pipeline.prompts.sandbox import MAX_TEXT, Cells, Null, PromptSandbox
from pipeline.prompts.template import WHOLE_ROW, columns_behind, untyped_columns
from pipeline.sources.source import match_column

RESULT = "_result"
AS_TEXT = "_as_text"  # a filter


class _NullOperand(Exception):
    pass


class _Null(Null):
    """As in SQL, it is neither above nor below any value, and arithmetic on it gives null."""

    def __init__(self) -> None:
        super().__init__("null", exc=_NullOperand)  # type: ignore[arg-type]

    def _never(self, other: object) -> bool:
        return False

    __lt__ = __le__ = __gt__ = __ge__ = __contains__ = _never  # type: ignore[assignment]


NULL = _Null()


class _Text(str):
    """It equals the number or the boolean that it spells, as a CSV file or a judge gives one."""

    def __bool__(self) -> bool:
        return len(self) > 0 and _flag(self) is not False

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | Decimal) and self.strip().isdecimal():
            return Decimal(self) == other  # a float would round a long id
        if isinstance(other, int | float | Decimal):
            return as_number(self) == float(other)
        if _flag(self) is not None and _flag(other) is not None:
            return _flag(self) == _flag(other)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _flag(value: Any) -> bool | None:
    """Of the text `true` or `false`, which is how a CSV file holds a boolean."""
    word = value.strip().casefold() if isinstance(value, str) else ""
    return {"true": True, "false": False}.get(word)


class _Sandbox(PromptSandbox):
    def __init__(self) -> None:
        super().__init__()
        self.filters[AS_TEXT] = lambda value: _Text(value) if isinstance(value, str) else value

    def parse(self, source: str, name: Any = None, filename: Any = None) -> nodes.Template:
        """Jinja has no hook for `==` or `in`, so their operands go through a filter."""
        tree = super().parse(source, name, filename)
        for test in list(tree.find_all(nodes.Compare)):
            if all(operand.op in ("eq", "ne", "in", "notin") for operand in test.ops):
                sides: list[nodes.Compare | nodes.Operand] = [test, *test.ops]
                for side in sides:
                    side.expr = nodes.Filter(side.expr, AS_TEXT, [], [], None, None, lineno=1)
        tree.set_environment(self)
        return tree

    def getitem(self, obj: Any, argument: Any) -> Any:
        """A field of JSON text is read from it, as in `completion.score`."""
        if isinstance(obj, str) and isinstance(argument, str):
            obj = _json_object(obj)
        value = super().getitem(obj, argument)
        return NULL if value is None or isinstance(value, Null) else value

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Only a method's name comes here, as in `text.startswith("a")`."""
        return NULL if obj is NULL else super().getattr(obj, attribute)


def _json_object(text: str) -> Any:
    try:
        value = json_text.loads(text)
    except ValueError:
        return NULL
    return value if isinstance(value, dict) else NULL


class Expression:
    def __init__(self, source: str, key: str, columns: Sequence[str]) -> None:
        """`key` is the key or option that gave it. A column's name needs no quoting."""
        self._key = key
        column = match_column(source, columns)
        if column:
            self._template = None
            self.names = {column: column}  # each name that is read -> its column
            return
        self._sandbox = _Sandbox()
        try:
            tree = self._parse(source)
            self._template = self._sandbox.from_string(tree)
        except TemplateSyntaxError as error:
            raise JobError(
                f"{key} is no column and no Jinja expression: {error.message}. Write one with no "
                "braces, as in level > 3 and topic == 'maths'."
            ) from None
        require_no_randomness(f"{{{{ {source} }}}}", key)
        used = meta.find_undeclared_variables(tree)
        self.names = columns_behind(used, untyped_columns(columns), key)

    def __call__(self, row: dict[str, Any]) -> Any:
        """None stands for null. Raises a RowError."""
        if self._template is None:
            (column,) = self.names
            return row.get(column)
        cells = {name: _cell(row.get(column)) for name, column in self.names.items()}
        self._sandbox.allowance = MAX_TEXT
        context = self._template.new_context({WHOLE_ROW: Cells(cells)} | cells)
        try:
            list(self._template.root_render_func(context))
            value = context.vars[RESULT]
            if isinstance(value, Undefined):
                str(value)  # raises what it lacks
        except _NullOperand:
            return None
        except Exception as error:  # the expression is a program, and can raise anything
            hint = " For a number that is stored as text, add `| float`."
            mixes_types = isinstance(error, TypeError) and "'str'" in str(error)
            problem = f"{self._key} failed: {error}.{hint if mixes_types else ''}"
            raise RowError("bad_row", problem.removesuffix(".")) from None
        return str(value) if isinstance(value, _Text) else value

    def holds(self, row: dict[str, Any]) -> bool:
        """As a condition. A CSV file has its flags as text."""
        value = self(row)
        return value != "0" and bool(_cell(value))

    def _parse(self, source: str) -> nodes.Template:
        # Alone at first, or text such as `a %}{% …` could add statements.
        parser = Parser(self._sandbox, source, state="variable")
        parser.parse_expression()
        if not parser.stream.eos:
            parser.fail(f"unexpected {parser.stream.current.value!r}")
        return self._sandbox.parse(f"{{% set {RESULT} = ({source}) %}}")


def _cell(value: Any) -> Any:
    if _flag(value) is not None:
        return _Text(value)
    return NULL if value is None else value


def as_number(value: Any) -> float | None:
    """Of a number, or of the text in which a judge gives one."""
    if isinstance(value, str):
        word = value.strip().removesuffix(".").casefold()
        value = {"true": 1, "yes": 1, "false": 0, "no": 0}.get(word, word)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, _NullOperand):
        return None
    return number if math.isfinite(number) else None
