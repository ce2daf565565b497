"""Finds nvcc, and gives the commands that build the cores. It needs only the standard library."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from densedemo.errors import DenseDemoError
from densedemo.runtime.host import cuda_toolkits
from densedemo.runtime.host.compiler import LIBRARY_FLAGS
from densedemo.runtime.host.cuda_toolkits import OLDEST_CUDA, Toolkit

SOURCES = Path(__file__).parent / "csrc"
CORE_FLAGS = ["-std=c++17", *LIBRARY_FLAGS, "-pthread", "-fno-math-errno"]
FUSED_LAYERS = [*CORE_FLAGS, "-O3", "-fopenmp-simd", str(SOURCES / "cpu/layers/layers.cc")]
NATIVE_CORE = [*FUSED_LAYERS, str(SOURCES / "cpu/core.cc")]
EMULATED_CORE = [*CORE_FLAGS, "-O2", "-x", "c++", str(SOURCES / "cuda/core.cu")]
# With a runtime of its own inside it, the core loads beside a TensorFlow built for another CUDA.
CUDA_CORE = [
    *("-std=c++17", "-O3", "-DNDEBUG", "-shared", "-cudart=static", "--threads=0"),
    *("-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--exclude-libs=ALL,-Bsymbolic"),
    str(SOURCES / "cuda/core.cu"),
]
COMMON_GPUS = (80, 90)  # compute capabilities: Ampere, whose code Ada also runs, and Hopper


def cuda_command(toolkit: Toolkit, capabilities: Iterable[int]) -> list[str]:
    """Returns the command that builds the CUDA core, without its output file."""
    targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in sorted(capabilities)]
    folders = [f"-L{folder}" for folder in toolkit.library_folders()]
    return [str(toolkit.home / "bin/nvcc"), *targets, *folders, *CUDA_CORE]


def toolkits() -> list[Toolkit]:
    """Returns the CUDA toolkits that work and are new enough, best first."""
    found = []
    for home in cuda_toolkits.homes():
        with suppress(DenseDemoError):
            found.append(cuda_toolkits.describe(home))
    return [toolkit for toolkit in found if toolkit.version[0] >= OLDEST_CUDA]


def choose_toolkit(capabilities: Iterable[int], driver: int | None) -> Toolkit:
    """Returns the best toolkit that knows these GPUs, and suits a driver for this major CUDA version."""
    wanted = set(capabilities)
    found = toolkits()
    reasons = []
    for toolkit in found:
        if driver and toolkit.version[0] > driver:
            reasons.append(f"{toolkit} is too new for the driver, which runs CUDA {driver}")
        elif missing := wanted.difference(toolkit.capabilities):
            reasons.append(f"{toolkit} has no code for sm_{min(missing)}")
        else:
            return toolkit
    if driver and driver < OLDEST_CUDA:
        cure = "upgrade NVIDIA's driver to 525 or newer"
    elif any(toolkit.home == cuda_toolkits.OWN_HOME.resolve() for toolkit in found):
        cure = "point CUDA_HOME to a toolkit that knows this GPU, and upgrade the driver to match"
    else:
        cure = "run `densedemo install-nvcc`, or point CUDA_HOME to a toolkit that suits"
    if reasons:
        raise DenseDemoError(f"no nvcc suits this machine ({'; '.join(reasons)}); {cure}")
    raise DenseDemoError(f"no nvcc of CUDA {OLDEST_CUDA} or newer was found; {cure}")


def driver_cuda() -> int | None:
    """Returns the newest major CUDA version that NVIDIA's driver runs, or None without a driver."""
    version = cuda_toolkits.driver_version()
    return version[0] if version else None
