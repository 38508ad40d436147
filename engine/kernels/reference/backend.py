"""The kernel interface in plain torch."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine.config import Numerics
from engine.kernels.interface import (
    Activation,
    Batch,
    DeltaNet,
    ExpertGroups,
    GroupRouting,
    Heads,
    Layout,
    Matrix,
    Norm,
)
from engine.kernels.quantised import (
    QuantisedWeight,
    saturate,
)
from engine.kernels.reference.attention import attend, last_seen_by_token, rectangles
from engine.kernels.reference.delta import delta_step
from engine.kernels.reference.matmul import activate, pack_quantised, product


class ReferenceKernels:
    block_size = 8

    def __init__(self, dtype: str, device: str, kv_cache_dtype: str = "auto") -> None:
        self.device = torch.device(device)
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.kv_cache_dtype = kv_cache_dtype
        self.cache_dtype = torch.float8_e4m3fn if kv_cache_dtype == "fp8" else self.dtype
        name = torch.cuda.get_device_name() if device == "cuda" else "cpu"
        self.numerics = Numerics(dtype, "reference", f"torch {torch.__version__}", name, False)

    def pack(self, weight: Tensor | QuantisedWeight, bias: Tensor | None) -> Matrix:
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        if isinstance(weight, QuantisedWeight):
            return pack_quantised(weight, bias, self.device)
        return Matrix(weight.to(self.device, self.dtype, copy=True).contiguous(), bias, len(weight))

    def block_bytes(self, heads: Heads) -> int:
        return self.block_size * _parts(heads) * heads.kv * heads.dim * self.cache_dtype.itemsize

    def new_cache(self, blocks: int, heads: Heads) -> Tensor:
        shape = (blocks, self.block_size, _parts(heads), heads.kv, heads.dim)
        return torch.empty(shape, dtype=self.cache_dtype, device=self.device)

    def plan(self, layout: Layout, heads: Heads) -> list[np.ndarray]:
        return [layout.counts.cumsum()]

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return table.data[tokens]

    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
        return activate(product(x, matrix), activation)

    def activate(self, x: Tensor, activation: Activation | None) -> Tensor:
        return activate(x, activation)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            residual += update
        if norm.bias is None:
            return _rms_norm(residual, norm.weight, norm.eps)
        x = F.layer_norm(residual.float(), norm.weight.shape, norm.weight, norm.bias, norm.eps)
        return x.to(self.dtype)

    def gate(self, x: Tensor, gates: Tensor, kind: str) -> Tensor:
        return (x * activate(gates.float(), Activation(kind, gated=False))).to(self.dtype)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (torch.tanh(x.float() / cap) * cap).to(self.dtype)

    def route(self, logits: Tensor, chosen: int, renormalise: bool) -> tuple[Tensor, Tensor]:
        experts = logits.argsort(dim=1, descending=True, stable=True)[:, :chosen]
        topk_weights = logits.float().softmax(1).gather(1, experts)
        if renormalise:
            topk_weights /= topk_weights.sum(1, keepdim=True)
        return topk_weights, experts.int()

    def route_by_groups(
        self, logits: Tensor, chosen: int, renormalise: bool, routing: GroupRouting, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        scores = logits.float().sigmoid()
        merits = (scores + bias).unflatten(1, (routing.groups, -1))
        group_merits = merits.topk(2).values.sum(-1)
        ranked = group_merits.argsort(dim=1, descending=True, stable=True)
        dropped = ranked[:, routing.kept_groups :]
        merits.scatter_(1, dropped[..., None].expand(-1, -1, merits.shape[2]), -torch.inf)
        experts = merits.flatten(1).argsort(dim=1, descending=True, stable=True)[:, :chosen]
        topk_weights = scores.gather(1, experts)
        if renormalise:
            topk_weights /= topk_weights.sum(1, keepdim=True) + 1e-20
        return topk_weights * routing.scale, experts.int()

    def group_by_expert(self, chosen: Tensor, count: int) -> ExpertGroups:
        ids, order = chosen.flatten().sort(stable=True)
        places = order.argsort().view(chosen.shape)
        bounds = torch.arange(count + 1, dtype=ids.dtype, device=ids.device)
        offsets = torch.searchsorted(ids, bounds, out_int32=True)
        return ExpertGroups(order // chosen.shape[1], places, offsets)

    def grouped_linear(
        self,
        x: Tensor,
        matrices: Matrix,
        offsets: Tensor,
        activation: Activation | None = None,
        sources: Tensor | None = None,
    ) -> Tensor:
        rows = x if sources is None else x[sources]
        groups = rows.split(offsets.diff().tolist())
        products = [product(own, matrices, e) for e, own in enumerate(groups) if len(own)]
        return activate(torch.cat(products or [x.new_empty(0, matrices.outputs)]), activation)

    def mix(self, x: Tensor, places: Tensor, topk_weights: Tensor) -> Tensor:
        return (x[places] * topk_weights[..., None]).sum(1).to(self.dtype)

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
        q, k, v = qkv.unflatten(1, (-1, heads.dim)).split([heads.queries, heads.kv, heads.kv], 1)
        if norms:
            q, k = _rms_norm(q, norms[0], eps), _rms_norm(k, norms[1], eps)
        rows = batch.positions if rope_rows is None else rope_rows
        keys = self.rotate(k.flatten(1), rows, angles)
        self.store_kv(keys, v.flatten(1), cache, batch, heads)
        return self.rotate(q.flatten(1), rows, angles)

    def rotate(self, x: Tensor, positions: Tensor, cos_sin_cache: Tensor) -> Tensor:
        a, b = x.unflatten(1, (-1, cos_sin_cache.shape[1])).chunk(2, dim=-1)
        cos, sin = cos_sin_cache[positions, None].chunk(2, dim=-1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1).flatten(1).to(x.dtype)

    def store_kv(
        self, keys: Tensor, values: Tensor | None, cache: Tensor, batch: Batch, heads: Heads
    ) -> None:
        entries = torch.stack([keys] if values is None else [keys, values], dim=1)
        if self.kv_cache_dtype == "fp8":
            entries = saturate(entries, "e4m3")
        places = self._locate(batch, batch.tables, batch.positions)
        cache[places] = entries.unflatten(2, (heads.kv, heads.dim))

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
        queries = queries.unflatten(1, (heads.queries, heads.dim))
        out = queries.new_empty(len(queries), heads.queries, heads.value_dim)
        for rows, length in rectangles(batch):
            positions = batch.positions[rows]  # [sequences, queries]
            keys = torch.arange(length, device=self.device)
            last_seen = last_seen_by_token(batch)[rows]
            padded = torch.minimum(keys, last_seen[:, -1:])
            entries = cache[self._locate(batch, batch.tables[rows[:, :1]], padded)].to(self.dtype)
            # A NaN would get through the mask, to a prefix that other rows share. So it is
            # cleared, and then given to the tokens that really see it.
            broken = ~entries.isfinite().flatten(2).all(-1)
            mask = (keys <= last_seen[..., None]) & (keys > positions[..., None] - window)
            sees_broken = (mask & broken[:, None]).any(-1)
            entries = entries.nan_to_num_(0, 0, 0).transpose(1, 3)
            q = queries[rows].transpose(1, 2)
            k = entries[:, :, 0]
            v = entries[:, :, -1, :, : heads.value_dim]
            result = attend(q, k, v, mask[:, None], scale, soft_cap, sinks)
            out[rows] = result.transpose(1, 2).masked_fill(sees_broken[..., None, None], torch.nan)
        return out.flatten(1)

    def gated_delta(self, x: Tensor, states: Tensor, batch: Batch, delta: DeltaNet) -> Tensor:
        out = x.new_zeros(len(x), delta.heads.values * delta.heads.value_dim)
        for first, count, index in batch.plan[0].view(-1, 3).tolist():
            if count and batch.positions[first] == 0:
                states[index] = 0
            for token in range(first, first + count):
                out[token] = delta_step(x[token].float(), states[index], delta)
        return out

    def logsumexp(self, logits: Tensor) -> Tensor:
        return logits.float().logsumexp(dim=-1)

    def penalise(self, logits: Tensor, counts: Tensor, slots: Tensor, penalties: Tensor) -> Tensor:
        repetition, presence, frequency = penalties.T[:, :, None]
        logits = logits.float()
        counts = counts[slots]
        uses = counts // 2
        scaled = torch.where(logits > 0, logits / repetition.float(), logits * repetition.float())
        offsets = uses * frequency + (uses > 0) * presence
        return torch.where(counts > 0, scaled - offsets.float(), logits)

    def sample(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        return self.draw(logits, settings), self.logsumexp(logits)

    def draw(self, logits: Tensor, settings: Tensor) -> Tensor:
        logits = logits.float()
        temperature, top_k, top_p, min_p, uniform = settings.T[:, :, None]
        size, temperature = logits.shape[1], temperature.float()
        top, best = logits.max(dim=-1, keepdim=True)
        weights = ((logits - top) / temperature).exp()

        ranked, order = logits.sort(dim=-1, descending=True)
        count = torch.where(top_k > 0, top_k.clamp(max=size), size).long()
        weights *= logits >= ranked.gather(1, count - 1)
        mass = weights.gather(1, order).cumsum(-1, dtype=torch.float64)
        last = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
        weights *= (logits >= ranked.gather(1, last)) & (weights >= min_p)

        mass = weights.cumsum(-1, dtype=torch.float64)
        drawn = (mass <= uniform * mass[:, -1:]).sum(-1, keepdim=True).clamp(max=size - 1)
        return torch.where(temperature == 0, best, drawn)[:, 0].int()

    def _locate(self, batch: Batch, tables: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        blocks = batch.blocks[tables + positions // self.block_size]
        return blocks.long(), (positions % self.block_size).long()


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)


def _parts(heads: Heads) -> int:
    """Of a cache entry: the key, and the value unless it lies in the key."""
    return 1 if heads.latent else 2
