"""Reads the slices of a checkpoint's tensors that one rank needs, with any adapter applied."""

import logging
import zlib
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from engine.errors import EngineError
from engine.loading.adapter import Adapter
from engine.loading.checkpoint import Checkpoint
from engine.loading.lora import Lora
from engine.loading.modules import ExpertLayout, Module, TrackedTensors, fused_expert
from engine.loading.names import bare, has_part, layer_of
from engine.loading.part import Part
from engine.loading.quantised import formats
from engine.loading.quantised.scheme import Scheme
from engine.loading.quantised.stored import quantise_by_row, random_part
from engine.loading.tensors import Tensors, has_matrix, wrong_shape
from engine.models.sharding import ShardSlice

log = logging.getLogger(__name__)

KV_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale")
UNUSED = ("inv_freq", "position_ids", "_extra_state")  # stored by some, though they are no weights


class Weights(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, *slices: ShardSlice, transposed: bool = False) -> Tensor:
        """On the device. It may be a view of the file, so whoever keeps it makes a copy.

        A quantised matrix is dequantised, and an adapter is merged in.
        """

    def read_matrix(
        self, name: str, rows: ShardSlice, inputs: ShardSlice, transposed: bool
    ) -> Part:
        """As `read`, but a quantised matrix stays so."""

    def skip(self, module: str) -> None:
        """Any tensors of this module, and any factors of an adapter for it, are not needed."""

    def warn_of_unread(self) -> None: ...


def read_whole(weights: Weights, name: str, shape: Sequence[int]) -> Tensor:
    return weights.read(name, *map(ShardSlice.whole, shape))


class RandomWeights:
    """For checks and benchmarks. Scaled so that activations stay near 1, as in a real model."""

    def __init__(self, device: torch.device, scheme: Scheme | None = None) -> None:
        self._device = device
        self._scheme = scheme

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, *slices: ShardSlice, transposed: bool = False) -> Tensor:
        shape = [part.size for part in slices]
        if len(shape) > 1:
            mean, spread = 0, shape[-1] ** -0.5
        elif name.endswith(("weight", "scale", "scalar")):  # of a norm, or a gain
            mean, spread = 1, 0.1
        else:
            mean, spread = 0, 0.1
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        return tensor.normal_(mean, spread, generator=self._generator(name))[_index(slices)]

    def read_matrix(
        self, name: str, rows: ShardSlice, inputs: ShardSlice, transposed: bool
    ) -> Part:
        rule = self._scheme.expected(name.removesuffix(".weight")) if self._scheme else None
        if not rule:
            return Part(self.read(name, rows, inputs))
        return random_part(rule, rows, inputs, self._generator(name))

    def skip(self, module: str) -> None:
        pass

    def warn_of_unread(self) -> None:
        pass

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))


class StoredWeights:
    def __init__(
        self,
        checkpoint: Checkpoint,
        adapter: Adapter | None,
        device: torch.device,
        tower: tuple[str, ...] = (),
        quantization: str | None = None,
    ) -> None:
        """`tower` has the modules of a vision tower that runs, on this rank or another."""
        self._checkpoint = checkpoint
        self._device = device
        self._scheme = checkpoint.scheme(quantization)
        self._tensors = Tensors(checkpoint.weight_files())
        self._tracked = TrackedTensors(checkpoint.name, self._tensors)
        self._skipped: list[str] = []
        self._lora = None
        if adapter:
            self._lora = Lora(adapter, self._tensors, checkpoint.family, tower, checkpoint.spec)
            if self._scheme:
                self._lora.refuse_experts()
        else:
            self._refuse_unmerged_adapter()

    def has(self, name: str) -> bool:
        module, _, kind = name.rpartition(".")
        return has_matrix(self._tensors, module) if kind == "weight" else name in self._tensors

    def read(self, name: str, *slices: ShardSlice, transposed: bool = False) -> Tensor:
        path, _, kind = name.rpartition(".")
        module = self._module(path, slices)
        if kind == "weight" and len(slices) == 2 and self._is_quantised(module):
            tensor = self._quantised(module, path, *slices).dense(slices[1].length)
        else:
            tensor = self._plain(module, kind, slices, transposed)
        return self._lora.merge(name, tensor, slices) if self._lora else tensor

    def read_matrix(
        self, name: str, rows: ShardSlice, inputs: ShardSlice, transposed: bool
    ) -> Part:
        path = name.removesuffix(".weight")
        module = self._module(path, (rows, inputs))
        scheme = self._scheme
        if self._is_quantised(module):
            part = self._quantised(module, path, rows, inputs)
        elif scheme and scheme.on_load and (rule := scheme.expected(path)):
            # Of whole rows, so that every `tp` runs the same weights.
            whole = self._plain(module, "weight", (rows, ShardSlice.whole(inputs.size)), transposed)
            part = quantise_by_row(whole, rule, inputs)
        else:
            return Part(self.read(name, rows, inputs, transposed=transposed))
        if self._lora:
            return part._replace(lora=self._lora.factors(name, (rows, inputs), self._device))
        return part

    def skip(self, module: str) -> None:
        self._skipped.append(f".{bare(module)}.")

    def warn_of_unread(self) -> None:
        unused = (*UNUSED, *self._checkpoint.family.unused, *self._skipped)
        unused += self._left_to_other_stages() + self._draft_layers()
        if self._lora:
            self._lora.refuse_homeless(unused)
        unread = self._tracked.unread
        names = [name for name in unread if not has_part(name, unused)]
        if kv_scales := {name for name in names if name.endswith(KV_SCALES)}:
            message = "The checkpoint's scales for an FP8 KV cache are not used, such as %s."
            log.warning(message, self._tensors.stored_name(min(kv_scales)))
            names = [name for name in names if name not in kv_scales]
        stored = sorted(map(self._tensors.stored_name, names)) + self._tensors.shadowed
        if stored:
            log.warning("%d stored tensors are not used, such as %s.", len(stored), stored[0])

    def _module(self, name: str, slices: tuple[ShardSlice, ...]) -> Module:
        spec, family = self._checkpoint.spec, self._checkpoint.family
        if spec.experts:
            shape = tuple(part.size for part in slices)
            layout = ExpertLayout(spec.experts.count, shape, family.transposed_experts)
            if expert := fused_expert(self._tracked, name, layout):
                return expert

        # Of two tensors that are tied, safetensors' save_model keeps the head.
        module = Module(self._tracked, name)
        if spec.tied_head and name == family.modules["embedding"] and "weight" not in module:
            head = Module(self._tracked, family.modules["head"])
            return head if "weight" in head else module
        return module

    def _is_quantised(self, module: Module) -> bool:
        return bool(self._scheme and not self._scheme.on_load and formats.is_quantised(module))

    def _quantised(self, module: Module, name: str, rows: ShardSlice, inputs: ShardSlice) -> Part:
        rule = self._scheme.rule(name) if self._scheme else None
        if not rule:
            raise EngineError(
                f"{name} of {self._checkpoint.name} has scales, but its quantization_config does "
                "not say how that module is quantised."
            )
        rows = module.stored_rows(rows)
        stored = formats.read(formats.Source(module, rule, rows.size, inputs.size, self._device))
        return stored.cut(rule, rows, inputs, self._device)

    def _plain(
        self, module: Module, kind: str, slices: tuple[ShardSlice, ...], transposed: bool
    ) -> Tensor:
        name = module.describe(kind)
        if slices:
            slices = (module.stored_rows(slices[0]), *slices[1:])
        shape = tuple(part.size for part in slices)
        tensor = module[kind].t() if transposed else module[kind]
        if tensor.shape != shape:
            raise wrong_shape(name, tensor.shape, shape)
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            raise EngineError(
                f"{name} is quantised, as {tensor.dtype}, but it lacks its scales, or config.json "
                "lacks its quantization_config."
            )
        return tensor[_index(slices)].to(self._device)

    def _draft_layers(self) -> tuple[str, ...]:
        """Parts of the names of the layers past the last, which serve only speculation."""
        family = self._checkpoint.family
        if not family.draft_layers:
            return ()
        layers = {layer_of(name, family.layer_prefix) for name in self._tensors.names}
        beyond = [n for n in layers if n is not None and n >= self._checkpoint.spec.layers]
        return tuple(f".{bare(family.layer_prefix)}{layer}." for layer in beyond)

    def _left_to_other_stages(self) -> tuple[str, ...]:
        """Parts of the names of the tensors that another pipeline stage may read."""
        family = self._checkpoint.family
        norm = family.modules["attention_norm"] + ".weight"
        layers = [
            f".{bare(family.layer_prefix)}{layer}."
            for layer in range(self._checkpoint.spec.layers)
            if bare(norm.format(layer)) in self._tracked.unread
        ]
        if not layers:
            return ()
        ends = [f".{bare(module)}." for module in family.modules.values() if "{}" not in module]
        return (*layers, *ends)

    def _refuse_unmerged_adapter(self) -> None:
        """Without this, a PEFT model's whole state dict would run as its base."""
        for name in self._tensors.names:
            module, factor, _ = name.partition(".lora_")
            weight = f"{module}.weight"
            if (
                factor
                and weight in self._tensors
                and ".base_layer." in self._tensors.stored_name(weight)
            ):
                raise EngineError(
                    f"The weights of {self._checkpoint.name} hold an adapter that is not merged, "
                    f"in {self._tensors.stored_name(name)}. Merge it with PEFT's "
                    "merge_and_unload, or save it with save_pretrained and give it as adapter."
                )


def _index(slices: tuple[ShardSlice, ...]) -> tuple[slice, ...]:
    return tuple(part.as_slice for part in slices)
