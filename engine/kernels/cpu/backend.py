"""The back end: each method shapes its result, and calls one function in csrc/."""

import numpy as np
import torch
from torch import Tensor

from engine.config import Numerics
from engine.kernels.cpu import library
from engine.kernels.cpu.calls import huge_pages
from engine.kernels.cpu.matmuls import Matmuls
from engine.kernels.interface import (
    Batch,
    DeltaNet,
    ExpertGroups,
    GroupRouting,
    Heads,
    Layout,
    Norm,
)

VERSION = "1"  # raise it with any change that moves a bit


class CpuKernels(Matmuls):
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, dtype: str, build: str, kv_cache_dtype: str = "auto") -> None:
        super().__init__(dtype, build)
        self.numerics = Numerics(dtype, "cpu", VERSION, library.instruction_set(build), True)
        self.kv_cache_dtype = kv_cache_dtype
        self.block_size: int = self._c.block_size()
        self._fp8 = kv_cache_dtype == "fp8"

    def block_bytes(self, heads: Heads) -> int:
        return heads.kv * self._c.page_bytes(heads.dim, heads.latent, self._fp8)

    def new_cache(self, blocks: int, heads: Heads) -> Tensor:
        return huge_pages((blocks, self.block_bytes(heads) // 4), torch.float32)

    def plan(self, layout: Layout, heads: Heads) -> list[np.ndarray]:
        return []

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is None:
            residual = residual.contiguous()
        else:
            update = update.contiguous()
        rows, width = residual.shape
        out = torch.empty(rows, width)
        tensors = (out, residual, update, norm.weight, norm.bias)
        self._call("add_norm", tensors, rows, width, norm.eps)
        return out

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        x = x.contiguous()
        self._call("soft_cap", (x,), *x.shape, cap)
        return x

    def route(self, logits: Tensor, chosen: int, renormalise: bool) -> tuple[Tensor, Tensor]:
        topk_weights = torch.empty(len(logits), chosen)
        experts = torch.empty_like(topk_weights, dtype=torch.int32)
        tensors = (topk_weights, experts, logits.contiguous())
        self._call("route", tensors, *logits.shape, chosen, renormalise)
        return topk_weights, experts

    def route_by_groups(
        self, logits: Tensor, chosen: int, renormalise: bool, routing: GroupRouting, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        topk_weights = torch.empty(len(logits), chosen)
        experts = torch.empty_like(topk_weights, dtype=torch.int32)
        tensors = (topk_weights, experts, logits.contiguous(), bias)
        self._call("route_by_groups", tensors, *logits.shape, chosen, renormalise, *routing)
        return topk_weights, experts

    def group_by_expert(self, chosen: Tensor, count: int) -> ExpertGroups:
        groups = ExpertGroups(
            sources=torch.empty(chosen.numel(), dtype=torch.int64),
            places=torch.empty(chosen.shape, dtype=torch.int64),
            offsets=torch.empty(count + 1, dtype=torch.int32),
        )
        self._call("group_by_expert", (*groups, chosen), *chosen.shape, count)
        return groups

    def mix(self, x: Tensor, places: Tensor, topk_weights: Tensor) -> Tensor:
        out = torch.empty(len(places), x.shape[1])
        self._call("mix", (out, x, places, topk_weights), *out.shape, places.shape[1])
        return out

    def rope_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        heads: Heads,
        angles: Tensor,
        norms: tuple[Tensor, Tensor] | None,
        eps: float,
        rope_rows: Tensor | None = None,
    ) -> Tensor:
        qkv = qkv.contiguous()
        rope_rows = batch.positions if rope_rows is None else rope_rows
        tensors = (qkv, cache, batch.blocks, batch.tables, batch.positions, angles, rope_rows)
        tokens, width = qkv.shape
        sizes = (tokens, heads.queries, heads.kv, heads.dim, self._fp8)
        self._call("rope_and_store", tensors + (norms or (None, None)), *sizes, eps)
        # The queries' columns. A slice would take half as long again.
        return qkv.as_strided((tokens, heads.queries * heads.dim), (width, 1))

    def rotate(self, x: Tensor, positions: Tensor, cos_sin_cache: Tensor) -> Tensor:
        out = torch.empty(x.shape)
        sizes = (*x.shape, x.stride(0), cos_sin_cache.shape[1])
        self._call("rotate", (out, x, positions, cos_sin_cache), *sizes)
        return out

    def store_kv(
        self, keys: Tensor, values: Tensor | None, cache: Tensor, batch: Batch, heads: Heads
    ) -> None:
        values = keys if values is None else values
        tensors = (keys, values, cache, batch.blocks, batch.tables, batch.positions)
        sizes = (len(keys), keys.stride(0), values.stride(0), heads.kv, heads.dim, heads.latent)
        self._call("store_kv", tensors, *sizes, self._fp8)

    def attention(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        heads: Heads,
        window: int,
        scale: float,
        soft_cap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        tokens = queries.shape[0]
        out = torch.empty(tokens, heads.queries * heads.value_dim)
        last_seen = batch.positions if batch.last_seen is None else batch.last_seen
        tensors = (out, queries, cache, batch.blocks, batch.tables, batch.positions, last_seen)
        sizes = (tokens, queries.stride(0), heads.queries, heads.kv, heads.dim, heads.latent)
        self._call("attention", (*tensors, sinks), *sizes, self._fp8, window, scale, soft_cap)
        return out

    def gated_delta(self, x: Tensor, states: Tensor, batch: Batch, delta: DeltaNet) -> Tensor:
        heads = delta.heads
        out = torch.empty(len(x), heads.values * heads.value_dim)
        (chunks,) = batch.plan
        parameters = (delta.convolution.contiguous(), delta.decay_rates, delta.dt_bias)
        tensors = (out, x, states, chunks, batch.positions, *parameters)
        sizes = (heads.keys, heads.values, heads.key_dim, heads.value_dim, heads.taps)
        self._call("gated_delta", tensors, len(chunks) // 3, x.stride(0), states.stride(0), *sizes)
        return out

    def logsumexp(self, logits: Tensor) -> Tensor:
        out = torch.empty(len(logits))
        self._call("logsumexp", (out, logits), *logits.shape)
        return out

    def penalise(self, logits: Tensor, counts: Tensor, slots: Tensor, penalties: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        self._call("penalise", (out, logits, counts, slots, penalties), *logits.shape)
        return out

    def draw(self, logits: Tensor, settings: Tensor) -> Tensor:
        tokens = torch.empty(len(logits), dtype=torch.int32)
        self._call("sample", (tokens, None, logits, settings), *logits.shape)
        return tokens

    def sample(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        tokens = torch.empty(len(logits), dtype=torch.int32)
        normalisers = torch.empty(len(logits))
        self._call("sample", (tokens, normalisers, logits, settings), *logits.shape)
        return tokens, normalisers
