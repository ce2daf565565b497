"""Picks the set of kernels for a job, and builds and checks it on first use."""

from collections.abc import Callable

from densedemo.comm.base import Communicator
from densedemo.errors import DenseDemoError, SharedError
from densedemo.kernels import KERNEL_CHOICES, build, self_check
from densedemo.kernels.interface import Kernels
from densedemo.kernels.portable.kernels import PortableKernels
from densedemo.runtime.devices import Devices

_OR_PORTABLE = 'Or take the slower ones, with --kernels portable (in init, kernels="portable").'


def choose_kernels(choice: str, comm: Communicator, announce: Callable[[str], None]) -> Kernels:
    """Returns the kernels that run beside the tables. All processes call this, and get the same set.

    On the CPU, "auto" falls back to the portable kernels. A job with a GPU runs those only if it asks.
    """
    if choice not in KERNEL_CHOICES:
        raise SharedError(f"unknown kernels {choice!r}; choose from {', '.join(KERNEL_CHOICES)}.")
    if choice == "portable":
        return PortableKernels()
    devices = comm.devices
    usual = "native" if devices.tables_on_host else "cuda"
    wanted = usual if choice == "auto" else choice
    try:
        return comm.collectively(lambda: _load(wanted, devices, announce))
    except SharedError as error:
        lack = f"the {wanted} kernels are not available: {error}."
        if choice != "auto":
            cure = _OR_PORTABLE if devices.gpus and wanted == usual else "Or use --kernels auto."
            raise SharedError(f"{lack} {cure}") from error
        if any(comm.gather(lambda: bool(devices.gpus))):
            raise SharedError(f"{lack} {_OR_PORTABLE}") from error
        announce(f"Running the slower portable kernels, for want of the {wanted} ones: {error}.")
        return PortableKernels()


def choose_for_gpus(
    of_tables: Kernels, comm: Communicator, announce: Callable[[str], None]
) -> Kernels:
    """Returns the kernels that route, expand and sum on the GPUs while the tables are in host memory."""
    if isinstance(of_tables, PortableKernels):
        return of_tables
    try:
        return comm.collectively(lambda: _load_cuda(comm.devices, announce))
    except SharedError as error:
        raise SharedError(f"the cuda kernels are not available: {error}. {_OR_PORTABLE}") from error


def check_suit(kernels: str, gpus: bool, table_device: str) -> None:
    """Refuses kernels that do not run where the tables are."""
    if kernels == "native" and gpus and table_device != "cpu":
        raise DenseDemoError(
            "they are for the CPU, so they need --device cpu or --table_device cpu"
        )
    if kernels == "cuda" and gpus and table_device == "cpu":
        raise DenseDemoError("they keep the tables on the GPUs, so leave out --table_device cpu")


def _load(name: str, devices: Devices, announce: Callable[[str], None]) -> Kernels:
    """Returns the native or the CUDA kernels, if they suit the devices."""
    check_suit(name, bool(devices.gpus), devices.table_device)
    if name == "cuda":
        return _load_cuda(devices, announce)
    kernels = build.native_for_this_cpu()
    kernels.build(announce)
    return kernels.load()


def _load_cuda(devices: Devices, announce: Callable[[str], None]) -> Kernels:
    if not devices.gpus and not devices.cpu_requested:
        raise DenseDemoError(
            "TensorFlow can use no GPU here; --device cpu runs them on the host, slowly, for checking"
        )
    kernels = build.cuda_for_gpus(devices.gpus) if devices.gpus else build.emulated()
    kernels.build(announce)
    self_check.require(kernels, devices.gpus, announce)
    return kernels.load()
