"""Finds and binds the compiled kernels: one plain C library for each instruction set."""

import ctypes
import functools
import platform
from pathlib import Path

BUILD_LANES = {"avx512": 16, "avx2": 8, "baseline": 4}
BFLOAT16_BUILD = "avx512bf16"  # it rounds activations, so only that dtype may have it
AMX_BUILD = "amx"  # its bits are not the bfloat16 build's, so it runs only when it is named

# Arguments as pointer, int64 or double. A test compares them with the sources.
TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}
KERNELS = {
    "pack": "ppiiii",
    "pack_strips": "ppiiii",
    "linear": "ppppiiiiii",
    "embed": "pppiiii",
    "activate": "pppiiiiiii",
    "soft_cap": "piidi",
    "add_norm": "pppppiidi",
    "rope_and_store": "pppppppppiiiiidi",
    "rotate": "ppppiiiii",
    "store_kv": "ppppppiiiiiiii",
    "attention": "ppppppppiiiiiiiiddi",
    "gated_delta": "ppppppppiiiiiiiii",
    "route": "pppiiiii",
    "route_by_groups": "ppppiiiiiidi",
    "group_by_expert": "ppppiiii",
    "mix": "ppppiiii",
    "logsumexp": "ppiii",
    "penalise": "pppppiii",
    "sample": "ppppiii",
}
QUERIES = {
    "panel": "",
    "strip": "",
    "block_size": "",
    "page_bytes": "iii",
    "widest_lanes": "",
    "multiplies_bfloat16": "",
    "enable_amx": "",
    "has_vnni": "",
    "burn": "ii",
}


class Description(ctypes.Structure):
    """`Matrix` in csrc/matrix.h, which explains the fields."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("row_scales", ctypes.c_void_p),
        ("scales", ctypes.c_void_p),
        ("zeros", ctypes.c_void_p),
        ("table", ctypes.c_void_p),
        ("kernel", ctypes.c_int64),
        ("count", ctypes.c_int64),
        ("outputs", ctypes.c_int64),
        ("width", ctypes.c_int64),
        ("format", ctypes.c_int64),
        ("element", ctypes.c_int64),
        ("group_size", ctypes.c_int64),
        ("rounds", ctypes.c_int64),
        ("input_scale", ctypes.c_double),
    )


def path_of(build: str) -> Path:
    return Path(__file__).with_name(f"_{build}.abi3.so")


@functools.cache
def load(build: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path_of(build)))
    for name, arguments in (KERNELS | QUERIES).items():
        function = getattr(library, name)
        function.argtypes = [TYPES[letter] for letter in arguments]
        function.restype = ctypes.c_int64 if name in QUERIES else None
    return library


def usable_builds(dtype: str = "float32") -> list[str]:
    """The builds that exist and that this processor can run, fastest first."""
    if not path_of("baseline").exists():
        return []
    widest = load("baseline").widest_lanes()
    builds = [b for b, lanes in BUILD_LANES.items() if lanes <= widest and path_of(b).exists()]
    wanted = dtype == "bfloat16" and "avx512" in builds and path_of(BFLOAT16_BUILD).exists()
    if wanted and load(BFLOAT16_BUILD).multiplies_bfloat16():
        return [BFLOAT16_BUILD, *builds]
    return builds


def enable_amx() -> bool:
    """Whether this process may now run the AMX build."""
    if BFLOAT16_BUILD not in usable_builds("bfloat16") or not path_of(AMX_BUILD).exists():
        return False
    return bool(load(AMX_BUILD).enable_amx())


def instruction_set(build: str) -> str:
    baselines = {"x86_64": "sse2", "aarch64": "neon", "arm64": "neon"}
    return baselines.get(platform.machine(), platform.machine()) if build == "baseline" else build
