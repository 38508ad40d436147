"""How the processes of one replica talk. With a single rank, nothing here does anything.

Rank 0 schedules, announces each step and samples. All ranks then run the same code on that step.
"""

import dataclasses
import os
import threading
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from queue import SimpleQueue
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from engine.config import EngineConfig
from engine.errors import EngineError, RankLost
from engine.models.sharding import ParallelConfig
from engine.sizes import cdiv
from engine.step import Step

PATIENCE = timedelta(days=365)  # a replica may idle for long; finding hangs is for its supervisor


class Ranks:
    def __init__(self, config: EngineConfig) -> None:
        self.parallel = ParallelConfig(config.tp, config.pp, config.rank)
        self.size = config.tp * config.pp
        # With two tensor ranks any order gives the same bits, since a + b is b + a.
        # The CPU kernels have no other mode, so their runs are always recorded as reproducible.
        is_reproducible = config.tuning.reproducible or config.device == "cpu"
        self._ordered = is_reproducible and config.tp > 2
        if self.size == 1:
            return
        _join(config, self.size)
        self._control = _call(dist.new_group, timeout=PATIENCE, backend="gloo")
        for first in range(0, self.size, config.tp):  # each rank has to make every group
            members = list(range(first, first + config.tp))
            group = _call(dist.new_group, members, timeout=PATIENCE)
            if config.rank in members:
                self._tensor = group

    def announce(self, step: Step) -> None:
        if self.size > 1:
            message = [dataclasses.replace(step, new_requests=[])]
            _call(dist.broadcast_object_list, message, 0, self._control)

    def announced(self) -> Iterator[Step]:
        """A thread takes them at once, or rank 0 would wait for a stage that waits for it."""
        steps: SimpleQueue[Step | RankLost] = SimpleQueue()

        def listen() -> None:
            message: list[Any] = [None]
            try:
                while True:
                    _call(dist.broadcast_object_list, message, 0, self._control)
                    steps.put(message[0])
            except RankLost as error:
                steps.put(error)

        threading.Thread(target=listen, daemon=True).start()
        while True:
            step = steps.get()
            if isinstance(step, RankLost):
                raise step
            yield step

    def least(self, number: int) -> int:
        value = torch.tensor(number)
        if self.size > 1:
            _call(dist.all_reduce, value, dist.ReduceOp.MIN, self._control)
        return int(value)

    def of_each_stage(self, own: Any) -> list[Any]:
        """What the first tensor rank of each stage gives, in the order of ranks."""
        if self.size == 1:
            return [own]
        gathered: list[Any] = [None] * self.size
        _call(dist.all_gather_object, gathered, own, self._control)
        return gathered[:: self.parallel.tp]

    def agree(self, text: str) -> bool:
        number = zlib.crc32(text.encode())
        least = self.least(number)
        greatest = -self.least(-number)
        return least == greatest

    def send(self, hidden: Tensor) -> None:
        _call(dist.send, hidden, self.parallel.rank - self.parallel.tp)

    def recv(self, hidden: Tensor) -> None:
        _call(dist.recv, hidden, self.parallel.rank + self.parallel.tp)

    def share(self, tokens: Tensor) -> None:
        """With stages, a token comes back through the host instead."""
        if self.parallel.tp > 1 and self.parallel.pp == 1:
            _call(dist.broadcast, tokens, 0, self._tensor)

    def all_reduce(self, x: Tensor) -> Tensor:
        tp = self.parallel.tp
        if tp == 1 or not len(x):
            return x
        if not self._ordered:
            _call(dist.all_reduce, x, group=self._tensor)
            return x
        # An all-reduce picks its order by the message's size. This moves as many bytes, but each
        # rank adds up one stretch, in rank order.
        padding = -x.numel() % tp
        own = F.pad(x.flatten(), (0, padding)).view(tp, -1)
        stretches = torch.empty_like(own)
        _call(dist.all_to_all_single, stretches, own, group=self._tensor)
        total = stretches[0].float()
        for stretch in stretches[1:]:
            total = total + stretch
        _call(dist.all_gather, list(stretches), total.to(x.dtype), self._tensor)
        return stretches.flatten()[: x.numel()].view_as(x)

    def gather(self, x: Tensor, width: int) -> Tensor:
        """All tensor ranks' columns, on the first of them. The others get no rows."""
        tp = self.parallel.tp
        if tp == 1:
            return x
        own = F.pad(x, (0, cdiv(width, tp) - x.shape[1]))
        if self.parallel.rank != 0:
            _call(dist.gather, own, None, 0, self._tensor)
            return x[:0]
        pieces = list(own.new_empty(tp, *own.shape))
        _call(dist.gather, own, pieces, 0, self._tensor)
        for rank, piece in enumerate(pieces):
            length = ParallelConfig(tp, 1, rank).cut(width).length
            pieces[rank] = piece[:, :length]
        return torch.cat(pieces, dim=1)


def _join(config: EngineConfig, size: int) -> None:
    if not config.rendezvous:
        raise EngineError("With tp or pp above 1, every rank needs the same rendezvous.")
    if config.rendezvous.startswith("file://"):  # all on this node: open no port to others
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if config.device == "cuda":
        # Registering a graph's buffers is known to hang, with expandable segments or RDMA.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        torch.cuda.set_device(config.rank % torch.cuda.device_count())
    _call(
        dist.init_process_group,
        backend="nccl" if config.device == "cuda" else "gloo",
        timeout=PATIENCE,
        world_size=size,
        rank=config.rank,
        store=_call(_store, config.rendezvous),
    )


def _store(rendezvous: str) -> dist.Store:
    if rendezvous.startswith("file://"):
        store: dist.Store = dist.FileStore(rendezvous.removeprefix("file://"))
    else:
        url = urlsplit(rendezvous)
        store = dist.TCPStore(url.hostname or "", url.port or 0, timeout=timedelta(seconds=60))
    store.set_timeout(PATIENCE)
    return store


def _call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RankLost(str(error)) from error
