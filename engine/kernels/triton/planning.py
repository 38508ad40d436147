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
    groups = _groups(_common_keys(layout, tile.columns), tile.rows // group)
    first, size, keys = np.array(groups, np.int64).reshape(-1, 3).T
    shared = np.array((first_rows[first], size * group, tables[first], 0 * keys, keys))
    resume = np.zeros_like(starts)
    for at, count, length in groups:
        resume[at : at + count] = length

    pieces = -(-counts * group // tile.rows)
    chunk = np.repeat(np.arange(len(counts)), pieces)
    offset = (np.arange(len(chunk)) - (pieces.cumsum() - pieces)[chunk]) * tile.rows
    rows = np.minimum(tile.rows, counts[chunk] * group - offset)
    ends = starts[chunk] + (offset + rows - 1) // group + 1
    own = np.array((first_rows[chunk] + offset, rows, tables[chunk], resume[chunk], ends))
    return [shared.T.ravel(), own.T.ravel()]


def most_integers(tokens: int, chunks: int, group: int, tile: Tile) -> list[int]:
    return [FIELDS * (chunks // 2), FIELDS * (chunks + tokens * group // tile.rows)]


def _common_keys(layout: Layout, step: int) -> np.ndarray:
    """The keys, in whole steps, that each one-token chunk shares with the next.

    A block stands for all the text up to its end, so one equal block settles a whole prefix, and
    its length can be found bit by bit.
    """
    starts, counts, tables, blocks = layout
    unit = step // BLOCK
    own = np.where(counts == 1, starts // step * unit, 0)
    most, last = np.minimum(own[:-1], own[1:]), np.array((tables[:-1], tables[1:])) - 1
    common = np.zeros_like(most)  # in blocks
    if (blocks[tables[:-1]] == blocks[tables[1:]]).any():
        for bit in reversed(range(int(most.max() // unit).bit_length())):
            trial = common + (unit << bit)
            ours, theirs = blocks.take(last + trial, mode="clip")
            np.copyto(common, trial, where=(ours == theirs) & (trial <= most))
    return common * BLOCK


def _groups(common: np.ndarray, capacity: int) -> list[tuple[int, int, int]]:
    """Runs of chunks, as first, size and shared keys. A run grows while that saves more reads."""
    groups = []
    size, shared = 1, 0
    for end, keys in enumerate([*common.tolist(), 0] if common.any() else [], 1):
        if keys > shared > 0:
            keys = shared
        if size < capacity and keys * size > shared * (size - 1):
            size, shared = size + 1, keys
        elif size > 1:
            groups.append((end - size, size, shared))
            size, shared = 1, 0
    return groups
