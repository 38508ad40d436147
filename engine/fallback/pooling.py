"""Embeddings and classifiers through Transformers' own forward pass, one prompt at a time."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto import modeling_auto

from engine.caches import CacheSpec
from engine.errors import EngineError
from engine.fallback.architecture import OWN_CODE, Architecture
from engine.kernels.interface import Batch, Kernels
from engine.models.encoder import EncoderBatch
from engine.models.spec import Raw


class EmbedderArchitecture(Architecture):
    auto_class = "AutoModel"
    unused: tuple[str, ...] = ("pooler.",)
    builtin_names: Mapping[str, Any] = modeling_auto.MODEL_MAPPING_NAMES

    @property
    def hidden_size(self) -> int:
        return self._text_config.hidden_size

    def _remote_name(self, raw: Raw) -> str:
        return self._own_classes[self.auto_class]

    def _builtin_name(self, raw: Raw) -> str:
        kind = raw.get("model_type", "")
        if self.auto_class in self._own_classes:
            raise EngineError(OWN_CODE)
        if not isinstance(self.builtin_names.get(kind), str):
            raise EngineError(f"Transformers has no {self.auto_class} for model_type={kind}.")
        return self.builtin_names[kind]


class ClassifierArchitecture(EmbedderArchitecture):
    auto_class = "AutoModelForSequenceClassification"
    unused = ()
    builtin_names = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES


class EagerPooledModel:
    """Each chunk is a whole prompt. A classifier's logits stand in for all of its hidden states."""

    incoming = None

    def __init__(self, model: Any, kernels: Kernels, classifies: bool) -> None:
        self.kernels = kernels
        self.cache_specs: list[CacheSpec] = []
        self._model = model
        self._classifies = classifies

    @torch.no_grad()
    def forward(self, batches: Mapping[CacheSpec, Batch], caches: list[Tensor]) -> Tensor:
        (batch,) = batches.values()
        assert isinstance(batch, EncoderBatch) and batch.last_seen is not None
        ends = (batch.positions == batch.last_seen).nonzero()[:-1, 0].cpu() + 1
        tokens = batch.tokens.long().tensor_split(ends)
        token_types = batch.token_types.long().tensor_split(ends)
        rows = torch.cat(list(map(self._run, tokens, token_types)))
        return rows[batch.logits_indices].to(self.kernels.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        raise TypeError("A pooling model predicts no tokens")

    def _run(self, tokens: Tensor, token_types: Tensor) -> Tensor:
        inputs = {"input_ids": tokens[None], "attention_mask": torch.ones_like(tokens[None])}
        if token_types.any():
            inputs["token_type_ids"] = token_types[None]
        output = self._model(**inputs)
        if self._classifies:
            return output.logits.expand(len(tokens), -1)
        return output.last_hidden_state[0]
