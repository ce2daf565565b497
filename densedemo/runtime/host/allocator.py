"""Chooses the memory allocator, which matters because every step frees and allocates large buffers."""

import ctypes
import ctypes.util
import os
import platform
import sys

from densedemo.errors import DenseDemoError

# Each allocator's library, and the Debian package that has it.
_LIBRARIES = {
    "jemalloc": ("jemalloc", "libjemalloc2"),
    "tcmalloc": ("tcmalloc_minimal", "libtcmalloc-minimal4"),
}
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def is_missing(name: str) -> bool:
    """Returns whether this allocator needs a library that is not installed."""
    return name in _LIBRARIES and not ctypes.util.find_library(_LIBRARIES[name][0])


def use_allocator(name: str = "auto") -> str:
    """Sets an allocator up, and returns the name of the one in use.

    To load jemalloc or tcmalloc, it starts the process again. What the user has preloaded or tuned stays.
    """
    preloaded = os.environ.get("LD_PRELOAD", "")
    if "malloc" in preloaded:
        return next((known for known in _LIBRARIES if known in preloaded), preloaded)
    if name in _LIBRARIES:
        library, package = _LIBRARIES[name]
        if not (file := ctypes.util.find_library(library)):
            raise DenseDemoError(
                f"{name} is not installed. Install it (Debian: {package}), or leave out --allocator."
            )
        os.environ["LD_PRELOAD"] = f"{file} {preloaded}".strip()
        # This has jemalloc keep freed memory.
        os.environ.setdefault("MALLOC_CONF", "dirty_decay_ms:-1,oversize_threshold:0")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    tuned_by_user = any(key.startswith(("MALLOC_", "GLIBC_TUNABLES")) for key in os.environ)
    if name == "system" or tuned_by_user or platform.libc_ver()[0] != "glibc":
        return "system"
    # By default glibc hands large buffers back, and every step faults their pages in afresh.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_ARENA_MAX, 1)  # The other arenas cannot hold a buffer over 64 MB.
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    return "glibc, keeping freed memory"


def release_free_memory() -> None:
    """Hands the freed memory in the middle of glibc's heaps back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
