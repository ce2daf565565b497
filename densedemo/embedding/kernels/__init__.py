"""Two sets of kernels with one meaning: portable TensorFlow ops, and native C++ for the CPU."""

from collections.abc import Callable

from densedemo.cluster.base import Cluster
from densedemo.embedding.kernels import build
from densedemo.embedding.kernels.interface import Kernels
from densedemo.embedding.kernels.native import NativeKernels
from densedemo.embedding.kernels.portable import PortableKernels
from densedemo.errors import DenseDemoError, SharedError


def choose_kernels(choice: str, cluster: Cluster, announce: Callable[[str], None]) -> Kernels:
    """All processes call this, and all get the same set."""
    if choice not in ("auto", "native", "portable"):
        raise SharedError(f"unknown kernels {choice!r}; choose auto, native or portable.")

    def load() -> NativeKernels:
        if not cluster.devices.tables_on_host:
            raise DenseDemoError(
                "they are for the CPU, so they need --device cpu or --table_device cpu"
            )
        return NativeKernels(build.load(announce))

    if choice == "portable":
        return PortableKernels()
    try:
        return cluster.together(load)
    except SharedError as error:
        if choice == "native":
            raise SharedError(
                f"the native kernels are not available: {error}. Or pass --kernels portable."
            ) from error
        if cluster.devices.tables_on_host:
            announce(f"Running the slower portable kernels, for want of the native ones: {error}.")
        return PortableKernels()
