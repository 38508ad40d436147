"""A CSV file holds a boolean as text, and Jinja takes the text `FALSE` as true."""

import logging
from collections.abc import Iterator

from jinja2 import nodes

from pipeline.prompts.sandbox import Cells

log = logging.getLogger(__name__)


class FalseTextWarning:
    """Only a warning, since another reading would change the prompts of existing runs."""

    def __init__(self, tree: nodes.Template, key: str, whole_row: str) -> None:
        self._key = key
        self._spellings: dict[str, str] = {}  # of each tested name that has had no warning yet
        for branch in tree.find_all((nodes.If, nodes.CondExpr)):
            for operand in _operands(branch.test):  # type: ignore[attr-defined]
                match operand:
                    case nodes.Name(name=name):
                        self._spellings[name] = name
                    case nodes.Getitem(node=nodes.Name(name=of), arg=nodes.Const(value=str(name))):
                        if of == whole_row:
                            self._spellings[name] = f'{of}["{name}"]'

    def check(self, cells: Cells) -> None:
        for name, spelling in list(self._spellings.items()):
            try:
                cell = cells[name]
            except KeyError:  # a variable of the template's own
                continue
            if isinstance(cell, str) and cell.strip().casefold() == "false":
                self._spellings.pop(name, None)
                log.warning(
                    "Warning: %s takes the text %r in %r as true, as it does any text that is not "
                    'empty. For a boolean, write {%% if %s | lower == "true" %%}.',
                    *(self._key, cell, name, spelling),
                )


def _operands(test: nodes.Node) -> Iterator[nodes.Node]:
    """The values whose truth a condition asks for."""
    if isinstance(test, nodes.Not | nodes.And | nodes.Or):
        for child in test.iter_child_nodes():
            yield from _operands(child)
    else:
        yield test
