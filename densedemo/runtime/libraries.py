"""Shared libraries that are compiled on first use, and then kept in densedemo's cache."""

import functools
import hashlib
import os
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import tensorflow as tf
from filelock import FileLock

from densedemo.errors import DenseDemoError
from densedemo.files import cache_dir, staged
from densedemo.runtime.host import compiler

_PACKAGE = Path(__file__).parents[1]
_OPS_FLAGS = [*compiler.LIBRARY_FLAGS, "-O2"]


@dataclass(frozen=True)
class Library:
    """A library in the cache, which may not be built yet.

    `command` returns the compiler's command line. It is a function, so that a library which is already
    built needs no compiler.
    """

    path: Path
    command: Callable[[], list[str]]

    @classmethod
    def of(
        cls,
        name: str,
        sources: Iterable[Path],
        facts: Iterable[object],
        command: Callable[[], list[str]],
    ) -> "Library":
        """Returns the library whose file is named after a hash of its `sources` and of other `facts`."""
        words = [str(fact).replace(str(_PACKAGE), "") for fact in (platform.machine(), *facts)]
        digest = hashlib.sha256(repr(words).encode())
        for source in sorted(sources):
            digest.update(source.read_bytes())
        try:
            return cls(cache_dir("kernels") / f"{name}-{digest.hexdigest()[:16]}.so", command)
        except OSError as error:
            raise _no_cache(error) from error

    def is_built(self) -> bool:
        return os.path.exists(self.path)

    def build(self) -> None:
        """Compiles the library unless it is there. Of several processes that call this, one compiles."""
        try:
            with FileLock(f"{self.path}.lock"):
                if not self.is_built():
                    command = self.command()
                    with staged(self.path) as output:
                        compiler.compile_library(command, output, self.path.with_suffix(".log"))
        except OSError as error:
            raise _no_cache(error) from error


def op_library(
    name: str, main: Path, sources: Iterable[Path], flags: Sequence[str] = ()
) -> Library:
    """Returns a library of ops for this TensorFlow. `sources` are all the files that `main` is made of."""
    facts = [tf.__version__, tf.version.GIT_VERSION, *_OPS_FLAGS]
    return Library.of(name, sources, facts, lambda: [*compiler.cxx(), *ops_flags(main), *flags])


def ops_flags(main: Path) -> list[str]:
    """Returns the compiler's arguments for a library of TensorFlow ops."""
    # As system headers, TensorFlow's give no warnings.
    includes = [re.sub("^-I", "-isystem", flag) for flag in tf.sysconfig.get_compile_flags()]
    return [*_OPS_FLAGS, *includes, str(main), *tf.sysconfig.get_link_flags(), "-ldl"]


@functools.cache
def load_ops(library: Path) -> ModuleType:
    """Returns the module with a built library's ops."""
    try:
        return tf.load_op_library(str(library))
    except tf.errors.OpError as error:
        raise DenseDemoError(f"{library} does not load ({error.message}); delete it") from error


def _no_cache(error: OSError) -> DenseDemoError:
    return DenseDemoError(
        f"the kernel cache cannot be used ({error}); set DENSEDEMO_CACHE to a writable folder, or to "
        "one that `densedemo build-kernels` has filled"
    )
