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
_FLAGS += (
    ["-march=native", "-mprefer-vector-width=512"]
    if platform.machine() == "x86_64"
    else ["-mcpu=native"]
)


def load(announce: Callable[[str], None]) -> Any:
    """The module of native ops. Raises DenseDemoError, with the reason, if it cannot be had."""
    try:
        library = cache_dir("kernels") / f"densedemo-{_build_id()}.so"
        if not library.exists():
            command = _compile_command()
            announce("Compiling the native kernels; this takes under a minute, once.")
            with FileLock(f"{library}.lock"):
                if not library.exists():
                    _compile(command, library)
    except OSError as error:
        raise DenseDemoError(
            f"the kernel cache cannot be used ({error}); set DENSEDEMO_CACHE to a writable folder"
        ) from error
    return _load(str(library))


@functools.cache
def _load(library: str) -> Any:
    try:
        return tf.load_op_library(library)
    except tf.errors.OpError as error:
        raise DenseDemoError(f"{library} does not load ({error.message}); delete it") from error


def _build_id() -> str:
    facts = [tf.__version__, tf.version.GIT_VERSION, cpu_name(), cpu_field("flags", "Features")]
    digest = hashlib.sha256(repr(facts + _FLAGS).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compile_command() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    compiler = next((words for words in candidates if shutil.which(words[0])), None)
    if platform.system() != "Linux":
        raise DenseDemoError("they are written for Linux")
    if compiler is None:
        raise DenseDemoError(
            f"no C++ compiler ({candidates[0][0]}) was found; install g++, or point CXX to one"
        )
    flags = [*_FLAGS, *tf.sysconfig.get_compile_flags()]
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
