"""What the pipeline needs of a model: its tokenizer, its limits and its identity."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from engine import (
    Adapter,
    BaseCheckpoint,
    EngineConfig,
    import_transformers,
    open_checkpoint,
    require_speculation,
)
from pipeline.base.errors import JobError
from pipeline.base.fingerprints import Fingerprints
from pipeline.base.paths import URL
from pipeline.config.schema import Config
from pipeline.model import legacy
from pipeline.model.advice import (
    warn_of_adapters_template,
    warn_of_quantisation,
    warn_of_unused_weights,
)
from pipeline.model.draft import DraftFiles, DraftModel
from pipeline.model.tokenizer import (
    TOKENIZER_FILES,
    fetch_tokenizer,
    load_closing_tokenizer,
    load_saved_tokenizer,
    load_tokenizer,
    token_ids,
    warn_of_lost_text,
)

__all__ = ["Model", "ModelFiles", "load_tokenizer", "token_ids"]

log = logging.getLogger(__name__)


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
    adapter_folder: str | None = None
    sees_images: bool = False  # its prompts are a vision model's, even if the job has no image
    commits: dict[str, str] = field(default_factory=dict)  # of those that are on the Hub
    hf_overrides: dict[str, Any] | None = None  # keys of config.json that the engine replaces
    downloads: tuple[str, ...] = ()  # the launcher's files from the Hub
    model_config: Any = None  # `BaseCheckpoint.model_config`, which also fixes the implementation
    draft: DraftModel | None = None

    def open_tokenizer(self, config: Config) -> Any:
        load = load_saved_tokenizer if config.legacy else _tokenizer_loader(config)
        return load(self.tokenizer_folder, config.trust_remote_code, self.sees_images)

    def on_this_node(self, config: Config) -> "Model":
        """A node that shares no disk with the launcher fetches its own copy from the Hub."""
        model = self._fetched(config)
        return replace(model, draft=self.draft.on_this_node()) if self.draft else model

    def _fetched(self, config: Config) -> "Model":
        if all(Path(file).exists() for file in self.downloads):
            return self
        folders = {
            "model": self.folder,
            "tokenizer": self.tokenizer_folder,
            "adapter": self.adapter_folder,
        }
        not_on_hub: Any = {key: path for key, path in folders.items() if key not in self.commits}
        without_draft = replace(config.engine, speculation="off")
        files = ModelFiles(replace(config, engine=without_draft, **not_on_hub), self.commits)
        files.download()
        return replace(files.describe({}, self.dtype), fingerprint=self.fingerprint)


class ModelFiles:
    """A model and its tokenizer, opened without their weights."""

    def __init__(self, config: Config, commits: dict[str, str]) -> None:
        """`commits` pins Hub repositories to what a run began with."""
        _refuse_urls(config)
        if config.trust_remote_code:  # before the checkpoint imports it without torch
            import_transformers(needs_torch=True)
        self._legacy = config.legacy
        self.checkpoint = _open_checkpoint(config, commits.get("model", config.revision))
        self.checkpoint.require_layout(config.tp, config.pp)
        require_speculation(config.engine.speculation, self.checkpoint)
        self.adapter = Adapter(config.adapter, commits.get("adapter")) if config.adapter else None
        self.vision = self.checkpoint.image_processor()
        self.sees_images = bool(self.vision and not self.vision.on_request)
        self.max_model_len = self.checkpoint.context_length(config.max_model_len)
        if self.max_model_len < (config.max_model_len or 0):
            message = "Warning: max_model_len is lowered to %d, the positions that %s can use."
            log.warning(message, self.max_model_len, config.model)
        commit = commits.get("tokenizer") if config.tokenizer else self.checkpoint.commit
        self._tokenizer_folder, self._tokenizer_commit = fetch_tokenizer(
            config.tokenizer or config.model, commit, config.trust_remote_code, self.sees_images
        )
        load = legacy.load_old_tokenizer if config.legacy else _tokenizer_loader(config)
        self.tokenizer = load(self._tokenizer_folder, config.trust_remote_code, self.sees_images)
        self.draft = None
        if name := config.engine.draft_model:
            self.draft = DraftFiles(name, self.tokenizer, config.trust_remote_code)
        pooler = self.checkpoint.pooler
        if not pooler:  # an encoder's tokenizer may well lose case and spaces
            warn_of_lost_text(self.tokenizer)
        elif pooler.truncates and config.prompt.truncate == "error":
            message = "As in sentence-transformers, texts are cut to %d tokens."
            log.info(message, self.max_model_len)
        warn_of_unused_weights(config, self.checkpoint)
        if self.adapter and not config.tokenizer:
            warn_of_adapters_template(self.adapter, self._tokenizer_folder)
        self._merges_adapter = True
        self.hashes: dict[str, list[Any]] = {}  # as `Fingerprints.known`, once a job has made them
        warn_of_quantisation(config, self.checkpoint)
        narrowing = {"quantization": config.quantization, "kv_cache_dtype": config.kv_cache_dtype}
        self._narrowing = [f"{k}={v}" for k, v in narrowing.items() if v not in (None, "auto")]

    @property
    def commits(self) -> dict[str, str]:
        found = {"model": self.checkpoint.commit, "tokenizer": self._tokenizer_commit}
        found["adapter"] = self.adapter.commit if self.adapter else None
        return {name: commit for name, commit in found.items() if commit}

    def download(self) -> None:
        """An adapter that cannot be used is refused here, before a run records it."""
        if self.adapter and self._legacy and legacy.is_empty(self.adapter):
            self._merges_adapter = False
        elif self.adapter:
            self.adapter.open_tensors()
        _download_weights(self.checkpoint)
        if self.draft:
            _download_weights(self.draft.checkpoint)

    def identify(self, fingerprints: Fingerprints) -> dict[str, str | None]:
        """Downloads the weights if they are on the Hub."""
        self.download()

        def of(owner: BaseCheckpoint | Adapter) -> str:
            return owner.commit or fingerprints.of(owner.config_files() + owner.weight_files())

        tokenizer = _matching(self._tokenizer_folder, TOKENIZER_FILES)
        model = of(self.checkpoint)
        weights = self.checkpoint.weights_name()
        if self.checkpoint.commit and weights != legacy.old_weights_name(self.checkpoint):
            model += f":{weights}"  # the commit alone stands for the weights that used to be read
        return {
            "model": model,
            "tokenizer": self._tokenizer_commit or fingerprints.of(tokenizer),
            "adapter": of(self.adapter) if self.adapter else None,
        }

    def describe(self, identity: dict[str, str | None], dtype: str) -> Model:
        checkpoint = self.checkpoint
        fingerprints = [fingerprint for fingerprint in identity.values() if fingerprint]
        # With longrope, max_model_len chooses between what are in effect two models.
        if checkpoint.short_context and self.max_model_len > checkpoint.short_context:
            fingerprints.append("long")
        if checkpoint.model_impl != "native":
            fingerprints.append(checkpoint.model_impl)
        fingerprints += self._narrowing
        adapter = self.adapter if self._merges_adapter else None
        return Model(
            folder=str(checkpoint.folder),
            tokenizer_folder=str(self._tokenizer_folder),
            fingerprint="+".join(fingerprints),
            dtype=dtype,
            vocab_size=checkpoint.vocab_size,
            max_model_len=self.max_model_len,
            eos_token_ids=self._eos_token_ids(),
            adapter_folder=str(adapter.folder) if adapter else None,
            sees_images=self.sees_images,
            commits=self.commits,
            hf_overrides=checkpoint.hf_overrides,
            downloads=self._downloads(),
            model_config=checkpoint.model_config,
            draft=self.draft.describe() if self.draft else None,
        )

    def _eos_token_ids(self) -> frozenset[int]:
        named = {self.tokenizer.eos_token_id, *getattr(self.tokenizer, "turn_ends", ())} - {None}
        named |= self.checkpoint.eos_token_ids
        return frozenset(token for token in named if 0 <= token < self.checkpoint.vocab_size)

    def _downloads(self) -> tuple[str, ...]:
        folders = {"model": self.checkpoint.folder, "tokenizer": self._tokenizer_folder}
        if self.adapter:
            folders["adapter"] = self.adapter.folder
        paths = {path for name in self.commits for path in _matching(folders[name], ["**/*"])}
        return tuple(sorted(map(str, paths)))


def _open_checkpoint(config: Config, revision: str | None) -> BaseCheckpoint:
    if config.legacy:
        return legacy.open_checkpoint(config.model, revision)
    wanted = EngineConfig(
        config.model,
        revision,
        tuning=config.engine,
        trust_remote_code=config.trust_remote_code,
        quantization=config.quantization,
        kv_cache_dtype=config.kv_cache_dtype,
        task=cast(Any, config.task.name) if config.task.pools else None,
        pooling=config.pooling,
    )
    return open_checkpoint(wanted)


def _download_weights(checkpoint: BaseCheckpoint) -> None:
    if checkpoint.commit and not (checkpoint.folder / checkpoint.weights_name()).exists():
        log.info("Downloading %s from the Hub.", checkpoint.name)
    checkpoint.weight_files()


def _tokenizer_loader(config: Config) -> Callable[[Path | str, bool, bool], Any]:
    return load_closing_tokenizer if config.task.pools else load_tokenizer


def _refuse_urls(config: Config) -> None:
    names = {key: getattr(config, key) for key in ("model", "tokenizer", "adapter")}
    names["engine.speculation"] = config.engine.draft_model
    for key, name in names.items():
        if name and URL.search(name):
            raise JobError(
                f"{key} cannot be a URL: {name}. Give a folder on a local or mounted disk, or a "
                "Hub id such as openai-community/gpt2."
            )


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
