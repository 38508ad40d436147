"""Cuts a step's attention into items, on the host.

A row is one query head of one token, numbered token * group + member. An item is five integers:
its first row, its number of rows, its block table, and its range of keys.
"""

import numpy as np

from engine.kernels.interface import Layout
from engine.kernels.triton.tiles import BLOCK, Tile

FIELDS = 5


def plan_items(layout: Layout, group: int, tile: Tile) -> list[np.ndarray]:
    """The items over shared prefixes, and then those that finish each row."""
    starts, counts, tables, _ = layout
    first_rows = (counts.cumsum() - counts) * group
    resume, shared = np.zeros_like(starts), []
    for first, size, keys in _groups(_common_keys(layout, tile.columns), tile.rows // group):
        resume[first : first + size] = keys
        shared += [first_rows[first], size * group, tables[first], 0, keys]

    pieces = -(-counts * group // tile.rows)
    chunk = np.repeat(np.arange(len(counts)), pieces)
    offset = (np.arange(len(chunk)) - (pieces.cumsum() - pieces)[chunk]) * tile.rows
    rows = np.minimum(tile.rows, counts[chunk] * group - offset)
    ends = starts[chunk] + (offset + rows - 1) // group + 1
    own = np.stack((first_rows[chunk] + offset, rows, tables[chunk], resume[chunk], ends), axis=1)
    return [np.array(shared, np.int32), own.ravel()]


def most_integers(tokens: int, chunks: int, group: int, tile: Tile) -> list[int]:
    return [FIELDS * (chunks // 2), FIELDS * (chunks + tokens * group // tile.rows)]


def _common_keys(layout: Layout, step: int) -> np.ndarray:
    """The keys, in whole steps, that each one-token chunk shares with the next.

    A block stands for all the text up to its end, so one equal block settles a whole prefix.
    """
    starts, counts, tables, blocks = layout
    steps = np.where(counts == 1, starts // step, 0)
    low, high = np.zeros_like(steps[1:]), np.minimum(steps[:-1], steps[1:])
    probe = np.minimum(high, 1)  # usually nothing is shared, and then one turn is enough
    while (low < high).any():
        index = np.maximum(probe * (step // BLOCK) - 1, 0)
        equal = blocks[tables[:-1] + index] == blocks[tables[1:] + index]
        low, high = np.where(equal, probe, low), np.where(equal, high, np.maximum(probe - 1, low))
        probe = (low + high + 1) // 2
    return low * step


def _groups(common: np.ndarray, capacity: int) -> list[tuple[int, int, int]]:
    """Runs of chunks, as first, size and shared keys. A run grows while that saves more reads."""
    groups = []
    first, size, shared = 0, 1, 0
    for chunk, keys in enumerate([*common.tolist(), 0] if common.any() else [], 1):
        if size > 1 and keys > shared:
            keys = shared
        if size < capacity and keys * size > shared * (size - 1):
            size, shared = size + 1, keys
            continue
        if size > 1:
            groups.append((first, size, shared))
        first, size, shared = chunk, 1, 0
    return groups
