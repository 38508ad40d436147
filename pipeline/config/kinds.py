"""The kinds of value that keys share."""

import enum
import json
from typing import Annotated

from pydantic import BeforeValidator, Field


class Text(enum.Enum):
    """How the text of a key is read from a command line."""

    NAME = enum.auto()  # the default. It may refer to other keys, as in output=runs/${dp}
    PROSE = enum.auto()  # it refers to no key, and \n is a newline
    VERBATIM = enum.auto()  # exactly as typed


Prose = Annotated[str, Text.PROSE]
Verbatim = Annotated[str, Text.VERBATIM]
Positive = Annotated[int, Field(ge=1, strict=True)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
JsonText = Annotated[
    Verbatim | None, BeforeValidator(lambda v: json.dumps(v) if isinstance(v, dict) else v)
]
