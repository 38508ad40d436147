"""An embedding model or a classifier that Transformers' own model code runs."""

import dataclasses
from typing import TYPE_CHECKING, Any

from engine.config import EngineConfig
from engine.errors import Unsupported
from engine.fallback.checkpoint import FallbackCheckpoint, FallbackConfig
from engine.loading.pooling_checkpoint import labels_of
from engine.loading.sentence_transformers import SentenceFiles
from engine.models.spec import architecture_of
from engine.pooling import PoolerSpec

if TYPE_CHECKING:
    from engine.fallback.pooling import EmbedderArchitecture


class PoolingFallbackCheckpoint(FallbackCheckpoint):
    def __init__(self, config: EngineConfig, model_impl: str) -> None:
        known = config.model_config
        self.classifies = bool(known.pooler.labels) if known else config.task == "classify"
        self._wanted = config.pooling
        super().__init__(config, model_impl)

    def adjust(self, config: EngineConfig) -> EngineConfig:
        """It keeps nothing between steps, so a step may have many prompts."""
        return config

    def _architecture_class(self) -> "type[EmbedderArchitecture]":
        from engine.fallback.pooling import ClassifierArchitecture, EmbedderArchitecture

        return ClassifierArchitecture if self.classifies else EmbedderArchitecture

    def _describe(self) -> FallbackConfig:
        if self.model_impl != "eager":
            raise Unsupported("Its own code embeds and classifies only with its own attention.")
        # Whether its tokens see later ones is unknown, so it is always given whole prompts.
        pooler = dataclasses.replace(self._pooler(), bidirectional=True)
        return dataclasses.replace(super()._describe(), pooler=pooler)

    def _pooler(self) -> PoolerSpec:
        files = SentenceFiles(self.fetch_sentence_files())
        if self.classifies:
            return PoolerSpec("cls", labels=labels_of(self.raw), **files.text_rules)
        architecture: Any = self.architecture
        generates = architecture_of(self.raw).endswith("ForCausalLM")
        return files.embedder(
            self._wanted, architecture.hidden_size, "last" if generates else "mean"
        )
