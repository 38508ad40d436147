"""The arithmetic. Each back end implements `interface.Kernels`."""

import logging

from engine.errors import EngineError
from engine.kernels.cpu import CpuKernels, library
from engine.kernels.interface import Kernels
from engine.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)

NOT_BUILT = "The CPU kernels are not built: install g++ (or clang with OpenMP) and reinstall."


def select_kernels(name: str, device: str, dtype: str) -> Kernels:
    if name == "cpu" and device != "cpu":
        raise EngineError("engine.kernels=cpu needs device=cpu.")
    if name != "reference" and device == "cpu":
        if builds := library.usable_builds():
            return CpuKernels(dtype, builds[0])
        if name == "cpu":
            raise EngineError(NOT_BUILT)
        log.warning("%s Until then the slow reference kernels run.", NOT_BUILT)
    return ReferenceKernels(dtype, device)
