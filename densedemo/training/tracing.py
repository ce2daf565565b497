"""NVTX ranges, for Nsight Systems."""

import importlib.util
from contextlib import AbstractContextManager, nullcontext

if _HAS_NVTX := importlib.util.find_spec("nvtx") is not None:  # it has no wheel for macOS
    import nvtx


def nvtx_range(name: str) -> AbstractContextManager[None]:
    return nvtx.annotate(name) if _HAS_NVTX else nullcontext()
