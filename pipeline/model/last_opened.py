"""Opening a model takes from a fraction of a second to several, so the next job reuses it."""

from pathlib import Path

from pipeline.base.fingerprints import Stamp
from pipeline.config.schema import Config
from pipeline.model.files import ModelFiles

MODEL_KEYS = (  # all that `ModelFiles` reads
    *("model", "revision", "tokenizer", "adapter", "trust_remote_code", "max_model_len"),
    *("quantization", "kv_cache_dtype", "engine", "tp", "pp", "pooling"),
)


class LastOpened:
    def __init__(self) -> None:
        self._facts: list[object] | None = None

    def open(self, config: Config, commits: dict[str, str]) -> ModelFiles:
        facts = [getattr(config, key) for key in MODEL_KEYS]
        facts += [config.legacy, commits, config.task.pools and config.task.name]
        folders = (config.model, config.tokenizer, config.adapter, config.engine.draft_model)
        facts += map(_stamps, folders)
        if facts != self._facts:
            self._files = ModelFiles(config, commits)
            self._facts = facts
        return self._files


def _stamps(name: str | None) -> dict[Path, Stamp]:
    """Of a local folder's files. A Hub id has none, so it stays at the commit that was opened."""
    if not name:
        return {}
    folder = Path(name).expanduser().absolute()
    paths = [*folder.glob("*"), *folder.glob("[0-9]_*/*")]  # with sentence-transformers' modules
    return {path: Stamp.of(path) for path in paths if path.is_file()}
