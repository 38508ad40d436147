"""A checkpoint that our own decoder or encoder runs for embeddings, or as a classifier."""

import dataclasses
import re
from collections.abc import Callable

from engine.config import EngineConfig
from engine.errors import EngineError, Unsupported
from engine.loading.checkpoint import Checkpoint
from engine.loading.sentence_transformers import SentenceFiles
from engine.models.families import FAMILIES, bert
from engine.models.spec import Family, Raw, architecture_of, require
from engine.pooling import Dense, PoolerSpec

CLASSIFIER = "ForSequenceClassification"
REWARD_MODEL = "Qwen2ForRewardModel"
HEAD = re.compile(r"(Text)?(For[A-Z]\w+|LMHeadModel|Model)$")  # how a class's name ends


class PoolingCheckpoint(Checkpoint):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config.model, config.revision, config.hf_overrides, config.model_config)
        if not config.model_config:
            with self.refusing():
                pooler = self._pooler(config)
            self.model_config = dataclasses.replace(self.model_config, pooler=pooler)

    def require_layout(self, tp: int, pp: int) -> None:
        if self.spec.encoder and tp * pp > 1:
            raise EngineError(
                f"tp={tp} pp={pp} cannot work: an encoder such as {self.name} runs whole on one "
                "device. Set tp=1 pp=1, and use dp for more devices."
            )
        super().require_layout(tp, pp)

    def name_layouts(self, wanted: Callable[[int, int], bool]) -> str:
        if self.spec.encoder:
            return "tp=1 pp=1" if wanted(1, 1) else ""
        return super().name_layouts(wanted)

    def image_processor(self) -> None:
        return None

    def _find_family(self) -> Family:
        raw = self.raw
        kind = raw.get("model_type", "")
        family = (FAMILIES | bert.FAMILIES).get(kind)
        if not family:
            raise Unsupported(f"Our models have no family for model_type={kind}.")
        name = architecture_of(raw)
        if name and HEAD.sub("", name) not in {HEAD.sub("", own) for own in family.architectures}:
            raise Unsupported(f"Its architecture is {name}, which is not that of {kind}.")
        if "AutoModel" in raw.get("auto_map", ()) and name != REWARD_MODEL:
            raise Unsupported("It has code of its own, which may attend otherwise than ours.")
        require(family.text_config(raw), is_causal=True)  # as a decoder's config may deny
        return dataclasses.replace(family, unused=(*family.unused, "lm_head."))

    def _pooler(self, config: EngineConfig) -> PoolerSpec:
        files = SentenceFiles(self.fetch_sentence_files())
        is_encoder = self.spec.encoder is not None
        width = self.spec.hidden_size
        if config.task == "embed":
            pooler = files.embedder(config.pooling, width, "mean" if is_encoder else "last")
            return dataclasses.replace(pooler, bidirectional=is_encoder)
        is_reward_model = architecture_of(self.raw) == REWARD_MODEL
        labels = ("LABEL_0",) if is_reward_model else labels_of(self.raw)
        return PoolerSpec(
            type="cls" if is_encoder else "last",
            layers=self._classifier(len(labels)),
            labels=labels,
            padding=None if is_encoder else self.raw.get("pad_token_id", self.config.pad_token_id),
            bidirectional=is_encoder,
            **files.text_rules,
        )

    def _classifier(self, labels: int) -> tuple[Dense, ...]:
        width = self.spec.hidden_size
        if self.spec.encoder:
            first, last = self.spec.encoder.classifier
            return Dense(first, width, width, activation="tanh"), Dense(last, labels, width)
        if architecture_of(self.raw) == REWARD_MODEL:
            return Dense("score.0", width, width, activation="relu"), Dense("score.2", 1, width)
        return (Dense("score", labels, width, bias=False),)


def labels_of(raw: Raw) -> tuple[str, ...]:
    """Of a classifier. Any other model is refused."""
    if not architecture_of(raw).endswith(CLASSIFIER):
        raise EngineError(
            f"task=classify needs a *{CLASSIFIER} model, but its architecture is "
            f"{architecture_of(raw) or 'not stated'}. A language model picks labels with "
            "task=choose."
        )
    named = {int(index): label for index, label in (raw.get("id2label") or {}).items()}
    count = len(named) or raw.get("num_labels", 2)
    return tuple(str(named.get(index, f"LABEL_{index}")) for index in range(count))
