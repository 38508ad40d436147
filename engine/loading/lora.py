"""A LoRA adapter, which is merged into plain weights and runs beside quantised ones."""

import logging
import re

import torch
from torch import Tensor

from engine.errors import EngineError
from engine.loading.adapter import Adapter
from engine.loading.expert_lora import EXPERT_FACTOR, ExpertLora
from engine.loading.names import bare, has_part, layer_of, peft_path
from engine.loading.part import Factors
from engine.loading.tensors import MATRIX_KINDS, Tensors, has_matrix
from engine.models.sharding import ShardSlice
from engine.models.spec import Family, Spec

log = logging.getLogger(__name__)

MERGED_ROWS = 1024  # at a time
FACTOR = re.compile(r"\.lora_[AB]\.weight$")


class Lora:
    """Each of the adapter's tensors is applied, refused, or named in a warning."""

    def __init__(
        self,
        adapter: Adapter,
        base: Tensors,
        family: Family,
        tower: tuple[str, ...] = (),
        spec: Spec | None = None,
    ) -> None:
        """Only with a `spec` can it adapt experts."""
        self._adapter = adapter
        self._tensors = adapter.open_tensors()
        self._modules: set[str] = set()  # their bare names
        self._homeless: list[str] = []  # tensors for modules that only other layers store
        self._experts = ExpertLora(adapter, self._tensors, spec)
        for name in self._tensors.names:
            if EXPERT_FACTOR.search(name):
                continue
            if self._can_merge(name, base):
                self._modules.add(FACTOR.sub("", name))
            elif _only_in_other_layers(FACTOR.sub("", name), base, family):
                self._homeless.append(name)
            elif not self._is_copy(name, base):
                raise adapter.refusal(f"the tensor {self._tensors.stored_name(name)}")
        if twice := [key for key in self._tensors.shadowed if not EXPERT_FACTOR.search(bare(key))]:
            log.warning("The adapter %s has %s twice.", adapter.name, twice[0])
        if not self._modules and not self._experts.pairs:
            raise EngineError(f"The adapter {adapter.name} has no lora_A or lora_B tensors.")
        self._warn_of_no_effect([part for part in family.unused if part.strip(".") not in tower])
        self._warn_of_missing_targets(base, family)
        self._warn_of_other_rank()

    def refuse_experts(self) -> None:
        if self._experts.pairs:
            raise self._adapter.refusal("LoRA on the experts of a quantised model")

    def factors(
        self, name: str, slices: tuple[ShardSlice, ...], device: torch.device
    ) -> Factors | None:
        """Those for these slices of a weight, in float32."""
        exact = self._sliced(name, slices, device)
        return Factors(exact.a.float(), exact.b.float()) if exact else None

    def merge(self, name: str, weight: Tensor, slices: tuple[ShardSlice, ...]) -> Tensor:
        exact = self._sliced(name, slices, weight.device)
        if not exact:
            return weight
        a, b = exact
        merged = weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for part, factors in zip(merged.split(MERGED_ROWS), b.split(MERGED_ROWS), strict=True):
            part += (factors @ a).float()
        return merged

    def refuse_homeless(self, unneeded: tuple[str, ...]) -> None:
        """`unneeded` has parts of the names of the modules that this rank does not run."""
        for name in self._homeless:
            if not has_part(name, unneeded):
                raise self._adapter.refusal(f"the tensor {self._tensors.stored_name(name)}")

    def _sliced(
        self, name: str, slices: tuple[ShardSlice, ...], device: torch.device
    ) -> Factors | None:
        """In float64, so that the order of the library's sums cannot reach float32's last bit."""
        module = bare(name).removesuffix(".weight")
        if module in self._modules:
            a, b = self._factors(module)
            scale = self._scale(module)
        elif found := self._experts.find(module):
            (a, b), scale = found
        else:
            return None
        if (len(b), a.shape[1]) != tuple(part.size for part in slices):
            raise EngineError(f"{self._adapter.name} is for another model: {name} does not fit.")
        rows, columns = slices
        scaled = scale * b[rows.as_slice].to(device, torch.float64)
        return Factors(a[:, columns.as_slice].to(device, torch.float64), scaled)

    def _factors(self, module: str) -> tuple[Tensor, Tensor]:
        return self._tensors[f"{module}.lora_A.weight"], self._tensors[f"{module}.lora_B.weight"]

    def _path(self, module: str) -> str:
        stored = self._tensors.stored_name(f"{module}.lora_A.weight")
        return FACTOR.sub("", peft_path(stored))

    def _rank(self, module: str) -> int:
        return len(self._tensors[f"{module}.lora_A.weight"])

    def _scale(self, module: str) -> float:
        return self._adapter.scale(self._path(module), self._rank(module))

    def _can_merge(self, name: str, base: Tensors) -> bool:
        module = FACTOR.sub("", name)
        if ".experts." in module or not has_matrix(base, module):
            return False
        if not all(f"{module}.lora_{half}.weight" in self._tensors for half in "AB"):
            return False
        a, b = self._factors(module)
        if a.ndim < 2 or b.ndim < 2 or len(a) != b.shape[1]:
            raise EngineError(
                f"The adapter {self._adapter.name} has factors of shapes {tuple(a.shape)} and "
                f"{tuple(b.shape)} for {module}, which do not multiply. If it was trained in "
                "shards, gather them and save it again."
            )
        return True

    def _is_copy(self, name: str, base: Tensors) -> bool:
        """PEFT saves the base's own head along with an adapter that targets it."""
        if name not in base:
            return False
        own = self._tensors[name]
        return torch.equal(own, base[name].to(own.dtype))

    def _warn_of_no_effect(self, unused_parts: list[str]) -> None:
        name = self._adapter.name
        unused = {m for m in self._modules if has_part(f"{m}.", unused_parts)}
        if unused:
            message = "%d modules of the adapter %s are not used, such as %s."
            log.warning(message, len(unused), name, min(unused))
        for module in self._modules - unused:
            a, b = self._factors(module)
            if self._scale(module) and a.any() and b.any():
                return
        for pair in self._experts.pairs.values():
            if pair.scale and all(self._tensors.as_stored(key).any() for key in (pair.a, pair.b)):
                return
        log.warning("The adapter %s changes no weight, so the results are the base model's.", name)

    def _warn_of_missing_targets(self, base: Tensors, family: Family) -> None:
        missing = []
        for name in base.names:
            module, _, kind = name.rpartition(".")
            if kind not in MATRIX_KINDS or module in self._modules or ".experts." in module:
                continue
            layer = layer_of(module, family.layer_prefix)
            if layer is None:
                continue
            targets = map(bare, self._adapter.targets(layer))
            if any(f".{module}".endswith(f".{target}") for target in targets):
                missing.append(module)
        if missing:
            message = "The adapter %s has no tensors for %d modules that it targets, such as %s."
            log.warning(message, self._adapter.name, len(missing), min(missing))

    def _warn_of_other_rank(self) -> None:
        for module in sorted(self._modules):
            stated = self._adapter.stated_rank(self._path(module))
            if stated != self._rank(module):
                log.warning(
                    "The config of the adapter %s gives %s rank %d, but its tensors have rank %d, "
                    "which sets the scale here.",
                    self._adapter.name,
                    module,
                    stated,
                    self._rank(module),
                )
                return


def _only_in_other_layers(module: str, base: Tensors, family: Family) -> bool:
    """A layer that reads another's KV cache may store no projections of its own."""
    prefix = bare(family.layer_prefix)
    if not module.startswith(prefix) or ".experts." in module or has_matrix(base, module):
        return False
    within = module.removeprefix(prefix).partition(".")[2]
    return has_matrix(base, f"{prefix}0.{within}")
