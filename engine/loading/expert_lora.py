"""An adapter's factors for fused experts, which PEFT's `target_parameters` gives."""

import re
from typing import NamedTuple

from engine.loading.adapter import Adapter
from engine.loading.modules import EXPERT, FUSED_EXPERTS
from engine.loading.names import bare, peft_path
from engine.loading.part import Factors
from engine.loading.tensors import Tensors
from engine.models.spec import Spec

EXPERT_FACTOR = re.compile(r"\.experts\.lora_[AB]\.weight$")


class StoredPair(NamedTuple):
    a: str  # the stored name of [experts * rank, inputs]
    b: str  # and of [outputs, rank * experts]
    scale: float


class ExpertLora:
    """Both matrices' factors have one name but for a `base_layer`, so their shapes tell which."""

    def __init__(self, adapter: Adapter, tensors: Tensors, spec: Spec | None) -> None:
        """Without a `spec`, or experts in it, any such factor is refused."""
        self._tensors = tensors
        self._count = spec.experts.count if spec and spec.experts else 0
        self.pairs: dict[str, StoredPair] = {}  # by the bare name of the fused tensor
        shapes = {}
        if spec and spec.experts:
            width, inner = spec.hidden_size, spec.experts.expert.size
            shapes = {(2 * inner, width): "gate_up_proj", (width, inner): "down_proj"}

        keys = [key for key in tensors.stored_names if EXPERT_FACTOR.search(bare(key))]
        for key in keys:
            a_key, b_key = key.replace("lora_B", "lora_A"), key.replace("lora_A", "lora_B")
            if a_key not in keys or b_key not in keys:
                raise adapter.refusal(f"the tensor {key}")
            a, b = tensors.as_stored(a_key), tensors.as_stored(b_key)
            fused = shapes.get((len(b), a.shape[-1])) if a.ndim == b.ndim == 2 else None
            if not fused or len(a) != b.shape[1] or len(a) % self._count:
                raise adapter.refusal(f"the tensor {key}, whose shape fits no matrix of experts")
            path = EXPERT_FACTOR.sub(f".experts.{fused}", peft_path(key))
            scale = adapter.scale(path, len(a) // self._count)
            self.pairs[bare(path)] = StoredPair(a_key, b_key, scale)

    def find(self, module: str) -> tuple[Factors, float] | None:
        """One expert's factors for one of its matrices, and their scale."""
        expert = EXPERT.fullmatch(module)
        if not expert or expert["matrix"] not in FUSED_EXPERTS:
            return None
        fused, part, parts = FUSED_EXPERTS[expert["matrix"]]
        pair = self.pairs.get(f"{expert['experts']}.{fused}")
        if not pair:
            return None
        index = int(expert["index"])
        a = self._tensors.as_stored(pair.a).chunk(self._count)[index]
        b = self._tensors.as_stored(pair.b)[:, index :: self._count].chunk(parts)[part]
        return Factors(a, b), pair.scale
