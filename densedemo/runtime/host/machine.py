"""Facts about this machine that can be had without importing TensorFlow.

The GPU check and the benchmark's peers import this module where psutil is not installed, so only
the functions that need it import it.
"""

import importlib.util
import os
import platform
import resource
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from densedemo.errors import DenseDemoError

_LIMIT_VARIABLE = "DENSEDEMO_MEMORY_LIMIT_GB"


def allowed_cores() -> frozenset[int]:
    """Returns the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return len(allowed_cores())


def _lines_of(file: str) -> list[str]:
    """Returns the lines of a file that not every system has."""
    return Path(file).read_text().splitlines() if os.path.exists(file) else []


def _proc_field(file: str, *names: str) -> str:
    """Returns the first of these fields in a file of `name: value` lines, or an empty string."""
    for line in _lines_of(file):
        name, _, value = line.partition(":")
        if name.strip() in names:
            return value.strip()
    return ""


@cache
def cpu_field(*names: str) -> str:
    return _proc_field("/proc/cpuinfo", *names)


def cpu_name() -> str:
    return cpu_field("model name") or platform.machine()


def memory_bytes() -> int:
    import psutil

    return psutil.virtual_memory().total


def memory_limit_bytes(stated_gb: float | None) -> int:
    """Returns the memory that this host's workers may take together.

    `stated_gb` is the limit from the user's flags. It wins over DENSEDEMO_MEMORY_LIMIT_GB, and that wins
    over the host's memory, even if it is higher.
    """
    if not (stated := stated_gb or os.environ.get(_LIMIT_VARIABLE)):
        return _physical_limit_bytes()
    with suppress(ValueError):
        if float(stated) > 0:
            return int(min(float(stated) * 2**30, 2**100))
    raise DenseDemoError(f"{_LIMIT_VARIABLE} must be a number above 0, not {stated!r}.")


def _physical_limit_bytes() -> int:
    """Returns the host's memory, or the container's limit if that is lower."""
    limits = [memory_bytes()]
    folders = [Path("/sys/fs/cgroup/memory")]
    for line in _lines_of("/proc/self/cgroup"):
        if line.startswith("0::"):
            group = Path("/sys/fs/cgroup" + line.removeprefix("0::"))
            folders += [group, *group.parents]
    for folder in folders:
        for file in (folder / "memory.max", folder / "memory.limit_in_bytes"):
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdecimal():
                limits.append(int(text))
    return min(limits)


def rss_mb() -> float:
    """Returns the resident memory of this process."""
    import psutil

    return psutil.Process().memory_info().rss / 2**20


def peak_rss_mb() -> float:
    """Returns the most resident memory that this process has had."""
    # Linux's getrusage would also count the peak of the process that started this one.
    if kilobytes := _proc_field("/proc/self/status", "VmHWM"):
        return int(kilobytes.split()[0]) / 1024
    units_per_mb = 2**20 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_mb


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


def try_import(module: str, report: str = "module.__version__") -> tuple[bool, str]:
    """Imports a module in a process of its own, because a broken library may crash.

    It returns True and the value of the Python expression `report`, or else False and the error.
    """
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
