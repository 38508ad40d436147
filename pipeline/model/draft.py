"""The draft model that `engine.speculation` names. It changes no result, so it is not hashed."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine import Checkpoint, EngineConfig, open_draft_model
from pipeline.base.errors import JobError
from pipeline.model.tokenizer import fetch_tokenizer, load_saved_tokenizer


@dataclass(frozen=True)
class DraftModel:
    """Plain data for the workers."""

    name: str
    commit: str | None  # if it is on the Hub
    folder: str
    downloads: tuple[str, ...]  # the launcher's files from the Hub
    model_config: Any

    def on_this_node(self) -> "DraftModel":
        """A node that shares no disk with the launcher fetches its own copy from the Hub."""
        if all(Path(file).exists() for file in self.downloads):
            return self
        checkpoint = open_draft_model(self.name, self.commit, self.model_config)
        checkpoint.weight_files()
        return replace(self, folder=str(checkpoint.folder))

    def added_to(self, config: EngineConfig) -> EngineConfig:
        tuning = replace(config.tuning, speculation=self.folder)
        return replace(config, tuning=tuning, draft_model_config=self.model_config)


class DraftFiles:
    """A draft model, opened without its weights."""

    def __init__(self, name: str, tokenizer: Any, trust_remote_code: bool) -> None:
        """`tokenizer` is the main model's."""
        self.checkpoint = open_draft_model(name)
        _require_same_vocabulary(self.checkpoint, tokenizer, trust_remote_code)

    def describe(self) -> DraftModel:
        checkpoint = self.checkpoint
        files = checkpoint.folder.rglob("*") if checkpoint.commit else ()
        return DraftModel(
            name=checkpoint.name,
            commit=checkpoint.commit,
            folder=str(checkpoint.folder),
            downloads=tuple(sorted(map(str, files))),
            model_config=checkpoint.model_config,
        )


def _require_same_vocabulary(draft: Checkpoint, tokenizer: Any, trusted: bool) -> None:
    """Added tokens may differ, as they do between a base model and its chat version."""
    name = draft.name
    try:
        folder, _ = fetch_tokenizer(name, draft.commit, trusted, sees_images=False)
        drafts = load_saved_tokenizer(folder, trusted)
    except JobError as error:
        raise JobError(
            f"engine.speculation={name} needs a tokenizer of its own, to show that it has the "
            f"model's vocabulary. Save one beside its weights. {error}"
        ) from None
    wanted = _tokens_by_id(tokenizer)
    found = _tokens_by_id(drafts)
    added = {*tokenizer.get_added_vocab().values(), *drafts.get_added_vocab().values()}
    ordinary = (wanted.keys() | found.keys()) - added
    differing = [token for token in ordinary if wanted.get(token) != found.get(token)]
    if differing:
        first = min(differing)
        raise JobError(
            f"engine.speculation={name} has another vocabulary than the model: {len(differing):,} "
            f"ids differ, and {first} is {found.get(first)!r} there but {wanted.get(first)!r} in "
            "the model's. Choose a smaller model of the same family, or leave the key out."
        )


def _tokens_by_id(tokenizer: Any) -> dict[int, str]:
    return {token_id: token for token, token_id in tokenizer.get_vocab().items()}
