"""Facts about this machine that can be had without importing TensorFlow."""

import functools
import importlib.util
import os
import platform
import resource
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from densedemo.errors import DenseDemoError


def allowed_cores() -> frozenset[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return len(allowed_cores())


def cpu_field(*names: str) -> str:
    """The first of these fields that /proc/cpuinfo has, or an empty string."""
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        name, _, value = line.partition(":")
        if name.strip() in names:
            return value.strip()
    return ""


def cpu_name() -> str:
    return cpu_field("model name") or platform.machine()


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def memory_limit_bytes() -> int:
    """The most that this host's workers could ever have: its memory, or their container's limit."""
    limits = [memory_bytes()]
    folders = [Path("/sys/fs/cgroup/memory")]
    own = Path("/proc/self/cgroup")
    for line in own.read_text().splitlines() if own.exists() else []:
        if line.startswith("0::"):
            group = Path("/sys/fs/cgroup" + line.removeprefix("0::"))
            folders += [group, *group.parents]
    for folder in folders:
        for file in (folder / "memory.max", folder / "memory.limit_in_bytes"):
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdecimal():
                limits.append(int(text))
    return min(limits)


def rss_mb(field: str = "VmRSS") -> float:
    """This process's resident memory; without /proc, its peak."""
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would also count the peak of the process that started us
        return int(status.read_text().split(f"{field}:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 1024
    )


def peak_rss_mb() -> float:
    return rss_mb("VmHWM")


def nvidia_gpu_count() -> int:
    """The GPUs that NVIDIA's driver lists, whether or not TensorFlow can use them."""
    if not shutil.which("nvidia-smi"):
        return 0
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())


def nvidia_driver() -> str:
    """How NVIDIA's kernel driver describes its version, or an empty string."""
    file = Path("/proc/driver/nvidia/version")
    return file.read_text() if os.access(file, os.R_OK) else ""


def package_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def tensorflow_version() -> str:
    for name in ("tensorflow", "tensorflow-cpu", "tf-nightly"):
        if version := package_version(name):
            return version
    raise DenseDemoError("TensorFlow is not installed. Run: pip install tensorflow")


@functools.cache
def try_import(module: str, report: str = "module.__version__") -> tuple[bool, str]:
    """Imports in a process of its own, as a broken library may crash. Gives `report`, or the error."""
    if not importlib.util.find_spec(module.split(".")[0]):
        return False, "not installed"
    code = f"import sys, {module} as module; print('\\n' + str({report}))"
    try:
        done = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, timeout=300, check=False
        )
    except subprocess.TimeoutExpired:
        return False, "its import hangs"
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return not done.returncode, lines[-1] if lines else f"it ends with status {done.returncode}"
