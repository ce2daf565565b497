"""Finds a CUDA toolkit and an NCCL with which Horovod can be built for this machine."""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from densedemo.errors import DenseDemoError
from densedemo.runtime.host import cuda_toolkits, nvml
from densedemo.runtime.host.cuda_toolkits import OLDEST_CUDA, Toolkit

NCCL_LIBRARY = "libnccl.so.2"
_EXTRA = "install densedemo's cuda extra (in a checkout: pip install '.[cuda]')"
_SYSTEM_PREFIXES = (Path(sys.prefix), Path("/usr/local"), Path("/usr"))
_TRIAL = """#include <cuda_fp16.h>
__global__ void clear(__half* x) { *x = __float2half(0); }
int main() { clear<<<1, 1>>>(nullptr); }
"""


@dataclass(frozen=True)
class Nccl:
    """The folders of nccl.h and of the shared library."""

    include: Path
    lib: Path


def find_toolkit() -> Toolkit:
    """Returns the toolkit that $HOROVOD_CUDA_HOME names, or else the best usable one.

    An older major version is better, because what it builds runs on more drivers.
    """
    stated = os.environ.get("HOROVOD_CUDA_HOME")
    homes = [Path(stated).absolute()] if stated else cuda_toolkits.homes()
    toolkits = []
    faults = []
    for home in homes:
        try:
            toolkits.append(cuda_toolkits.describe(home))
        except DenseDemoError as error:
            faults.append(str(error))
    compiler = (os.environ.get("CXX", "").split() or ["c++"])[0]
    for toolkit in sorted(toolkits, key=lambda toolkit: toolkit.version[0]):
        if not (fault := _mismatch(toolkit) or trial_failure(toolkit, compiler)):
            return toolkit
        faults.append(f"{toolkit} {fault}")
    if stated:
        raise DenseDemoError(
            f"the CUDA toolkit that HOROVOD_CUDA_HOME names is of no use: {faults[0]}. Point that "
            "variable at another toolkit, or unset it."
        )
    if faults:
        raise DenseDemoError(
            f"no CUDA toolkit here is of use: {'; '.join(faults)}. Run `densedemo install-nvcc` for "
            "CUDA 12, which serves every driver and GPU that TensorFlow does, or set "
            "HOROVOD_CUDA_HOME to a toolkit that fits."
        )
    raise DenseDemoError(
        f"the CUDA toolkit was not found. Either {_EXTRA}, or set HOROVOD_CUDA_HOME to a toolkit."
    )


def find_nccl(toolkit: Toolkit) -> Nccl:
    """Returns the NCCL that $HOROVOD_NCCL_* name. Without those, it prefers pip's to the system's.

    A process holds one libnccl.so.2, whichever is loaded first. Horovod loads it on import and
    TensorFlow only on first use, so Horovod has to pick the one that TensorFlow would.
    """
    home, include, lib = (os.environ.get(f"HOROVOD_NCCL_{x}") for x in ("HOME", "INCLUDE", "LIB"))
    prefixes = [*cuda_toolkits.pip_folders("nccl"), toolkit.home, *_SYSTEM_PREFIXES]
    if home:
        prefixes = [Path(home)]
    elif lib:
        prefixes.insert(0, Path(lib).parent)
    lib_names = ("lib", "lib64", f"lib/{sysconfig.get_config_var('MULTIARCH')}")
    for prefix in prefixes:
        headers = _folder_with("nccl.h", [Path(include) if include else prefix / "include"])
        libraries = _folder_with(
            NCCL_LIBRARY, [Path(lib)] if lib else [prefix / n for n in lib_names]
        )
        if headers and libraries:
            return Nccl(headers, libraries)
    if home or include or lib:
        raise DenseDemoError(
            f"NCCL's nccl.h and {NCCL_LIBRARY} are not where HOROVOD_NCCL_HOME, "
            "HOROVOD_NCCL_INCLUDE and HOROVOD_NCCL_LIB say. Correct those variables, or unset them."
        )
    raise DenseDemoError(
        f"NCCL (nccl.h and {NCCL_LIBRARY}) was not found. Either {_EXTRA}, or install "
        "libnccl-dev, or set HOROVOD_NCCL_HOME."
    )


def _folder_with(name: str, folders: Iterable[Path]) -> Path | None:
    return next((folder.absolute() for folder in folders if (folder / name).exists()), None)


def _mismatch(toolkit: Toolkit) -> str | None:
    """Returns the reason, if any, why this toolkit's code would load here and then fail on a GPU."""
    if toolkit.version[0] < OLDEST_CUDA or not toolkit.capabilities:
        return f"is older than TensorFlow's CUDA {OLDEST_CUDA}"
    driver = cuda_toolkits.driver_version()
    if driver and driver[0] < toolkit.version[0]:
        return f"needs a newer driver than this one, which goes up to CUDA {driver[0]}.{driver[1]}"
    for major, minor in (gpu.capability for gpu in nvml.gpus() if gpu.capability):
        if 10 * major + minor < toolkit.capabilities[0]:
            return f"no longer compiles for this GPU, of compute capability {major}.{minor}"
    return None


def trial_failure(toolkit: Toolkit, compiler: str | None) -> str | None:
    """Builds a tiny program, and returns why that failed, or None.

    This finds in seconds a toolkit that lacks a part, or that refuses the C++ `compiler`. Without a
    compiler, nvcc takes its default.
    """
    chosen = ["-ccbin", compiler] if compiler else []
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "trial.cu").write_text(_TRIAL)
        done = subprocess.run(
            [toolkit.home / "bin/nvcc", *chosen, "-cudart", "static", "trial.cu"],
            cwd=scratch,
            env=os.environ | toolkit.link_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
    if not done.returncode:
        return None
    lines = done.stdout.splitlines() or [f"status {done.returncode}"]
    cause = next((line for line in lines if re.search("error|fatal|cannot", line)), lines[-1])
    return f"cannot build a trial program ({cause.strip()})"
