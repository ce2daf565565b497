"""Libraries that are compiled on first use, into a cache keyed by their source and by what they are for."""

import functools
import hashlib
import os
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf
from filelock import FileLock

from densedemo.errors import DenseDemoError
from densedemo.files import cache_dir, staged
from densedemo.runtime.host import compiler

_PACKAGE = Path(__file__).parents[1]
_OPS_FLAGS = [*compiler.LIBRARY_FLAGS, "-O2"]


@dataclass(frozen=True)
class Library:
    path: Path
    command: Callable[[], list[str]]  # so that a library in the cache needs no compiler

    @classmethod
    def of(
        cls,
        name: str,
        sources: Iterable[Path],
        facts: Iterable[Any],
        command: Callable[[], list[str]],
    ) -> "Library":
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
        """Of several processes that call it, one compiles."""
        try:
            with FileLock(f"{self.path}.lock"):
                if not self.is_built():
                    command, log = self.command(), self.path.with_suffix(".log")
                    with staged(self.path) as output:
                        compiler.compile_library(command, output, log)
        except OSError as error:
            raise _no_cache(error) from error


def op_library(
    name: str, main: Path, sources: Iterable[Path], flags: Sequence[str] = ()
) -> Library:
    """Ops for this TensorFlow. `sources` are all the files that `main` is made of."""
    facts = [tf.__version__, tf.version.GIT_VERSION, *_OPS_FLAGS]
    return Library.of(name, sources, facts, lambda: [*compiler.cxx(), *ops_flags(main), *flags])


def ops_flags(main: Path) -> list[str]:
    # As system headers, TensorFlow's give no warnings.
    own = [re.sub("^-I", "-isystem", flag) for flag in tf.sysconfig.get_compile_flags()]
    return [*_OPS_FLAGS, *own, str(main), *tf.sysconfig.get_link_flags(), "-ldl"]


@functools.cache
def load_ops(library: Path) -> Any:
    try:
        return tf.load_op_library(str(library))
    except tf.errors.OpError as error:
        raise DenseDemoError(f"{library} does not load ({error.message}); delete it") from error


def _no_cache(error: OSError) -> DenseDemoError:
    return DenseDemoError(
        f"the kernel cache cannot be used ({error}); set DENSEDEMO_CACHE to a writable folder, or to "
        "one that `densedemo build-kernels` has filled"
    )
