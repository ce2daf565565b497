"""Builds and loads the NCCL ops of `csrc`."""

import ctypes
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array
from densedemo.errors import DenseDemoError
from densedemo.runtime import libraries
from densedemo.runtime.devices import Devices
from densedemo.runtime.libraries import Library

SOURCES = Path(__file__).parent / "csrc"
_HEADERS = (  # in TensorFlow's wheel
    "external/cuda_nccl/include",
    "third_party/gpus/cuda/include",
    "third_party/gpus/cuda/libcudacxx/include",
)
_ID_BYTES = 128


class NcclOps:
    """The loaded library. `module` has its TensorFlow ops."""

    def __init__(self, library: Library) -> None:
        self.module = libraries.load_ops(library.path)
        self._functions = ctypes.CDLL(str(library.path))
        for function in (self._functions.dd_has_nccl, self._functions.dd_new_nccl_id):
            function.restype = ctypes.c_bool
        if not self._functions.dd_has_nccl():
            raise DenseDemoError("TensorFlow finds no NCCL; install tensorflow[and-cuda]")

    def new_id(self) -> Array:
        """Returns the id by which all workers join NCCL. It holds the address of this process."""
        unique_id = np.zeros(_ID_BYTES, np.uint8)
        if not self._functions.dd_new_nccl_id(ctypes.c_void_p(unique_id.ctypes.data)):
            raise DenseDemoError("NCCL cannot open a socket; NCCL_DEBUG=INFO shows why")
        return unique_id


def include_flags() -> list[str]:
    """Returns the compiler's flags for NVIDIA's headers."""
    return [f"-isystem{tf.sysconfig.get_include()}/{folder}" for folder in _HEADERS]


def for_gpus() -> Library:
    """Returns the library of the NCCL ops, which may not be built yet."""
    if not Path(tf.sysconfig.get_include(), _HEADERS[0], "nccl.h").exists():
        raise DenseDemoError(f"TensorFlow {tf.__version__} comes without nccl.h; upgrade it")
    return libraries.op_library("nccl", SOURCES / "gpu.cc", SOURCES.iterdir(), include_flags())


def load(devices: Devices, announce: Callable[[str], None]) -> NcclOps:
    """Returns the NCCL ops. If they have to be compiled first, it says so through `announce`."""
    if not devices.gpus:
        raise DenseDemoError("the workers are not on GPUs")
    if not (library := for_gpus()).is_built():
        announce("Compiling the NCCL ops; this takes half a minute, once.")
        library.build()
    return NcclOps(library)
