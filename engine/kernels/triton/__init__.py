"""The Triton kernels, for NVIDIA GPUs from sm_80 on."""

import math
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from engine.config import Numerics
from engine.kernels.interface import Batch, Heads, Layout, Matrix, Norm
from engine.kernels.reference import ReferenceKernels
from engine.kernels.triton import attention, experts, matmul, planning, rows, sampling
from engine.kernels.triton.tiles import BLOCK, DEPTH, Target, Tile

VERSION = "1"  # raise it with any change that moves a bit
STRETCH = 2048  # elements that a program takes at once from a long row
ROPE_ROWS = 16
# The compiler would fuse a multiply and an add in one variant of a kernel and not in another.
OPTIONS = {"enable_fp_fusion": False}


# Triton's own versions of these two are meant for kernels, and slow on the host.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if all(grid):
        kernel[grid](*arguments, **constants, **OPTIONS)


class TritonKernels(ReferenceKernels):
    """Weights are laid out as the reference has them, so embedding and cuBLAS are inherited."""

    block_size = BLOCK

    def __init__(self, dtype: str, device: str, reproducible: bool) -> None:
        super().__init__(dtype, device)
        self.target = Target(90, 1, dtype == "float32")
        name, version = "interpreter", f"{VERSION}, Triton {triton.__version__}"
        if device == "cuda":
            gpu = torch.cuda.get_device_properties()
            name, capability = gpu.name, 10 * gpu.major + gpu.minor
            self.target = Target(capability, gpu.multi_processor_count, dtype == "float32")
            if not os.statvfs(cache := local_cache()).f_flag & os.ST_NOEXEC:  # it holds libraries
                os.environ.setdefault("TRITON_CACHE_DIR", str(cache))
        # The interpreter's dot is numpy's, whose bits depend on the row's place.
        self.numerics = Numerics(dtype, "triton", version, name, reproducible and device == "cuda")
        self._cublas = not reproducible
        self._compiled: set[tuple[Any, ...]] = set()

    def pack(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        matrix = super().pack(weight, bias)
        # The tile follows the batch, so each is compiled now and none during the job.
        if not self._cublas and (kind := (weight.shape, bias is None)) not in self._compiled:
            self._compiled.add(kind)
            for tile in self.target.matmul_tiles(weight.shape[1]):
                self.multiply(matrix.data.new_zeros(1, weight.shape[1]), matrix, tile)
        return matrix

    def new_cache(self, blocks: int, heads: Heads) -> Tensor:
        shape = (blocks, 2, heads.kv, BLOCK, heads.dim)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def plan(self, layout: Layout, heads: Heads) -> list[np.ndarray]:
        return planning.plan_items(layout, heads.group, self.target.attention_tile(heads.dim))

    def plan_sizes(self, tokens: int, chunks: int, heads: Heads) -> list[int]:
        tile = self.target.attention_tile(heads.dim)
        return planning.most_integers(tokens, chunks, heads.group, tile)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self._cublas:
            return super().linear(x, matrix)
        return self.multiply(x, matrix, self.target.matmul_tile(len(x), *matrix.data.shape))

    def multiply(self, x: Tensor, matrix: Matrix, tile: Tile) -> Tensor:
        (count, inputs), outputs = x.shape, matrix.outputs
        out = x.new_empty(count, outputs)
        launch(
            matmul.matmul,
            (cdiv(count, tile.rows) * cdiv(outputs, tile.columns),),
            *(out, x, matrix.data, matrix.bias, count, outputs, inputs),
            *(tile.rows, tile.columns, DEPTH, inputs % DEPTH > 0),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        out, (count, width) = torch.empty_like(residual), residual.shape
        launch(
            rows.add_norm,
            (count,),
            *(out, residual, update, norm.weight, norm.bias),
            *(width, norm.eps, next_power_of_2(width)),
            num_warps=8 if width > STRETCH else 4,
        )
        return out

    def activate(self, x: Tensor, kind: str, gated: bool) -> Tensor:
        count, width = len(x), x.shape[1] // (1 + gated)
        out = x.new_empty(count, width)
        launch(rows.activate, (count, cdiv(width, STRETCH)), out, x, width, kind, gated, STRETCH)
        return out

    def route(self, logits: Tensor, chosen: int, renormalise: bool) -> tuple[Tensor, Tensor]:
        count, size = logits.shape
        shares = logits.new_empty((count, chosen), dtype=torch.float32)
        ids = torch.empty_like(shares, dtype=torch.int32)
        sizes = (size, next_power_of_2(size), chosen, next_power_of_2(chosen))
        launch(experts.route, (count,), ids, shares, logits, *sizes, renormalise, num_warps=1)
        return shares, ids

    def grouped_linear(self, x: Tensor, matrices: Matrix, edges: Tensor) -> Tensor:
        groups, outputs, inputs = matrices.data.shape
        out, tile = x.new_empty(len(x), outputs), self.target.grouped_tile(inputs)
        launch(
            matmul.grouped_matmul,
            # Each group that has rows may end in a partial tile.
            (len(x) // tile.rows + min(groups, len(x)), cdiv(outputs, tile.columns)),
            *(out, x, matrices.data, edges, outputs, inputs, groups, next_power_of_2(groups)),
            *(tile.rows, tile.columns, DEPTH, inputs % DEPTH > 0),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out

    def mix(self, x: Tensor, places: Tensor, shares: Tensor) -> Tensor:
        (count, chosen), width = places.shape, x.shape[1]
        out, grid = x.new_empty(count, width), (count, cdiv(width, STRETCH))
        launch(experts.mix, grid, out, x, places, shares, width, chosen, STRETCH)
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
    ) -> Tensor:
        launch(
            rows.rope_and_store,
            (cdiv(len(qkv) * heads.kv, ROPE_ROWS), heads.group + 1),
            *(qkv, cache, batch.blocks, batch.tables, batch.positions, angles),
            *(*(norms or (None, None)), len(qkv), eps),
            *(heads.kv, heads.group, heads.dim, next_power_of_2(heads.dim // 2), BLOCK, ROPE_ROWS),
        )
        return qkv[:, : heads.queries * heads.dim]

    def attention(
        self, queries: Tensor, cache: Tensor, batch: Batch, heads: Heads, window: int, scale: float
    ) -> Tensor:
        tile, padded = self.target.attention_tile(heads.dim), max(16, next_power_of_2(heads.dim))
        out = queries.new_empty(queries.shape)
        carry = queries.new_empty((len(queries), heads.queries, padded + 16), dtype=torch.float32)
        for final, items in enumerate(batch.plan):
            launch(
                attention.attend,
                (len(items) // planning.FIELDS * heads.kv,),
                *(out, queries, cache, carry, batch.blocks, batch.positions, items),
                *(queries.stride(0), math.log2(math.e) * scale, window, final),
                *(heads.kv, heads.group, heads.dim, padded, BLOCK, tile.rows, tile.columns),
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
        return out

    def logsumexp(self, logits: Tensor) -> Tensor:
        out = logits.new_empty(len(logits))
        launch(sampling.logsumexp, out.shape, out, logits, logits.shape[1], STRETCH, num_warps=8)
        return out

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        out, size = logits.new_empty(len(logits), dtype=torch.int32), logits.shape[1]
        launch(sampling.sample, out.shape, out, logits, settings, size, STRETCH, num_warps=8)
        return out


def local_cache() -> Path:
    """On this node: the default, in a home folder on NFS, makes nodes race for its files."""
    folder = Path(tempfile.gettempdir(), f"arriero-triton-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    # Code is loaded from it, so one that another user made will not do.
    return folder if folder.lstat().st_uid == os.getuid() else Path(tempfile.mkdtemp())
