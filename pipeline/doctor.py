"""Describes this machine, for a bug report. It prints no token or secret."""

import argparse
import contextlib
import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import psutil

from engine import (
    allowed_cores,
    describe_driver,
    describe_kernels,
    gib,
    usable_cores,
    usable_memory,
)
from pipeline.base.errors import JobError
from pipeline.base.locations import BucketUrl, Location, location
from pipeline.cli.exits import exit_status

PACKAGES = [
    "arriero",
    "torch",
    "triton",
    "transformers",
    "tokenizers",
    "pyarrow",
    "datasets",
    "ray",
]
# Only variables that are known to hold no secret.
VARIABLES = re.compile(
    r"CUDA_(VISIBLE_DEVICES|DEVICE_ORDER)|OMP_NUM_THREADS|HF_(HOME|HUB_CACHE|HUB_OFFLINE)"
    r"|(NCCL|GLOO)_(SOCKET_IFNAME|P2P_DISABLE|P2P_LEVEL|IB_DISABLE|IB_HCA|ALGO|PROTO|DEBUG)"
    r"|AWS_(PROFILE|REGION|DEFAULT_REGION)"
    r"|SLURMD_NODENAME|SLURM_(JOB_(ID|NUM_NODES|PARTITION)|(CPUS|GPUS|MEM)_(ON|PER)_[A-Z]+)"
)
SHARED_KINDS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "cifs")


def findings(output: Location) -> Iterator[tuple[str, str]]:
    from huggingface_hub import constants, get_token

    yield "System", f"{platform.platform()}, Python {platform.python_version()}"
    yield "Packages", ", ".join(map(_version, PACKAGES))
    cores = f"{usable_cores()} usable, {len(allowed_cores())} allowed, {os.cpu_count()} on the host"
    yield "Cores", cores
    yield "Memory", f"{gib(usable_memory())} usable of {gib(psutil.virtual_memory().total)}"
    yield "CPU kernels", describe_kernels("cpu")
    yield from _gpus()
    yield "Output", _output(output)
    yield "Hub cache", _disk(Path(constants.HF_HUB_CACHE))
    yield "Shared memory", _disk(Path("/dev/shm"))
    yield "Hub token", "set" if get_token() else "not set"
    yield from sorted(item for item in os.environ.items() if VARIABLES.fullmatch(item[0]))


def _version(package: str) -> str:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return f"{package} {metadata.version(package)}"
    return f"no {package}"


def _gpus() -> Iterator[tuple[str, str]]:
    import torch

    from pipeline.launch.devices import count_gpus, visible_gpus

    yield "Driver", describe_driver()
    try:
        visible_gpus()
        count = count_gpus()
    except (JobError, RuntimeError) as error:  # the second is torch's, when CUDA does not start
        yield "GPUs", f"cannot be used. {error}"
        return
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "a torch built without CUDA"
    yield "GPUs", f"{count} seen by {build}"
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        others = (other for other in range(count) if other != index)
        peers = [other for other in others if torch.cuda.can_device_access_peer(index, other)]
        what = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gib(gpu.total_memory)}"
        yield f"GPU {index}", f"{what}, peer-to-peer with {peers or 'none'}"
    if count:
        yield "GPU kernels", describe_kernels("cuda")


def _output(output: Location) -> str:
    if isinstance(output, BucketUrl):
        return _bucket(output)
    return f"{_disk(output.absolute())}; {_try_to_publish(output)}"


def _bucket(url: BucketUrl) -> str:
    from pipeline.store.buckets.client import client_for
    from pipeline.store.opening import open_storage

    place = str(url)
    try:
        place = f"{url} ({client_for(url).describe()})"
        open_storage(url).probe()
    except (JobError, OSError) as error:
        return f"{place} cannot hold a run. {error}"
    return f"{place}; conditional puts work"


def _nearest_folder(path: Path) -> Path:
    return next(p for p in (path.resolve(), *path.resolve().parents) if p.is_dir())


def _disk(path: Path) -> str:
    folder = _nearest_folder(path)
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    kind = max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else "unknown"
    reach = "shared" if any(word in kind for word in SHARED_KINDS) else "probably this node's own"
    return f"{path} on {kind} ({reach}), {gib(shutil.disk_usage(folder).free)} free"


def _try_to_publish(path: Path) -> str:
    """With the store's own code, so that the verdict holds for a run."""
    from pipeline.store.disk import Disk

    try:
        with tempfile.TemporaryDirectory(dir=_nearest_folder(path), prefix=".") as trial:
            disk = Disk(Path(trial))
            disk.publish("trial", b"linked")
            disk.put("trial", b"renamed")
    except OSError as error:
        return f"cannot hold a run, which needs to write files and hard links: {error.strerror}"
    return "hard links work"


def main(argv: list[str] | None = None, prog: str = "python -m pipeline.doctor") -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__, epilog=f"example: {prog} runs")
    parser.add_argument("output", metavar="DIR", nargs="?", default="outputs", help="to be checked")
    args = parser.parse_args(argv)

    def show() -> None:
        output = location(args.output, "DIR")
        for name, finding in findings(output):
            print(f"{name + ':':<15} {finding}", flush=True)

    return exit_status(show)


if __name__ == "__main__":
    sys.exit(main())
