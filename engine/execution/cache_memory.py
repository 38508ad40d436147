"""The tensors behind one rank's caches."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from engine.caches import CacheSpec, KvCache
from engine.execution.slabs import SlabPlan
from engine.execution.transfer import upload
from engine.kernels.interface import Kernels
from engine.sizes import cdiv
from engine.step import BlockCopy

COPY_BYTES = 1 << 25  # most that is gathered at once


class CacheMemory:
    """A group that is alone on its rank has a tensor for each layer. Several share one buffer.

    So do all layers under the CPU kernels. A step's new blocks then lie in several huge pages,
    which the threads touch side by side, and no layer holds a page that is nearly empty.
    """

    def __init__(self, kernels: Kernels, specs: list[CacheSpec], plan: SlabPlan) -> None:
        self._kernels = kernels
        self._specs = specs
        self._plan = plan
        self._slab_bytes = plan.slab_bytes(specs)
        self._per_slab = {group.spec: group.blocks_per_slab for group in plan.groups}
        groups = len(set(specs))
        self._shared = groups > 1 or (groups == 1 and kernels.numerics.kernels == "cpu")
        self.caches: list[Tensor] = []  # one for each spec

    def allocate(self, slabs: int) -> None:
        if self._shared:
            self.caches = self._views(slabs)
        else:
            self.caches = [self._new(spec, slabs * self._per_slab[spec]) for spec in self._specs]

    def rows(self, spec: CacheSpec, blocks: np.ndarray) -> np.ndarray:
        """Where the scheduler's blocks lie in each of the group's caches."""
        if not self._shared:
            return blocks
        slabs, within = np.divmod(blocks, self._per_slab[spec])
        size = self._plan.block_bytes(spec)
        return (slabs * self._slab_bytes + size - 1) // size + within

    def copy(self, copies: list[BlockCopy]) -> None:
        for group in {copy.group for copy in copies}:
            spec = self._plan.groups[group].spec
            if spec in self._specs:
                pairs = [(copy.source, copy.target) for copy in copies if copy.group == group]
                self._copy(spec, self.rows(spec, np.array(pairs).T))

    def _copy(self, spec: CacheSpec, rows: np.ndarray) -> None:
        at_once = cdiv(COPY_BYTES, self._plan.block_bytes(spec))
        parts = upload(rows, np.int64, self._kernels.device).split(at_once, dim=1)
        for own_spec, cache in zip(self._specs, self.caches, strict=True):
            if own_spec == spec:
                words = cache.flatten(1).view(torch.int32)  # not every dtype can be indexed
                for sources, targets in parts:
                    words[targets] = words[sources]

    def _new(self, spec: CacheSpec, blocks: int) -> Tensor:
        if isinstance(spec, KvCache):
            return self._kernels.new_cache(blocks, spec.heads)
        shape = (blocks, spec.heads.state_size)
        return torch.empty(shape, dtype=torch.float32, device=self._kernels.device)

    def _views(self, slabs: int) -> list[Tensor]:
        """Each starts at its layer's blocks in the first slab, so one row serves all layers."""
        block_bytes = self._plan.block_bytes
        smallest = min(self._specs, key=block_bytes)
        buffer = self._new(smallest, cdiv(slabs * self._slab_bytes, block_bytes(smallest)))
        buffer = buffer.flatten().view(torch.uint8)
        views = []
        earlier_layers: Counter[CacheSpec] = Counter()
        for spec in self._specs:
            size = block_bytes(spec)
            start = earlier_layers[spec] * self._per_slab[spec] * size
            rows = (len(buffer) - start) // size
            block = self._new(spec, 1)[0]
            own = buffer[start : start + rows * size]
            views.append(own.view(block.dtype).view(rows, *block.shape))
            earlier_layers[spec] += 1
        return views
