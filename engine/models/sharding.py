"""Which part of a model each rank of a replica holds, and which layouts can work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from engine.caches import CacheSpec
from engine.errors import EngineError
from engine.sizes import cdiv

if TYPE_CHECKING:  # a spec's parts say what a rank holds of them
    from engine.models.spec import Spec

MOST_RANKS = 64  # in a layout that is suggested


class ShardSlice(NamedTuple):
    """A rank's part, from `start` to `stop`, of a tensor's dimension of this `size`."""

    size: int
    start: int
    stop: int

    @classmethod
    def whole(cls, size: int) -> ShardSlice:
        return cls(size, 0, size)

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def as_slice(self) -> slice:
        return slice(self.start, self.stop)

    def times(self, factor: int) -> ShardSlice:
        return ShardSlice(self.size * factor, self.start * factor, self.stop * factor)


@dataclass(frozen=True)
class ParallelConfig:
    """One rank of a replica. Rank 0 lies in the last stage, so that it has the logits."""

    tp: int = 1
    pp: int = 1
    rank: int = 0

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tp

    @property
    def stage(self) -> int:
        return self.pp - 1 - self.rank // self.tp

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.rank < self.tp

    def cut(self, size: int) -> ShardSlice:
        """With fewer items than ranks, as with KV heads, neighbours hold the same one."""
        start = size * self.tensor_rank // self.tp
        stop = size * (self.tensor_rank + 1) // self.tp
        return ShardSlice(size, start, max(stop, start + 1))

    def layers(self, spec: Spec) -> range:
        """Rounded so that the last stage, which has the head too, gets the fewest."""
        starts = [cdiv(spec.layers * stage, self.pp) for stage in range(self.pp)]
        if starts[-1] > spec.last_cut:  # the other stages share out what comes before it
            starts = [cdiv(spec.last_cut * stage, self.pp - 1) for stage in range(self.pp)]
        stops = [*starts[1:], spec.layers]
        return range(starts[self.stage], stops[self.stage])

    def weights(self, spec: Spec) -> int:
        """About how many are in this rank's matrices."""
        layers = self.layers(spec)
        tokens = self.cut(spec.vocab_size).length
        table = tokens * spec.hidden_size
        count = sum(sum(spec.weights_in(layer, self).values()) for layer in layers)
        if spec.layer_inputs:
            count += tokens * spec.layer_inputs.width * len(layers)
        if self.first:
            count += table + spec.learned_positions * spec.hidden_size
        head_is_embedding = self.first and spec.tied_head
        if self.last and not head_is_embedding:
            count += table
        return count


def cache_specs(spec: Spec, parallel: ParallelConfig) -> list[CacheSpec]:
    """One for each cache that this rank holds."""
    return [spec.mixers[layer].cache_spec(parallel) for layer in spec.caching_layers(parallel)]


def require_layout(spec: Spec, tp: int, pp: int) -> None:
    obstacle = _obstacle(spec, tp, pp)
    if not obstacle:
        return
    others = (
        name_layouts(spec, lambda other_tp, other_pp: other_tp * other_pp == tp * pp)
        or name_layouts(spec, lambda other_tp, other_pp: other_tp * other_pp > 1)
        or "tp=1 pp=1"
    )
    raise EngineError(f"tp={tp} pp={pp} cannot work: {obstacle}. These can: {others}.")


def name_layouts(spec: Spec, wanted: Callable[[int, int], bool]) -> str:
    """The smallest few that work and are wanted."""
    layouts = [(n // pp, pp) for n in range(1, MOST_RANKS + 1) for pp in _divisors(n)]
    found = [layout for layout in layouts if not _obstacle(spec, *layout) and wanted(*layout)]
    return ", ".join(f"tp={tp} pp={pp}" for tp, pp in found[:4])


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _obstacle(spec: Spec, tp: int, pp: int) -> str | None:
    if pp > spec.layers:
        return f"the model has only {spec.layers} layers"
    if pp > spec.last_cut + 1:
        return f"the layers from {spec.last_cut} on share their KV, so one stage must have them all"
    for part in dict.fromkeys((*spec.mixers, *spec.mlps)):
        if obstacle := part.obstacle(tp):
            return obstacle
    if tp > spec.vocab_size:
        return "the model's matrices have fewer rows than that"
    return None
