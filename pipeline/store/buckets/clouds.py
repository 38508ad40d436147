"""Each cloud's endpoint and credentials."""

import importlib.util
from typing import Any

from pipeline.base.errors import JobError
from pipeline.base.locations import BucketUrl


def connect(bucket: BucketUrl) -> Any:
    if not importlib.util.find_spec("obstore"):
        raise JobError(f"{bucket} needs the package obstore. Run: pip install obstore")
    from obstore.store import from_url

    return from_url(
        str(bucket),
        client_options={"allow_http": True},
        **({"disable_bulk_delete": True} if bucket.scheme == "s3" else {}),
    )
