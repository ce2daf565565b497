"""Facts about this machine that can be had without importing TensorFlow.

The GPU check and the benchmark's peers import this module where psutil is not installed, so only
the functions that need it import it.
"""

import functools
import importlib.util
import os
import platform
import resource
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from densedemo.errors import DenseDemoError

_LIMIT_VARIABLE = "DENSEDEMO_MEMORY_LIMIT_GB"
_stated_limit_gb: list[float] = []


def allowed_cores() -> frozenset[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return len(allowed_cores())


def _proc_field(file: str, *names: str) -> str:
    """The first of these fields that a file of `name: value` lines has, or an empty string."""
    for line in Path(file).read_text().splitlines() if os.path.exists(file) else []:
        name, _, value = line.partition(":")
        if name.strip() in names:
            return value.strip()
    return ""


def cpu_field(*names: str) -> str:
    return _proc_field("/proc/cpuinfo", *names)


def cpu_name() -> str:
    return cpu_field("model name") or platform.machine()


def memory_bytes() -> int:
    import psutil

    return psutil.virtual_memory().total


def state_memory_limit(gigabytes: float | None) -> None:
    """Overrules the host's and the environment's limit, upwards too. None takes that back."""
    _stated_limit_gb[:] = [gigabytes] if gigabytes else []


def memory_limit_bytes() -> int:
    """What this host's workers may take together: as the user states, or all that they can have."""
    if not (stated := _stated_limit_gb[0] if _stated_limit_gb else os.environ.get(_LIMIT_VARIABLE)):
        return _physical_limit_bytes()
    with suppress(ValueError):
        if float(stated) > 0:
            return int(min(float(stated) * 2**30, 2**100))
    raise DenseDemoError(f"{_LIMIT_VARIABLE} must be a number above 0, not {stated!r}.")


def _physical_limit_bytes() -> int:
    """The host's memory, or the container's limit."""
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


def rss_mb() -> float:
    import psutil

    return psutil.Process().memory_info().rss / 2**20


def peak_rss_mb() -> float:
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


@functools.cache
def try_import(module: str, report: str = "module.__version__") -> tuple[bool, str]:
    """Imports a module in a process of its own, as a broken library may crash.

    Returns True and the value of `report`, a Python expression, or else False and the error.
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
