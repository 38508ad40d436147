"""What every command does around its work: logging, and failures without a traceback."""

import logging
import sys
from collections.abc import Callable

from engine import EngineError
from pipeline.base.errors import JobError, Stopped
from pipeline.base.redaction import redacted

STOPPED = 75  # EX_TEMPFAIL: try again


def exit_status(work: Callable[[], object]) -> int:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pipeline").setLevel(logging.INFO)
    try:
        work()
    except (JobError, EngineError, OSError) as error:
        print(redacted(f"Error: {error}"), file=sys.stderr)
        return 1
    except Stopped as stop:
        print(f"Stopped by {stop}. The same command resumes the run.", file=sys.stderr)
        return STOPPED
    return 0
