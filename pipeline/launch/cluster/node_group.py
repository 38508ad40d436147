"""A replica that is larger than a node, under `srun`.

Consecutive tasks form a group. The first is the launcher, and the others lend it their devices.
"""

import contextlib
import dataclasses
import logging
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from queue import Empty, SimpleQueue
from typing import NamedTuple

from pipeline.base import signals
from pipeline.base.errors import JobError
from pipeline.config.schema import Config
from pipeline.launch.cluster.group_card import Contact, GroupCard
from pipeline.launch.cluster.nodes import Agent, Node
from pipeline.launch.devices import Device, assign_devices, capacity, host_name

log = logging.getLogger(__name__)

FINISHED = "finished"


class Member(NamedTuple):
    """A task that lends its devices to the leader."""

    name: str
    devices: list[Device]
    connection: Connection


@dataclass(frozen=True)
class NodeGroup:
    size: int
    place: int  # of this task; 0 leads
    devices: list[Device]  # that this task brings
    card: GroupCard
    seconds: float  # to wait for the others

    @classmethod
    def find(cls, config: Config) -> "NodeGroup | None":
        """None if a replica fits this node, or there is no other."""
        tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))  # the batch shell has no step
        if tasks == 1:
            _warn_of_idle_nodes()
            return None
        ranks = config.tp * config.pp
        own = capacity(config)
        if ranks <= own:
            return None
        size = math.ceil(ranks / own)
        if tasks % size or config.dp not in ("auto", 1):
            raise JobError(
                f"tp={config.tp} pp={config.pp} spans {size} nodes of {own} devices each, so it "
                f"needs dp=1 and a multiple of {size} nodes; there are {tasks}."
            )
        number, place = divmod(int(os.environ["SLURM_PROCID"]), size)
        ranks_here = min(own, ranks - place * own)
        (devices,) = assign_devices(dataclasses.replace(config, dp=1), ranks_here)
        step = [
            os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID")
        ]
        card = GroupCard.of(config.output_folder(), "-".join([*step, str(number)]))
        return cls(size, place, devices, card, config.launcher.wait_seconds)

    @property
    def leads(self) -> bool:
        return self.place == 0

    @contextlib.contextmanager
    def lead(self) -> Iterator[list[list[Device]]]:
        with contextlib.ExitStack() as stack:
            members = self._gather()
            devices = list(self.devices)
            for member in members:
                stack.enter_context(member.connection)
                node = _node(member.name, member.connection)
                devices += [dataclasses.replace(device, node=node) for device in member.devices]
            yield [devices]
            for member in members:
                with contextlib.suppress(OSError):
                    member.connection.send(FINISHED)

    def lend(self) -> None:
        """Returns if the leader has seen the run complete."""
        leader = self.card.wait(self.seconds)
        agent = Agent()
        log.info("%s lends its devices to the replica on %s.", host_name(), leader.node)
        # A signal reaches the leader too, which decides what follows.
        with signals.held(), contextlib.suppress(OSError, EOFError):
            connection = Client((leader.host, leader.port), authkey=leader.key.encode())
            connection.send((self.place, host_name(), self.devices))
            threading.Thread(target=_send_events, args=[agent, connection], daemon=True).start()
            while (command := connection.recv()) != FINISHED:
                agent.obey(command)
            return
        signals.check()
        raise JobError(f"The launch on {leader.node} ended early, or cannot be reached from here.")

    def _gather(self) -> list[Member]:
        """The other tasks, in the order of their places."""
        key = secrets.token_hex(32)
        deadline = time.monotonic() + self.seconds
        arrivals: SimpleQueue[Connection] = SimpleQueue()
        members: dict[int, Member] = {}

        def accept(listener: Listener) -> None:
            with listener:
                while arrivals.qsize() + len(members) < self.size - 1:
                    with contextlib.suppress(AuthenticationError, OSError, EOFError):
                        arrivals.put(listener.accept())

        listener = Listener(("0.0.0.0", 0), backlog=self.size, authkey=key.encode())
        threading.Thread(target=accept, args=[listener], daemon=True).start()
        host = socket.gethostname()
        port = int(listener.address[1])
        try:
            self.card.write(Contact(host_name(), host, port, key))
            while len(members) < self.size - 1:
                connection = arrivals.get(timeout=max(0, deadline - time.monotonic()))
                place, name, devices = connection.recv()
                members[place] = Member(name, devices, connection)
        except Empty:
            raise JobError(
                f"Only {len(members) + 1} of a replica's {self.size} nodes reached {host}:{port} "
                f"in launcher.wait_seconds={self.seconds:g}. They must be alike and share "
                f"{self.card.folder}."
            ) from None
        finally:
            self.card.remove()
        return [members[place] for place in sorted(members)]


def _warn_of_idle_nodes() -> None:
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    if nodes > 1:
        log.warning(
            "Warning: this launch works on one of the Slurm job's %d nodes. To use them all, "
            "submit jobs/run.sbatch, or put srun --ntasks-per-node=1 before the command.",
            nodes,
        )


def _node(name: str, connection: Connection) -> Node:
    return Node(
        name,
        socket.gethostname(),
        connection.send,
        lambda: connection.recv() if connection.poll(1) else None,
    )


def _send_events(agent: Agent, connection: Connection) -> None:
    with contextlib.suppress(OSError):
        while True:
            connection.send(agent.news())
