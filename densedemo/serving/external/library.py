"""The compiled op that looks external rows up, and the C functions beside it."""

import ctypes
import functools
from pathlib import Path
from types import ModuleType

import numpy as np

from densedemo.errors import DenseDemoError
from densedemo.kernels.compilers import SOURCES
from densedemo.runtime import libraries

TYPES = (None, "fp16", "int8")  # the op knows a value of `quantize` by its place here
_MAIN = Path(__file__).parent / "csrc/rows.cc"


def rows_library() -> libraries.Library:
    sources = [_MAIN, SOURCES / "common/hashing.h", SOURCES / "common/core.h"]
    # Without contraction, int8 rows come out bit for bit as from stock ops.
    flags = ["-ffp-contract=off", "-l:libtensorflow_cc.so.2"]
    return libraries.op_library("external-rows", _MAIN, sources, flags)


@functools.cache
def ops() -> ModuleType:
    """Returns the module with the op, which it compiles on first use."""
    try:
        rows_library().build()
        return libraries.load_ops(rows_library().path)
    except DenseDemoError as error:
        raise DenseDemoError(f"external tables need a compiled op, and {error}.") from error


@functools.cache
def functions() -> ctypes.CDLL:
    ops()
    library = ctypes.CDLL(str(rows_library().path))
    words, number = np.ctypeslib.ndpointer(np.int64, flags="C"), ctypes.c_int64
    library.dd_insert_places.argtypes = [words, words, words, number]
    library.dd_find_places.argtypes = [words, words, words, number]
    library.dd_publish_snapshot.argtypes = [number, words, words, number]
    library.dd_retire_snapshot.argtypes = [number]
    return library
