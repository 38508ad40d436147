"""The name of a run's folder, for a job that gives no `output`."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from pipeline.base.locations import Location
from pipeline.base.redaction import URL_KEYS, redacted_url
from pipeline.base.signed_urls import without_secrets


def default_folder(root: Location, settings: dict[str, Any]) -> Location:
    """The same settings always find the same folder, however often a URL is signed anew."""
    data = settings.get("data") or "sample"
    # An earlier release took the signature for a part of the job, and such a run resumes.
    earlier = root / _name(settings, data)
    if isinstance(earlier, Path) and os.path.isdir(earlier):
        return earlier
    unsigned = {key: without_secrets(settings[key]) for key in URL_KEYS if key in settings}
    # Any parameter may be a secret, so the query goes only into the hash.
    return root / _name(settings | unsigned, redacted_url(without_secrets(data)))


def _name(settings: dict[str, Any], data: str) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    model = Path(settings.get("model", "")).name
    rows = Path(data).name.partition(".")[0]
    return f"{_word(model)}-{_word(rows)}-{digest[:10]}"


def _word(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip("._")[:48] or "_"
