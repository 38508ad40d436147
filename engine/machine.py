"""What this process may use of its host. Under Slurm or in a container, that is not all of it."""

import argparse
import math
import os
from pathlib import Path

import psutil

from engine import nvidia
from engine.errors import EngineError

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
CPU_INFO = Path("/proc/cpuinfo")
BFLOAT16_KERNELS = Path(__file__).parent / "kernels/cpu/_avx512bf16.abi3.so"
AMX_KERNELS = BFLOAT16_KERNELS.with_name("_amx.abi3.so")
GIB = 1 << 30


def gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"


def local_file(text: str) -> Path:
    """For a command's argument. `Path` would take a URL for a folder named `s3:`."""
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is a URL. Write to a disk, then copy the file.")
    return Path(text)


def allowed_cores() -> list[int]:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    return sorted(allowed or range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Fewer than are allowed, where an allocation is a share and no set of cores."""
    quotas = [tuple(text.split()) for text in _cgroup_values("cpu", "cpu.max")]
    quotas += zip(  # cgroup v1 keeps the two numbers in two files
        _cgroup_values("cpu", "cpu.cfs_quota_us"),
        _cgroup_values("cpu", "cpu.cfs_period_us"),
        strict=False,
    )
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdecimal()]
    slurm = _number("SLURM_CPUS_PER_TASK") or _number("SLURM_CPUS_ON_NODE")
    return min(filter(None, [len(allowed_cores()), slurm, *limits]))


def usable_memory() -> int:
    """In bytes."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [int(v) for name in names for v in _cgroup_values("memory", name) if v.isdecimal()]
    slurm = (
        _number("SLURM_MEM_PER_NODE")
        or _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE")
        or _number("SLURM_MEM_PER_GPU") * _number("SLURM_GPUS_ON_NODE")
    )
    return min(filter(None, [psutil.virtual_memory().total, slurm << 20, *limits]))


def describe_kernels(device: str) -> str:
    """Those that `auto` picks on a device, or why the tuned ones cannot run."""
    from engine.kernels import select_kernels  # imports torch

    tuned = "cpu" if device == "cpu" else "triton"
    try:
        numerics = select_kernels(tuned, device, "float32").numerics
    except EngineError as error:
        return f"reference, since {error}"
    return f"{numerics.kernels} {numerics.kernels_version} on {numerics.device}"


def bfloat16_is_much_faster() -> bool:
    """Than float32, in the CPU kernels on this host. It imports no torch.

    AMD's AVX-512 BF16 doubles the multiply-adds of a cycle. Intel's is slower than float32.
    """
    return BFLOAT16_KERNELS.exists() and _processor_has("AuthenticAMD", "avx512_bf16")


def has_amx() -> bool:
    """Whether `engine.kernels=amx` suits this host. It imports no torch."""
    return AMX_KERNELS.exists() and _processor_has("amx_bf16", "avx512_bf16")


def explain_unusable_gpu() -> str | None:
    """For when torch can use no GPU: what to do about it, if this machine has one."""
    try:
        gpus = nvidia.find_gpus()
    except nvidia.DriverError as error:
        return f"The NVIDIA driver does not work: {error}. Mend it, or set device=cpu."
    if not gpus:
        return None
    import torch

    names = ", ".join(dict.fromkeys(map(str, gpus)))
    remedy = nvidia.remedy(gpus, torch.__version__, torch.version.cuda)
    return f"torch {torch.__version__} cannot use {names}. {remedy}, or set device=cpu."


def _processor_has(*words: str) -> bool:
    return CPU_INFO.exists() and set(words) <= set(CPU_INFO.read_text().split())


def _number(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def _cgroup_values(controller: str, name: str) -> list[str]:
    """Of this process's group and of those above it, whose limits bind it too."""
    files = []
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups = [Path(group), *Path(group).parents]
            files += [CGROUPS / controllers / g.relative_to("/") / name for g in groups]
    return [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
