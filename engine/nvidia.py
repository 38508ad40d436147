"""The NVIDIA GPUs that the driver reports, and the build of torch that can use them.

It needs only Python itself, since `make setup` runs it before anything is installed. As a script
it prints the index of the build that fits, unless that is PyPI's.
"""

import subprocess
from typing import NamedTuple

NO_GPU = (6, 9)  # nvidia-smi's exit statuses for no device, and for no driver
INDEX = "https://download.pytorch.org/whl/"


class DriverError(Exception):
    pass


class Gpu(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    driver: str

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability}, driver {self.driver})"


class Build(NamedTuple):
    tag: str
    least_driver: int
    capabilities: range

    def runs_on(self, gpu: Gpu) -> bool:
        driver = int(gpu.driver.partition(".")[0])
        return gpu.capability in self.capabilities and driver >= self.least_driver


PYPI = Build("cu130", 580, range(75, 130))
BUILDS = [PYPI, Build("cu126", 525, range(50, 100))]


def find_gpus() -> list[Gpu]:
    """Those of this process's allocation, whatever CUDA_VISIBLE_DEVICES says."""
    lines = _query("name,compute_cap,driver_version")
    try:
        fields = (line.rsplit(", ", 2) for line in lines)
        return [Gpu(name, round(10 * float(sm)), driver) for name, sm, driver in fields]
    except ValueError:
        raise DriverError(f"nvidia-smi says: {' '.join(lines)}") from None


def describe_driver() -> str:
    """Its version, and each GPU with the memory that is in use."""
    try:
        lines = _query("driver_version,name,memory.used")
    except DriverError as error:
        return str(error)
    return "; ".join(lines) or "no nvidia-smi, or it finds no driver or no GPU"


def _query(fields: str) -> list[str]:
    """A line for each GPU."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (FileNotFoundError, PermissionError):
        return []
    except OSError as error:
        raise DriverError(f"nvidia-smi cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise DriverError("nvidia-smi hangs") from None
    if done.returncode in NO_GPU:
        return []
    if done.returncode:
        said = " ".join((done.stdout + done.stderr).split())
        raise DriverError(f"nvidia-smi says: {said}")
    return [line for line in done.stdout.splitlines() if line]


def fitting_build(gpus: list[Gpu]) -> Build | None:
    """One for all of the GPUs, or else for the newest."""
    for wanted in gpus, sorted(gpus, key=lambda gpu: gpu.capability)[-1:]:
        for build in BUILDS:
            if all(map(build.runs_on, wanted)):
                return build
    return None


def remedy(gpus: list[Gpu], torch_version: str, cuda_version: str | None) -> str:
    """For GPUs that the installed torch cannot use."""
    newest = max(gpus, key=lambda gpu: gpu.capability)
    if build := fitting_build(gpus):
        if cuda_version and build.tag == "cu" + cuda_version.replace(".", ""):
            return "That build fits, so the driver is at fault: check that nvidia-uvm is loaded"
        release = torch_version.partition("+")[0]
        install = f"pip install torch=={release}+{build.tag} --index-url {INDEX}{build.tag}"
        return f"Install the build that fits, with `{install}`"
    drivers = [build.least_driver for build in BUILDS if newest.capability in build.capabilities]
    if drivers:
        return f"No build of torch fits until the driver is {min(drivers)} or later"
    return "No build of torch that Arriero knows has kernels for it"


def main() -> None:
    try:
        build = fitting_build(find_gpus())
    except DriverError:  # the first job explains it
        return
    if build not in (None, PYPI):
        print(INDEX + build.tag)


if __name__ == "__main__":
    main()
