"""The arithmetic. Each back end implements `interface.Kernels`."""

import importlib.util
import logging
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from engine.errors import EngineError
from engine.kernels.cpu import CpuKernels, library
from engine.kernels.interface import Kernels
from engine.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)

AGAIN = "pip's --force-reinstall --no-deps --no-cache-dir"  # or it keeps the wheel that it built


def select_kernels(
    name: str, device: str, dtype: str, reproducible: bool = True, kv_cache_dtype: str = "auto"
) -> Kernels:
    """`auto` falls back to the reference kernels and says so. A named back end runs or fails."""
    if kv_cache_dtype not in ("auto", "fp8"):
        raise EngineError(f"kv_cache_dtype is auto or fp8, and not {kv_cache_dtype}.")
    if name == "reference":
        return ReferenceKernels(dtype, device, kv_cache_dtype)
    if name == "amx":
        if obstacle := _cpu_obstacle(device) or _amx_obstacle(dtype):
            raise EngineError(f"engine.kernels=amx cannot run: {obstacle}.")
        return CpuKernels(dtype, library.AMX_BUILD, kv_cache_dtype)
    tuned = name if name != "auto" else "cpu" if device == "cpu" else "triton"
    if obstacle := (_cpu_obstacle if tuned == "cpu" else _triton_obstacle)(device):
        if name != "auto":
            raise EngineError(f"engine.kernels={name} cannot run: {obstacle}.")
        log.warning("The slow reference kernels run, since %s.", obstacle)
        return ReferenceKernels(dtype, device, kv_cache_dtype)
    if tuned == "cpu":
        return CpuKernels(dtype, library.usable_builds(dtype)[0], kv_cache_dtype)
    from engine.kernels.triton.backend import TritonKernels

    return TritonKernels(dtype, device, reproducible, kv_cache_dtype)


def _cpu_obstacle(device: str) -> str | None:
    if device != "cpu":
        return "the CPU kernels need device=cpu"
    if not library.usable_builds():
        return "the CPU kernels are not built; install g++, and then Arriero again with " + AGAIN
    return None


def _amx_obstacle(dtype: str) -> str | None:
    if dtype != "bfloat16":
        return f"AMX does not multiply in {dtype}; set dtype=bfloat16"
    if not library.path_of(library.AMX_BUILD).exists():
        return "its kernels are not built; on x86, install g++ 11 or later, then use " + AGAIN
    if not library.enable_amx():
        return "it needs a Xeon with AMX, and Linux 5.16 or later; set engine.kernels=auto"
    return None


def _triton_obstacle(device: str) -> str | None:
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed; pip install triton"
    if device == "cpu":
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        return None if interpreted else "Triton needs a GPU, or TRITON_INTERPRET=1"
    if (capability := torch.cuda.get_device_capability()) < (8, 0):
        return "this GPU is sm_{}{}, and Triton uses tensor cores from sm_80 on".format(*capability)
    # Triton compiles a small C launcher at its first use.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and there is no {compilers[0]}; install gcc or set CC"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python.h; install Python's development headers"
    return None
