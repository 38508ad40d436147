"""Where copies of remote data are kept: under HF_HOME, which clusters share for models too."""

import hashlib
import json
from pathlib import Path

from huggingface_hub import constants


def staging_folder(*names: str | None) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "arriero", digest(*names))


def digest(*names: str | None) -> str:
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:32]
