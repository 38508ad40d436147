"""The random number behind each sampled token.

Stored results depend on these two functions, so they never change.
"""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray


def stream(seed: tuple[int, ...], sample: int) -> int:
    """A 64-bit key for one sample of one request."""
    text = ",".join(map(str, (*seed, sample)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def uniforms(streams: ArrayLike, positions: ArrayLike) -> NDArray[np.float64]:
    """Each stream's number in [0, 1) at a position of the completion, by SplitMix64."""
    x = np.array(streams, np.uint64) + (np.array(positions, np.uint64) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return ((x ^ (x >> 31)) >> 11) * 2.0**-53
