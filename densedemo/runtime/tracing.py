"""NVTX ranges, for Nsight Systems."""

import importlib.util
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

if _HAS_NVTX := importlib.util.find_spec("nvtx") is not None:  # it has no wheel for macOS
    import nvtx


def profiler_is_attached() -> bool:
    return bool(os.environ.get("NVTX_INJECTION64_PATH"))


def nvtx_range(name: str) -> AbstractContextManager[None]:
    return nvtx.annotate(name) if _HAS_NVTX else nullcontext()


def open_nvtx_range(name: str) -> Callable[[], None]:
    """Returns the function that ends the range, which any thread may call."""
    if not _HAS_NVTX:
        return lambda: None
    handle = nvtx.start_range(name)
    return lambda: nvtx.end_range(handle)
