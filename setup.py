"""Builds the CPU kernels, once for each instruction set. The rest is in pyproject.toml."""

import platform
from glob import glob

from setuptools import Extension, setup

FLAGS = ["-std=c++17", "-O3", "-g0", "-fopenmp", "-fvisibility=hidden", "-ffp-contract=off"]
FLAGS += ["-fno-math-errno", "-fno-wrapv"]  # Python's own -fwrapv hinders loop optimisation
BUILDS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    BUILDS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    BUILDS["avx512"] = [*BUILDS["avx2"], "-mavx512f", "-mavx512bw"]
    BUILDS["avx512bf16"] = [*BUILDS["avx512"], "-mavx512bf16"]
    BUILDS["amx"] = [*BUILDS["avx512bf16"], "-mamx-tile", "-mamx-bf16"]

setup(
    ext_modules=[
        Extension(
            f"engine.kernels.cpu._{name}",
            sources=sorted(glob("engine/kernels/cpu/csrc/*.cpp")),
            depends=sorted(glob("engine/kernels/cpu/csrc/*.h")),
            extra_compile_args=[*FLAGS, *flags],
            extra_link_args=["-fopenmp"],
            py_limited_api=True,  # loaded with ctypes: tied to no Python and no torch
            optional=True,  # with no compiler, the reference kernels still run
        )
        for name, flags in BUILDS.items()
    ]
)
