"""Compiles the native kernels on first use, into a cache keyed by source, TensorFlow and CPU."""

import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf
from filelock import FileLock

from densedemo.cache import cache_dir
from densedemo.errors import DenseDemoError
from densedemo.files import staged
from densedemo.machine import cpu_field, cpu_name

_SOURCES = Path(__file__).parent / "cc"
_FLAGS = ["-O3", "-DNDEBUG", "-fPIC", "-shared", "-fno-math-errno", "-fopenmp-simd", "-w"]
_X86 = platform.machine() == "x86_64"
_FOR_THIS_CPU = ["-march=native", "-mprefer-vector-width=512"] if _X86 else ["-mcpu=native"]
_FOR_ANY_CPU, _ANY_CPU_HAS = (["-mavx2", "-mfma"], {"avx2", "fma"}) if _X86 else ([], set())


def load(announce: Callable[[str], None]) -> Any:
    """The module of native ops. Raises DenseDemoError, with the reason, if it cannot be had."""
    return _load(str(built() or build(announce)))


def built() -> Path | None:
    """The best library for this CPU that is in the cache."""
    choices = [False, True] if set(_cpu_features().split()) >= _ANY_CPU_HAS else [False]
    return next((path for path in map(_library, choices) if os.path.exists(path)), None)


def build(announce: Callable[[str], None], any_cpu: bool = False) -> Path:
    library = _library(any_cpu)
    try:
        if not library.exists():
            command = compile_command(any_cpu)
            announce("Compiling the native kernels; this takes under a minute, once.")
            with FileLock(f"{library}.lock"):
                if not library.exists():
                    _compile(command, library)
    except OSError as error:
        raise _no_cache(error) from error
    return library


def _no_cache(error: OSError) -> DenseDemoError:
    return DenseDemoError(
        f"the kernel cache cannot be used ({error}); set DENSEDEMO_CACHE to a writable folder, or to "
        "one that `densedemo build-kernels` has filled"
    )


@functools.cache
def _load(library: str) -> Any:
    try:
        return tf.load_op_library(library)
    except tf.errors.OpError as error:
        raise DenseDemoError(f"{library} does not load ({error.message}); delete it") from error


def _cpu_features() -> str:
    return cpu_field("flags", "Features")


def _library(any_cpu: bool) -> Path:
    cpu = _FOR_ANY_CPU if any_cpu else [cpu_name(), _cpu_features(), *_FOR_THIS_CPU]
    facts = [tf.__version__, tf.version.GIT_VERSION, platform.machine(), *cpu, *_FLAGS]
    digest = hashlib.sha256(repr(facts).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    try:
        return cache_dir("kernels") / f"densedemo-{digest.hexdigest()[:16]}.so"
    except OSError as error:
        raise _no_cache(error) from error


def compile_command(any_cpu: bool = False) -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    compiler = next((words for words in candidates if shutil.which(words[0])), None)
    if platform.system() != "Linux":
        raise DenseDemoError("they are written for Linux")
    if compiler is None:
        raise DenseDemoError(
            f"no C++ compiler ({candidates[0][0]}) was found; install g++, or point CXX to one"
        )
    flags = [
        *_FLAGS,
        *(_FOR_ANY_CPU if any_cpu else _FOR_THIS_CPU),
        *tf.sysconfig.get_compile_flags(),
    ]
    return [*compiler, *flags, str(_SOURCES / "ops.cc"), *tf.sysconfig.get_link_flags()]


def _compile(command: list[str], library: Path) -> None:
    with staged(library) as output:
        done = subprocess.run(
            [*command, "-o", str(output)], capture_output=True, text=True, check=False
        )
        if done.returncode:
            log = library.with_suffix(".log")
            log.write_text(f"{shlex.join(command)}\n{done.stdout}{done.stderr}")
            raise DenseDemoError(f"{command[0]} failed to compile them; see {log}")
