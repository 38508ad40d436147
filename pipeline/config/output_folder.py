"""The name of a run's folder, for a job that gives no `output`."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from pipeline.base.locations import Location
from pipeline.base.redaction import redacted


def default_folder(root: Location, settings: dict[str, Any]) -> Location:
    """The same settings always find the same folder."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    model = _word(Path(settings.get("model", "")).name)

    def named_after(data: str) -> Location:
        return root / f"{model}-{_word(Path(data).name.partition('.')[0])}-{digest[:10]}"

    data = settings.get("data") or "sample"
    # An earlier release could take the name from a URL's signature, and such a run resumes.
    earlier = named_after(data)
    if isinstance(earlier, Path) and os.path.isdir(earlier):
        return earlier
    return named_after(redacted(data))


def _word(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip("._")[:48] or "_"
