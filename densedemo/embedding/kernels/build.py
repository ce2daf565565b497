"""Compiles the kernels on first use, into a cache keyed by their source and by what they are for.

A set of kernels is a core, which knows no framework, and TensorFlow's ops around it.
"""

import ctypes
import functools
import hashlib
import os
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf
from filelock import FileLock

from densedemo.embedding.kernels import compilers
from densedemo.embedding.kernels.compiled import CompiledKernels
from densedemo.embedding.kernels.compilers import COMMON_GPUS, SOURCES
from densedemo.errors import DenseDemoError
from densedemo.files import cache_dir, staged
from densedemo.runtime.host.cuda_toolkits import OLDEST_CUDA, Toolkit
from densedemo.runtime.host.machine import cpu_field, cpu_name, usable_cores

_X86 = platform.machine() == "x86_64"
_FOR_THIS_CPU = ["-march=native", "-mprefer-vector-width=512"] if _X86 else ["-mcpu=native"]
_FOR_ANY_CPU, _ANY_CPU_HAS = (["-mavx2", "-mfma"], {"avx2", "fma"}) if _X86 else ([], set())
_NEWEST_CUDA_SOUGHT = 20  # in the cache of a machine that has no driver
_OPS_FLAGS = [*compilers.LIBRARY_FLAGS, "-O2"]


@dataclass(frozen=True)
class Library:
    path: Path
    command: Callable[[], list[str]]  # so that a library in the cache needs no compiler

    @classmethod
    def of(
        cls, name: str, folder: str, facts: Iterable[Any], command: Callable[[], list[str]]
    ) -> "Library":
        words = [str(fact).replace(str(SOURCES), "") for fact in (platform.machine(), *facts)]
        digest = hashlib.sha256(repr(words).encode())
        for source in sorted([*SOURCES.glob("common/*"), *SOURCES.glob(f"{folder}/**/*.*")]):
            digest.update(source.read_bytes())
        try:
            return cls(cache_dir("kernels") / f"{name}-{digest.hexdigest()[:16]}.so", command)
        except OSError as error:
            raise _no_cache(error) from error

    def is_built(self) -> bool:
        return os.path.exists(self.path)


@dataclass(frozen=True)
class KernelSet:
    name: str  # native, cuda or cuda-emulated
    core: Library
    ops: Sequence[Library]  # the first defines the ops, and the last has this core's device

    def is_built(self) -> bool:
        return all(library.is_built() for library in (self.core, *self.ops))

    def build(self, announce: Callable[[str], None]) -> None:
        missing = [library for library in (self.core, *self.ops) if not library.is_built()]
        if missing:
            commands = [library.command() for library in missing]
            announce(f"Compiling the {self.name} kernels; this takes about a minute, once.")
            with ThreadPoolExecutor(usable_cores()) as threads:
                list(threads.map(_compile, missing, commands))

    def load(self) -> CompiledKernels:
        """Takes a built set."""
        return load(self.name, self.core.path, [library.path for library in self.ops])


def load(name: str, core: Path, ops: Sequence[Path]) -> CompiledKernels:
    module, *_ = (_load_ops(path) for path in ops)
    add_core = ctypes.CDLL(str(ops[-1])).dd_add_core
    add_core.restype = ctypes.c_char_p
    if reason := add_core(name.encode(), bytes(core)):
        raise DenseDemoError(f"{core} does not load ({os.fsdecode(reason)}); delete it")
    return CompiledKernels(module, name)


def native(any_cpu: bool = False) -> KernelSet:
    flags = [*(_FOR_ANY_CPU if any_cpu else _FOR_THIS_CPU), *compilers.NATIVE_CORE]
    facts = flags if any_cpu else [cpu_name(), _cpu_features(), *flags]
    core = Library.of("native", "cpu", facts, lambda: [*compilers.cxx(), *flags])
    return KernelSet("native", core, [_ops("cpu")])


def native_for_this_cpu() -> KernelSet:
    """A build for any CPU will do, if the cache has no other."""
    own, common = native(), native(any_cpu=True)
    suits = set(_cpu_features().split()) >= _ANY_CPU_HAS
    return common if suits and common.is_built() and not own.is_built() else own


def emulated() -> KernelSet:
    flags = compilers.EMULATED_CORE
    core = Library.of("cuda-emulated", "cuda", flags, lambda: [*compilers.cxx(), *flags])
    return KernelSet("cuda-emulated", core, [_ops("cpu")])


def cuda(capabilities: Iterable[int], version: int, toolkit: Toolkit | None = None) -> KernelSet:
    """For GPUs of these compute capabilities, by this major CUDA version. Building it takes a toolkit."""
    targets = sorted(set(capabilities))

    def command() -> list[str]:
        assert toolkit
        return compilers.cuda_command(toolkit, targets)

    name = f"cuda{version}-" + "-".join(f"sm{target}" for target in targets)
    core = Library.of(name, "cuda", compilers.CUDA_CORE, command)
    return KernelSet("cuda", core, [_ops("cpu"), _ops("gpu")])


def cuda_for(capabilities: Sequence[int], driver: int | None) -> KernelSet:
    """A build in the cache that runs on these GPUs and this driver, or else the one to make."""
    newest = driver or _NEWEST_CUDA_SOUGHT
    common = {capability // 10 * 10 for capability in capabilities} <= set(COMMON_GPUS)
    for targets in [capabilities, COMMON_GPUS] if common else [capabilities]:
        for version in range(newest, OLDEST_CUDA - 1, -1):
            if (kernels := cuda(targets, version)).core.is_built():
                return kernels
    toolkit = compilers.choose_toolkit(capabilities, driver)
    return cuda(capabilities, toolkit.version[0], toolkit)


def cuda_for_gpus(gpus: Sequence[int]) -> KernelSet:
    """The same, for these of the GPUs that TensorFlow lists."""
    devices = tf.config.list_physical_devices("GPU")
    details = [tf.config.experimental.get_device_details(devices[i]) for i in gpus]
    if not all("compute_capability" in each for each in details):
        raise DenseDemoError("they need NVIDIA's GPUs")
    capabilities = [
        10 * major + minor for major, minor in (d["compute_capability"] for d in details)
    ]
    return cuda_for(capabilities, compilers.driver_cuda())


def ops_flags(device: str) -> list[str]:
    # As system headers, TensorFlow's give no warnings.
    own = [re.sub("^-I", "-isystem", flag) for flag in tf.sysconfig.get_compile_flags()]
    source = str(SOURCES / f"ops/{device}.cc")
    return [*_OPS_FLAGS, *own, source, *tf.sysconfig.get_link_flags(), "-ldl"]


def _ops(device: str) -> Library:
    facts = [tf.__version__, tf.version.GIT_VERSION, *_OPS_FLAGS]
    return Library.of(f"ops-{device}", "ops", facts, lambda: [*compilers.cxx(), *ops_flags(device)])


def _compile(library: Library, command: list[str]) -> None:
    try:
        with FileLock(f"{library.path}.lock"):
            if not library.is_built():
                with staged(library.path) as output:
                    compilers.compile_library(command, output, library.path.with_suffix(".log"))
    except OSError as error:
        raise _no_cache(error) from error


def _no_cache(error: OSError) -> DenseDemoError:
    return DenseDemoError(
        f"the kernel cache cannot be used ({error}); set DENSEDEMO_CACHE to a writable folder, or to "
        "one that `densedemo build-kernels` has filled"
    )


@functools.cache
def _load_ops(library: Path) -> Any:
    try:
        return tf.load_op_library(str(library))
    except tf.errors.OpError as error:
        raise DenseDemoError(f"{library} does not load ({error.message}); delete it") from error


def _cpu_features() -> str:
    return cpu_field("flags", "Features")
