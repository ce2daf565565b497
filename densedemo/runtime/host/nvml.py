"""What NVIDIA's driver says of this host's GPUs, whether or not TensorFlow can use them.

The answers come from NVML, the library behind nvidia-smi, which creates no CUDA context.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

import pynvml

T = TypeVar("T")


class Gpu(NamedTuple):
    """One GPU. A fact that the driver does not give for it is None."""

    uuid: str | None
    bus_id: str | None  # such as 00000000:0A:00.0
    capability: tuple[int, int] | None


def gpus() -> list[Gpu]:
    """Returns the GPUs that this process has access to, in the order of the bus."""
    with suppress(pynvml.NVMLError), _initialised():
        return [
            Gpu(
                _try_query(pynvml.nvmlDeviceGetUUID, handle),
                _try_query(lambda gpu: pynvml.nvmlDeviceGetPciInfo(gpu).busId, handle),
                _try_query(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
            )
            for handle in _handles()
        ]
    return []


def least_memory_bytes() -> int:
    """Returns the memory of the smallest GPU, or 0 if the driver does not say."""
    with suppress(pynvml.NVMLError), _initialised():
        return min((pynvml.nvmlDeviceGetMemoryInfo(gpu).total for gpu in _handles()), default=0)
    return 0


def driver_version() -> str:
    """Returns the driver's version, or an empty string without a driver."""
    with suppress(pynvml.NVMLError), _initialised():
        return pynvml.nvmlSystemGetDriverVersion()
    return ""


@contextmanager
def _initialised() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _handles() -> list[object]:
    count = pynvml.nvmlDeviceGetCount()
    handles = [_try_query(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
    return [handle for handle in handles if handle is not None]


def _try_query(query: Callable[..., T], argument: object) -> T | None:
    with suppress(pynvml.NVMLError):
        return query(argument)
    return None
