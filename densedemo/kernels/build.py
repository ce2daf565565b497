"""The libraries that make up each set of kernels.

A set is a core, which knows no framework, and TensorFlow's ops around it. Each is compiled on first use,
and kept in the cache.
"""

import ctypes
import os
import platform
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from densedemo.errors import DenseDemoError
from densedemo.kernels import compilers
from densedemo.kernels.compiled.kernels import CompiledKernels
from densedemo.kernels.compilers import COMMON_GPUS, SOURCES
from densedemo.runtime import libraries, ptx
from densedemo.runtime.host.compiler import cxx
from densedemo.runtime.host.cuda_toolkits import OLDEST_CUDA, Toolkit
from densedemo.runtime.host.machine import cpu_field, cpu_name, usable_cores
from densedemo.runtime.libraries import Library

_X86 = platform.machine() == "x86_64"
_FOR_THIS_CPU = ["-march=native", "-mprefer-vector-width=512"] if _X86 else ["-mcpu=native"]
_ANY_CPU_HAS = ("avx2", "fma", "f16c") if _X86 else ()
_FOR_ANY_CPU = [f"-m{feature}" for feature in _ANY_CPU_HAS]
_NEWEST_CUDA_SOUGHT = 20  # in the cache of a machine that has no driver


@dataclass(frozen=True)
class KernelSet:
    """The libraries of one set of kernels, which may not be built yet."""

    name: str  # native, cuda or cuda-emulated
    core: Library
    ops: Sequence[Library]  # the first defines the ops, and the last has this core's device

    def is_built(self) -> bool:
        return all(library.is_built() for library in (self.core, *self.ops))

    def build(self, announce: Callable[[str], None]) -> None:
        missing = [library for library in (self.core, *self.ops) if not library.is_built()]
        if missing:
            for library in missing:
                library.command()  # raises without a compiler
            announce(f"Compiling the {self.name} kernels; this takes about a minute, once.")
            with ThreadPoolExecutor(usable_cores()) as threads:
                list(threads.map(Library.build, missing))

    def load(self) -> CompiledKernels:
        """Loads the libraries, which must be built."""
        return load(self.name, self.core.path, [library.path for library in self.ops])


def load(name: str, core: Path, ops: Sequence[Path]) -> CompiledKernels:
    """Loads the op libraries, and hands the core to the last of them."""
    module, *_ = (libraries.load_ops(path) for path in ops)
    add_core = ctypes.CDLL(str(ops[-1])).dd_add_core
    add_core.restype = ctypes.c_char_p
    if reason := add_core(name.encode(), bytes(core)):
        raise DenseDemoError(f"{core} does not load ({os.fsdecode(reason)}); delete it")
    return CompiledKernels(module, name)


def native(any_cpu: bool = False) -> KernelSet:
    """Returns the native kernels for this very CPU, or for every common one."""
    flags = [*(_FOR_ANY_CPU if any_cpu else _FOR_THIS_CPU), *compilers.NATIVE_CORE]
    facts = flags if any_cpu else [cpu_name(), _cpu_features(), *flags]
    core = Library.of("native", _sources("cpu"), facts, lambda: [*cxx(), *flags])
    return KernelSet("native", core, [_ops("cpu")])


def native_for_this_cpu() -> KernelSet:
    """Returns the native kernels to run here. A build for any CPU will do if the cache has no other."""
    own, common = native(), native(any_cpu=True)
    suits = set(_cpu_features().split()) >= set(_ANY_CPU_HAS)
    return common if suits and common.is_built() and not own.is_built() else own


def emulated() -> KernelSet:
    """Returns the CUDA kernels as compiled for the host's emulator."""
    flags = compilers.EMULATED_CORE
    core = Library.of("cuda-emulated", _sources("cuda"), flags, lambda: [*cxx(), *flags])
    return KernelSet("cuda-emulated", core, [_ops("cpu")])


def cuda(capabilities: Iterable[int], version: int, toolkit: Toolkit | None = None) -> KernelSet:
    """Returns the kernels for these compute capabilities and major CUDA version. Building needs a toolkit."""
    targets = sorted(set(capabilities))

    def command() -> list[str]:
        assert toolkit
        return compilers.cuda_command(toolkit, targets)

    name = f"cuda{version}-" + "-".join(f"sm{target}" for target in targets)
    core = Library.of(name, _sources("cuda"), compilers.CUDA_CORE, command)
    return KernelSet("cuda", core, [_ops("cpu"), _ops("gpu")])


def cuda_for(capabilities: Sequence[int], driver: int | None) -> KernelSet:
    """Returns a build in the cache that runs on these GPUs and this driver, or else the one to make."""
    newest = driver or _NEWEST_CUDA_SOUGHT
    common = {capability // 10 * 10 for capability in capabilities} <= set(COMMON_GPUS)
    for targets in [capabilities, COMMON_GPUS] if common else [capabilities]:
        for version in range(newest, OLDEST_CUDA - 1, -1):
            if (kernels := cuda(targets, version)).core.is_built():
                return kernels
    toolkit = compilers.choose_toolkit(capabilities, driver)
    return cuda(capabilities, toolkit.version[0], toolkit)


def cuda_for_gpus(gpus: Sequence[int]) -> KernelSet:
    """Returns the kernels for these of the GPUs that TensorFlow lists."""
    capabilities = ptx.capabilities(gpus)
    if len(capabilities) < len(gpus):
        raise DenseDemoError("they need NVIDIA's GPUs")
    return cuda_for(capabilities, compilers.driver_cuda())


def _ops(device: str) -> Library:
    return libraries.op_library(f"ops-{device}", SOURCES / f"ops/{device}.cc", _sources("ops"))


def _sources(folder: str) -> list[Path]:
    shared = ["common"] if folder == "ops" else ["common", "cache"]
    return [path for name in (*shared, folder) for path in SOURCES.glob(f"{name}/**/*.*")]


def _cpu_features() -> str:
    return cpu_field("flags", "Features")
