"""Picks the set of kernels for a job, and builds and checks it on first use."""

from collections.abc import Callable

from densedemo.comm.base import Communicator
from densedemo.embedding.kernels import KERNEL_CHOICES, build, self_check
from densedemo.embedding.kernels.interface import Kernels
from densedemo.embedding.kernels.portable.lookup import PortableKernels
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime.devices import Devices


def choose_kernels(choice: str, comm: Communicator, announce: Callable[[str], None]) -> Kernels:
    """All processes call this, and all get the same set."""
    if choice not in KERNEL_CHOICES:
        raise SharedError(f"unknown kernels {choice!r}; choose from {', '.join(KERNEL_CHOICES)}.")
    if choice == "portable":
        return PortableKernels()
    devices = comm.devices
    wanted = choice if choice != "auto" else "native" if devices.tables_on_host else "cuda"
    prepare = _native if wanted == "native" else _cuda
    try:
        return comm.collectively(lambda: prepare(devices, announce).load())
    except SharedError as error:
        if choice != "auto":
            raise SharedError(
                f"the {wanted} kernels are not available: {error}. Or use --kernels auto."
            ) from error
        announce(f"Running the slower portable kernels, for want of the {wanted} ones: {error}.")
        return PortableKernels()


def choose_for_gpus(
    of_tables: Kernels, comm: Communicator, announce: Callable[[str], None]
) -> Kernels:
    """With the tables in host memory, those that route, expand and sum on the GPUs."""

    def prepare() -> Kernels:
        return _checked(build.cuda_for_gpus(comm.devices.gpus), comm.devices, announce).load()

    if isinstance(of_tables, PortableKernels):
        return of_tables
    try:
        return comm.collectively(prepare)
    except SharedError as error:
        announce(f"The GPUs run the slower portable kernels, for want of the cuda ones: {error}.")
        return PortableKernels()


def check_suit(kernels: str, gpus: bool, table_device: str) -> None:
    """Refuses kernels that do not run where the tables are."""
    if kernels == "native" and gpus and table_device != "cpu":
        raise DenseDemoError(
            "they are for the CPU, so they need --device cpu or --table_device cpu"
        )
    if kernels == "cuda" and gpus and table_device == "cpu":
        raise DenseDemoError("they keep the tables on the GPUs, so leave out --table_device cpu")


def _native(devices: Devices, announce: Callable[[str], None]) -> build.KernelSet:
    check_suit("native", bool(devices.gpus), devices.table_device)
    kernels = build.native_for_this_cpu()
    kernels.build(announce)
    return kernels


def _cuda(devices: Devices, announce: Callable[[str], None]) -> build.KernelSet:
    if not devices.gpus and not devices.cpu_requested:
        raise DenseDemoError(
            "TensorFlow can use no GPU here; --device cpu runs them on the host, slowly, for checking"
        )
    check_suit("cuda", bool(devices.gpus), devices.table_device)
    kernels = build.cuda_for_gpus(devices.gpus) if devices.gpus else build.emulated()
    return _checked(kernels, devices, announce)


def _checked(
    kernels: build.KernelSet, devices: Devices, announce: Callable[[str], None]
) -> build.KernelSet:
    kernels.build(announce)
    self_check.require(kernels, devices.gpus, announce)
    return kernels
