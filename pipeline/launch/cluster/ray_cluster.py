"""`launcher=ray`: Ray finds the devices, and an actor on each node is its agent.

Input and output stay with the launcher, so the nodes need no shared disk.
"""

import contextlib
import dataclasses
import logging
import os
import signal
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from engine import usable_cores
from pipeline.base.errors import JobError
from pipeline.config.schema import Config
from pipeline.launch import devices
from pipeline.launch.cluster.nodes import Agent, News, Node
from pipeline.launch.cluster.placement import Offer, Placement, place
from pipeline.launch.devices import Device

log = logging.getLogger(__name__)

SAME_VERSION = ("arriero", "transformers")
SOME_FILES = (".json", ".safetensors", ".bin", ".model", ".jinja")


class Inspector(Agent):
    def inspect(self, folders: list[str], on_gpus: bool) -> dict[str, Any]:
        found: dict[str, Any] = {"contents": _contents(folders), "gpus": [], "capability": None}
        if on_gpus:
            import torch

            found["gpus"] = devices.visible_gpus()
            found["capability"] = torch.cuda.get_device_capability()
        return found


@contextlib.contextmanager
def replicas_on_ray(config: Config) -> Iterator[list[list[Device]]]:
    if config.gpu_ids is not None:
        raise JobError("gpu_ids does not apply to launcher=ray, which leaves the choice to Ray.")
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _connect(config.launcher.address)
        offers = {node["NodeID"]: _offer(node) for node in ray.nodes() if node["Alive"]}
        log.info("On Ray, %s.", "; ".join(map(str, offers.values())))
        placement = place(config, list(offers.values()))
        bundle = {
            "CPU": placement.ranks * placement.cores,
            "GPU": placement.ranks if placement.kind == "cuda" else 0,
        }
        group = ray.util.placement_group([bundle] * placement.bundles)
        stack.callback(ray.util.remove_placement_group, group)
        if not group.wait(config.launcher.wait_seconds):
            free = {name: ray.available_resources().get(name, 0) for name in bundle}
            raise JobError(
                f"Ray did not grant {placement.bundles} times {bundle} in launcher.wait_seconds="
                f"{config.launcher.wait_seconds:g}. Other jobs leave {free} free."
            )
        names = _node_names(group, offers)
        actors = [_actor(group, index, bundle) for index in range(placement.bundles)]
        found = _inspect(config, placement, names, actors)
        every: list[Device] = []
        for name, actor, device in zip(names, actors, found, strict=True):
            # Closed first: a thread that calls Ray as it shuts down ends the whole process.
            node = stack.enter_context(contextlib.closing(_node(name, actor)))
            every += [dataclasses.replace(device, node=node)] * placement.ranks
        ranks = config.tp * config.pp
        yield [every[first : first + ranks] for first in range(0, len(every), ranks)]


def _node_names(group: Any, offers: dict[str, Offer]) -> list[str]:
    """For each bundle. A node that joined after the offers were read goes by its id."""
    table = ray.util.placement_group_table(group)["bundles_to_node_id"]
    ids = [table[index] for index in range(len(table))]
    return [offers[node].name if node in offers else node for node in ids]


def _connect(address: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    options = {"num_cpus": usable_cores(), "include_dashboard": False} if address == "local" else {}
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.WARNING, **options)
    except (ConnectionError, RuntimeError, ValueError, RayError) as error:
        raise JobError(
            f"Cannot join a Ray cluster at launcher.address={address}. Start one with `ray start`, "
            f"or set launcher.address=local for one on this node alone. Ray said: {error}"
        ) from None
    if signal.getsignal(signal.SIGTERM) is not handler:  # Ray's would exit without saving
        signal.signal(signal.SIGTERM, handler)


def _offer(node: dict[str, Any]) -> Offer:
    counts = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
    return Offer("{NodeManagerHostname} ({NodeManagerAddress})".format_map(node), *counts)


def _actor(group: Any, index: int, bundle: dict[str, int]) -> Any:
    actor: Any = ray.remote(Inspector)
    return actor.options(
        num_cpus=bundle["CPU"],
        num_gpus=bundle["GPU"],
        max_concurrency=2,  # a command, beside the wait for news
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
    ).remote()


def _inspect(
    config: Config, placement: Placement, names: list[str], actors: list[Any]
) -> list[Device]:
    """Checks every node before any loads a weight, and names each one that fails."""
    named = (config.model, config.tokenizer, config.adapter, config.engine.draft_model)
    paths = [Path(name).expanduser() for name in named if name]
    folders = [str(path.absolute()) for path in paths if path.is_dir()]
    kind = placement.kind
    answers = [actor.inspect.remote(folders, kind == "cuda") for actor in actors]
    expected = _contents(folders)
    problems = []
    every = []
    for name, answer in zip(names, answers, strict=True):
        try:
            found = ray.get(answer, timeout=config.launcher.wait_seconds)
        except RayError as error:
            problems.append(f"{name}: {str(getattr(error, 'cause', None) or error).strip()}")
            continue
        for thing, ours in expected.items():
            theirs = found["contents"].get(thing, "missing")
            if theirs != ours:
                problems.append(f"{name}: {thing} is {theirs}, but here {ours}.")
                break
        gpus = ",".join(found["gpus"])
        every.append(Device(kind, max(1, placement.cores), (), gpus, kind, found["capability"]))
    if problems:
        raise JobError(
            "Every node needs the same packages, any local model folder, and CUDA for its GPUs.\n"
            + "\n".join(dict.fromkeys(problems))
        )
    return every


def _contents(folders: list[str]) -> dict[str, str]:
    files = (file for folder in folders for file in sorted(Path(folder).glob("*")))
    sizes = {
        str(file): f"{file.stat().st_size:,} bytes" for file in files if file.suffix in SOME_FILES
    }
    return {name: metadata.version(name) for name in SAME_VERSION} | sizes


def _node(name: str, actor: Any) -> Node:
    asked: list[Any] = []  # the call for news that has not been answered yet, if any

    def listen() -> News | None:
        with _as_lost():
            if not asked:
                asked.append(actor.news.remote())
            answered, _ = ray.wait(asked, timeout=1)
            return ray.get(asked.pop()) if answered else None

    def command(what: Any) -> None:
        with _as_lost():
            done = actor.obey.remote(what)  # one at a time, which keeps their order
            while not ray.wait([done], timeout=1)[0]:
                if node.lost:
                    return
            ray.get(done)

    node = Node(name, ray.util.get_node_ip_address(), command, listen)
    return node


@contextlib.contextmanager
def _as_lost() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        raise ConnectionError from error
