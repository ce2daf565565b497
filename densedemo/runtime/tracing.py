"""Marks ranges of time with NVTX, for Nsight Systems to show."""

import importlib.util
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

if _HAS_NVTX := importlib.util.find_spec("nvtx") is not None:  # It has no wheel for macOS.
    import nvtx


def profiler_is_attached() -> bool:
    return bool(os.environ.get("NVTX_INJECTION64_PATH"))


def nvtx_range(name: str) -> AbstractContextManager[None]:
    """Returns a block that shows as a range of this name."""
    return nvtx.annotate(name) if _HAS_NVTX else nullcontext()


def open_nvtx_range(name: str) -> Callable[[], None]:
    """Starts a range, and returns the function that ends it. Any thread may call that."""
    if not _HAS_NVTX:
        return lambda: None
    handle = nvtx.start_range(name)
    return lambda: nvtx.end_range(handle)
