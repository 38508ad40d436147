"""Sends each token to its experts. No shape depends on the routing, so a graph can hold it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from engine.kernels.interface import Kernels, Matrix


def stack(kernels: Kernels, weights: Iterator[Tensor], count: int) -> Matrix:
    """Packs one expert at a time: a layer's experts together can take gigabytes."""
    first = next(weights)
    packed = kernels.pack(first, None).data
    data = packed.new_empty(count, *packed.shape)
    data[0] = packed
    for index, weight in enumerate(weights, 1):
        data[index] = kernels.pack(weight.to(first.dtype), None).data
    return Matrix(data, None, len(first))


def by_expert(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the choices [tokens, chosen] by expert.

    Returns the token in each place, the place of each choice, and each expert's first place.
    """
    ids, order = experts.flatten().sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(ids), device=ids.device))
    bounds = torch.arange(count + 1, dtype=ids.dtype, device=ids.device)
    edges = torch.searchsorted(ids, bounds, out_int32=True)
    return order // experts.shape[1], places.view(experts.shape), edges
