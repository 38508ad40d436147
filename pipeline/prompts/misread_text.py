"""A CSV file holds booleans and numbers as text. Jinja takes the text `FALSE` as true, and finds no
text equal to `true` or to `3`."""

import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jinja2 import nodes

from pipeline.prompts.sandbox import Cells

log = logging.getLogger(__name__)


class Misreading(NamedTuple):
    texts: str  # a regex for the cells that are misread
    effect: str
    advice: str  # with a place for the column's spelling


FOR_A_BOOLEAN = 'For a boolean, write {{% if {} | lower == "true" %}}'
TAKEN_AS_TRUE = Misreading("false", "as true, as it does any text that is not empty", FOR_A_BOOLEAN)
EQUALS_NO_BOOLEAN = Misreading("true|false", "as text, which equals no boolean", FOR_A_BOOLEAN)
EQUALS_NO_NUMBER = Misreading(
    r"[-+]?\d*\.?\d+", "as text, which equals no number", "For a number, write {} | float"
)


class MisreadTextWarning:
    """Only a warning, since another reading would change the prompts of existing runs."""

    def __init__(self, tree: nodes.Template, key: str, whole_row: str) -> None:
        self._key = key
        # For each risk that has had no warning yet, how the template spells its column.
        self._spellings: dict[tuple[str, Misreading], str] = {}
        for operand, misreading in _risks(tree):
            match operand:
                case nodes.Name(name=name):
                    self._spellings[name, misreading] = name
                case nodes.Getitem(node=nodes.Name(name=of), arg=nodes.Const(value=str(name))):
                    if of == whole_row:
                        self._spellings[name, misreading] = f'{of}["{name}"]'

    def check(self, cells: Cells) -> None:
        for (name, misreading), spelling in list(self._spellings.items()):
            try:
                cell = cells[name]
            except KeyError:  # a variable of the template's own
                continue
            if isinstance(cell, str) and re.fullmatch(misreading.texts, cell.strip(), re.I):
                self._spellings.pop((name, misreading), None)
                log.warning(
                    "Warning: %s takes the text %r in %r %s. %s.",
                    *(self._key, cell, name, misreading.effect, misreading.advice.format(spelling)),
                )


def _risks(tree: nodes.Template) -> Iterator[tuple[nodes.Node, Misreading]]:
    """The values that the template would misread if they were text."""
    for branch in tree.find_all((nodes.If, nodes.CondExpr)):
        for operand in _operands(branch.test):  # type: ignore[attr-defined]
            yield operand, TAKEN_AS_TRUE
    for operand, constants in _comparisons(tree):
        kinds = set(map(type, constants))
        if str in kinds:  # as in `flag in (true, "true")`, which expects both
            continue
        if bool in kinds:
            yield operand, EQUALS_NO_BOOLEAN
        if kinds & {int, float}:
            yield operand, EQUALS_NO_NUMBER


def _operands(test: nodes.Node) -> Iterator[nodes.Node]:
    """The values whose truth a condition asks for."""
    if isinstance(test, nodes.Not | nodes.And | nodes.Or):
        for child in test.iter_child_nodes():
            yield from _operands(child)
    else:
        yield test


def _comparisons(tree: nodes.Template) -> Iterator[tuple[nodes.Node, list[Any]]]:
    """Each value that is tested for equality, with the constants that it is held against."""
    for node in tree.find_all((nodes.Compare, nodes.Test)):
        match node:
            case nodes.Compare(expr=left, ops=[nodes.Operand(op="eq" | "ne", expr=right)]):
                yield left, _constants(right)
                yield right, _constants(left)
            case nodes.Compare(expr=left, ops=[nodes.Operand(op="in" | "notin", expr=right)]):
                yield left, _constants(right)
            case nodes.Test(node=left, name="true" | "false" as name):
                yield left, [name == "true"]
            case nodes.Test(node=left, name="sameas" | "eq" | "equalto" | "ne", args=[right]):
                yield left, _constants(right)


def _constants(node: nodes.Node) -> list[Any]:
    match node:
        case nodes.Const(value=value):
            return [value]
        case nodes.Neg(node=number):
            return _constants(number)
        case nodes.List(items=items) | nodes.Tuple(items=items):
            return [constant for item in items for constant in _constants(item)]
    return []
