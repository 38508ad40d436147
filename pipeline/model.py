"""What the pipeline needs of a model: its tokenizer, its limits and its identity."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import Checkpoint
from pipeline.config import Config
from pipeline.errors import JobError
from pipeline.fingerprints import Fingerprints

TOKENIZER_FILES = [
    *("tokenizer_config.json", "config.json", "tokenizer*", "vocab.*", "merges.txt", "*.tiktoken"),
    *("special_tokens_map.json", "added_tokens.json", "*chat_template*.*", "*chat_templates/*"),
]


@dataclass(frozen=True)
class Model:
    """Plain data for the workers."""

    folder: str
    tokenizer_folder: str
    fingerprint: str
    dtype: str
    vocab_size: int
    max_model_len: int
    eos_token_ids: frozenset[int]


def load_tokenizer(folder: Path | str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # each back end raises its own types
        raise JobError(f"Cannot load a tokenizer from {folder}; set tokenizer. {error}") from None
    if not tokenizer.encode("a", add_special_tokens=False):  # what it builds from a config alone
        raise JobError(f"{folder} has no tokenizer files. Set tokenizer to a folder or Hub id.")
    tokenizer.model_max_length = 1 << 62  # lengths are checked against the model, row by row
    return tokenizer


def token_ids(tokenizer: Any, text: str, special: bool) -> list[int]:
    if not tokenizer.is_fast:
        return tokenizer.encode(text, add_special_tokens=special)
    # `encode` also works out offsets, which takes half as long again.
    return tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids


class ModelFiles:
    """A model and its tokenizer, opened without their weights."""

    def __init__(self, config: Config, commits: dict[str, str]) -> None:
        """`commits` pins Hub repositories to what a run began with."""
        self.checkpoint = Checkpoint(config.model, commits.get("model", config.revision))
        self.max_model_len = self.checkpoint.context_length(config.max_model_len)
        commit = commits.get("tokenizer") if config.tokenizer else self.checkpoint.commit
        patterns = TOKENIZER_FILES + ["*.py"] * config.trust_remote_code
        self._tokenizer_folder, self._tokenizer_commit = Checkpoint.fetch(
            config.tokenizer or config.model, commit, patterns
        )
        self.tokenizer = load_tokenizer(self._tokenizer_folder, config.trust_remote_code)

    @property
    def commits(self) -> dict[str, str | None]:
        return {"model": self.checkpoint.commit, "tokenizer": self._tokenizer_commit}

    def identify(self, fingerprints: Fingerprints) -> dict[str, str]:
        """Downloads the weights if they are on the Hub."""
        weights = self.checkpoint.weight_files()
        configs = _matching(self.checkpoint.folder, ["config.json", "generation_config.json"])
        tokenizer = _matching(self._tokenizer_folder, TOKENIZER_FILES)
        return {
            "model": self.checkpoint.commit or fingerprints.of(configs + weights),
            "tokenizer": self._tokenizer_commit or fingerprints.of(tokenizer),
        }

    def describe(self, identity: dict[str, str], dtype: str) -> Model:
        return Model(
            folder=str(self.checkpoint.folder),
            tokenizer_folder=str(self._tokenizer_folder),
            fingerprint=f"{identity['model']}+{identity['tokenizer']}",
            dtype=dtype,
            vocab_size=self.checkpoint.spec.vocab_size,
            max_model_len=self.max_model_len,
            eos_token_ids=frozenset(
                token
                for token in self.checkpoint.eos_token_ids | {self.tokenizer.eos_token_id}
                if token is not None and 0 <= token < self.checkpoint.spec.vocab_size
            ),
        )


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
