"""A whole quantised matrix as a reader finds it, and the part of it that one rank holds."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.errors import EngineError
from engine.kernels.quantised import (
    GROUP_SIZES,
    Form,
    QuantisedWeight,
    quantise_rows,
    random_weight,
)
from engine.loading.part import Part
from engine.loading.quantised.scheme import Rule
from engine.models.sharding import ShardSlice

PADDED_GROUP = 32


@dataclass(frozen=True)
class StoredMatrix:
    """Its groups may have any size, and their inputs need not be neighbours."""

    codes: Tensor  # as in `QuantisedWeight`
    scales: Tensor  # [outputs, groups]
    group_size: int = 0
    zeros: Tensor | None = None  # int8, like `scales`
    groups: Tensor | None = None  # [inputs] the group of each, where the checkpoint says
    gain: float = 1.0  # of the whole matrix
    input_scale: float = 0.0

    def cut(self, rule: Rule, rows: ShardSlice, inputs: ShardSlice, device: torch.device) -> Part:
        """A cut within a group repeats its scale."""
        codes = self.codes[rows.as_slice, inputs.as_slice].to(device)
        scales = self.scales[rows.as_slice].to(device)
        row_scales = torch.full((len(codes),), self.gain, dtype=torch.float64, device=device)
        if rule.bits == 8 and scales.shape[1] == 1 and self.zeros is None:
            form = Form(rule.element, activations=rule.activations)
            row_scales *= scales[:, 0]
            return Part(QuantisedWeight(form, codes, row_scales, input_scale=self.input_scale))

        groups = self._groups()[inputs.as_slice]
        size = None if rule.act_order else _fitting_size(groups)
        columns = None
        if not size:
            columns, size = _sorted_into_groups(groups, whole=inputs.length == inputs.size)
            real = columns.clamp(max=inputs.length - 1)  # padding meets a zero, so any code will do
            codes = codes[:, real]
            groups = groups[real]
            columns = columns.to(device)
        kept = groups[::size]
        zeros = None if self.zeros is None else self.zeros[rows.as_slice, kept].to(device)
        form = Form(rule.element, size, zeros is not None, rule.activations)
        weight = QuantisedWeight(form, codes, row_scales, scales[:, kept], zeros, self.input_scale)
        return Part(weight, columns)

    def _groups(self) -> Tensor:
        if self.groups is not None:
            return self.groups
        inputs = self.codes.shape[1]
        return torch.arange(inputs) // (self.group_size if self.scales.shape[1] > 1 else inputs)


def quantise_by_row(weight: Tensor, rule: Rule, inputs: ShardSlice) -> Part:
    codes, scales = quantise_rows(weight, rule.element)
    stored = StoredMatrix(codes, scales[:, None])
    return stored.cut(rule, ShardSlice.whole(len(weight)), inputs, weight.device)


def random_part(
    rule: Rule, rows: ShardSlice, inputs: ShardSlice, generator: torch.Generator
) -> Part:
    """In the form that a checkpoint under this rule would have, but for act-order."""
    group_size = rule.group_size
    groups = torch.arange(inputs.start, inputs.stop) // (group_size or inputs.size)
    if group_size or rule.bits == 4 or rule.zeros:
        group_size = _fitting_size(groups) or 0
        if not group_size:
            raise EngineError(f"Random weights in groups need other than {inputs.length} inputs.")
    form = Form(rule.element, group_size, rule.zeros, rule.activations)
    return Part(random_weight(form, rows.length, inputs.length, generator))


def _fitting_size(groups: Tensor) -> int | None:
    """The largest size of ours at which each run of inputs has one scale."""
    for size in GROUP_SIZES:
        if len(groups) % size == 0 and not groups.view(-1, size).diff().any():
            return size
    return None


def _sorted_into_groups(groups: Tensor, whole: bool) -> tuple[Tensor, int]:
    """The input for each column, with `len(groups)` for padding; and the size of a group.

    A rank's share of a shuffled group has any size. It is padded even where it happens to fit,
    since all experts need one form.
    """
    ranked, columns = groups.sort(stable=True)
    if whole and (size := _fitting_size(ranked)):
        return columns, size
    members = columns.split(ranked.unique_consecutive(return_counts=True)[1].tolist())
    padded = [F.pad(own, (0, -len(own) % PADDED_GROUP), value=len(groups)) for own in members]
    return torch.cat(padded), PADDED_GROUP
