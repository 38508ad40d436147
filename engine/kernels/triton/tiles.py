"""Tile shapes. They come from tables and not from autotuning, which could move bits and compiles
at a time of its own choosing."""

from dataclasses import dataclass
from typing import NamedTuple

BLOCK = 16  # tokens in a cache block
DEPTH = 64  # inputs that a matmul adds in one turn; the same in every tile, so the bits are too


class Tile(NamedTuple):
    rows: int
    columns: int  # outputs of a matmul, keys in attention
    warps: int
    stages: int


@dataclass(frozen=True)
class Target:
    capability: int  # 90 for sm_90
    processors: int
    wide: bool  # float32, which takes twice the shared memory and gets no tensor cores

    def matmul_tiles(self, inputs: int) -> list[Tile]:
        """Largest first. None has under 64 rows, so that Hopper uses one instruction for all."""
        if self.wide or inputs % 16:  # unaligned rows are loaded through registers
            return [Tile(64, 32, 4, 2)]
        small = [Tile(64, 64, 4, 5), Tile(64, 32, 4, 6)]
        if self.capability == 90:
            return [Tile(128, 256, 8, 4), Tile(128, 128, 8, 4), Tile(64, 128, 4, 4), *small]
        return [Tile(128, 128, 8, 3), Tile(64, 128, 4, 4), *small]

    def matmul_tile(self, rows: int, outputs: int, inputs: int) -> Tile:
        """The largest that is not mostly padding and still occupies most processors."""
        for tile in self.matmul_tiles(inputs):
            programs = -(-rows // tile.rows) * -(-outputs // tile.columns)
            if tile.rows < 2 * max(rows, 64) and programs >= 0.9 * self.processors:
                break
        return tile

    def grouped_tile(self, inputs: int) -> Tile:
        """The host does not know how many rows an expert has, so one shape serves all."""
        return next(tile for tile in self.matmul_tiles(inputs) if tile.rows == 64)

    def attention_tile(self, head_dim: int) -> Tile:
        """One shape for prompts, decodes and shared prefixes: a tile's height decides the order of
        its sums. Decoding is bound by memory, so its idle rows should cost little."""
        if self.wide:
            return Tile(16, 16, 8, 1)
        if head_dim > 128:
            return Tile(64, 32, 8, 2)
        return Tile(64, 64, 4, 3) if self.capability == 90 else Tile(64, 32, 4, 3)
