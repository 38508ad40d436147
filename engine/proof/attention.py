"""The case for RoPE, the cache write and attention."""

import itertools
import random
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from engine.kernels.interface import Batch, Kernels
from engine.kernels.shapes import AttentionShape
from engine.proof.batches import batch_of, layout_of
from engine.sizes import cdiv

UNWRITTEN = 0  # the block that stands for those that have left the window


class Attention:
    """Sequences behind one prefix, over a shuffled pool that is full of NaN.

    In pieces, the sequences advance together. Pieces of one or two make decodes behind the prefix.
    """

    def __init__(
        self,
        shape: AttentionShape,
        prefixes: tuple[int, ...],
        longest_suffix: int,
        normal: Callable[..., Tensor],
    ) -> None:
        self.shape = shape
        self.heads = heads = shape.heads
        self.prefixes = prefixes
        chance = random.Random(heads.dim)
        width = (heads.queries + 2 * heads.kv) * heads.dim
        common = normal(max(prefixes), width)
        # The first outlasts the others, so that it also runs alone.
        suffixes = [longest_suffix] + [chance.randrange(2, longest_suffix) for _ in prefixes[1:]]
        self.qkv = [
            torch.cat((common[:shared], normal(suffix, width)))
            for shared, suffix in zip(prefixes, suffixes, strict=True)
        ]
        turns = normal(max(map(len, self.qkv)), heads.dim // 2, spread=3)
        self.angles = torch.cat((turns.cos(), turns.sin()), dim=1)
        self.norms = (normal(heads.dim), normal(heads.dim)) if shape.qk_norm else None
        self.sinks = normal(heads.queries, spread=3) if shape.sinks else None
        # Positions whose tokens see each other: in the prefix, and across its end.
        ends = range(max(0, len(common) - 2), len(common) + 2)
        self.images = (range(3, len(common) // 2), ends) if shape.last_seen else ()

    def __call__(self, kernels: Kernels, pieces: tuple[int, ...]) -> Tensor:
        shape = self.shape
        cache, tables = self._pool(kernels, seed=pieces[0])
        outputs: list[list[Tensor]] = [[] for _ in tables]
        for start, end in itertools.pairwise(self._edges(pieces[0])):
            live = [i for i, rows in enumerate(self.qkv) if start < len(rows)]
            chunks = [self.qkv[i][start:end] for i in live]
            counts = [len(chunk) for chunk in chunks]
            batch = self._batch(kernels, start, counts, [tables[i] for i in live])
            queries = self._store(kernels, torch.cat(chunks).to(kernels.dtype), cache, batch)
            scale = 0.9 * self.heads.dim**-0.5
            results = kernels.attention(
                queries, cache, batch, self.heads, shape.window, scale, shape.soft_cap, self.sinks
            )
            for i, result in zip(live, results.split(counts), strict=True):
                outputs[i].append(result)
        return torch.cat([result for results in outputs for result in results])

    def _batch(
        self, kernels: Kernels, start: int, counts: list[int], tables: list[list[int]]
    ) -> Batch:
        freed = max(0, start - self.shape.window + 1) // kernels.block_size
        layout = layout_of(start, counts, [[UNWRITTEN] * freed + own[freed:] for own in tables])
        layout = layout._replace(window=self.shape.window)
        if self.images:
            last_seen = np.arange(start + max(counts))
            for image in self.images:
                last_seen[image.start : image.stop] = image.stop - 1
            ends = [start + count for count in counts]
            each = [last_seen[start:end].clip(max=end - 1) for end in ends]
            layout = layout._replace(last_seen=np.concatenate(each))
        return batch_of(layout, kernels.plan(layout, self.heads), kernels.device)

    def _store(self, kernels: Kernels, qkv: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Returns the queries."""
        heads = self.heads
        if self.shape.fused_rope:
            rows = batch.positions // 2 if self.shape.rope_rows else None
            return kernels.rope_and_store(
                qkv, cache, batch, heads, self.angles, self.norms, 1e-6, rows
            )
        widths = [count * heads.dim for count in (heads.queries, heads.kv, heads.kv)]
        queries, keys, values = qkv.split(widths, dim=1)
        kernels.store_kv(keys, None if heads.latent else values, cache, batch, heads)
        return queries

    def _pool(self, kernels: Kernels, seed: int) -> tuple[Tensor, list[list[int]]]:
        size = kernels.block_size
        own_blocks = [
            cdiv(len(rows), size) - shared // size
            for rows, shared in zip(self.qkv, self.prefixes, strict=True)
        ]
        common_blocks = max(self.prefixes) // size
        count = common_blocks + sum(own_blocks)
        cache = kernels.new_cache(count + 1, self.heads)
        cache.view(torch.uint8).fill_(255)  # NaN at any width
        free = iter(random.Random(seed).sample(range(1, count + 1), count))
        common = list(itertools.islice(free, common_blocks))
        tables = [
            common[: shared // size] + list(itertools.islice(free, own))
            for shared, own in zip(self.prefixes, own_blocks, strict=True)
        ]
        return cache, tables

    def _edges(self, most: int) -> list[int]:
        """The smallest pieces are single tokens, but only beyond the prefix."""
        longest = max(map(len, self.qkv))
        shared = max(self.prefixes)
        if most > 2:
            edges = {*range(0, longest, most), longest}
        else:
            edges = {0, 1, max(0, shared - 3), *range(shared, longest + 1)}
        return sorted(edges.difference(*(image[1:] for image in self.images)))
