"""Paths that a user types."""

import os
import re
from pathlib import Path

from pipeline.base.errors import JobError
from pipeline.base.redaction import redacted_url

# pathlib turns s3://bucket into s3:/bucket, so one slash after a scheme counts too.
URL = re.compile(r"://|^[a-z][a-z0-9+.-]+:/", re.IGNORECASE)


def local_path(name: str | os.PathLike[str], what: str) -> Path:
    """`what` is the key or argument that gave the name, for the message."""
    text = os.fspath(name)
    if URL.search(text):
        raise JobError(
            f"{what} cannot be a URL: {redacted_url(text)}. Give a path on a local or mounted "
            "disk, and copy the files to or from there."
        )
    return Path(os.path.expanduser(text))
