"""Reads a file that another program may cut short or overwrite at any moment.

Consecutive bytes are read by a system call, which fails cleanly. A call for each row of a shuffled batch
would be ten times too slow, so scattered rows come from a memory map. But a process that touches a map
beyond its file's end is killed by SIGBUS, and no check beforehand can rule that out. So this process
never touches the map: `writev` has the kernel copy the rows into a pipe, a thousand at a call, and
returns an error for a page that is gone.
"""

import ctypes
import errno
import functools
import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np

from densedemo.arrays import Array

_MOST_RANGES_OF_A_CALL = 1024  # IOV_MAX


class FileBytes:
    """An open file, which threads may share. Reads raise EOFError where it has become too short.

    Attributes:
        version: the `current_version` at which the file was last known to hold the right samples.
    """

    def __init__(self, path: str) -> None:
        self.file = open(path, "rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)  # once no thread reads it any more
        self.version = self.current_version()

    def current_version(self) -> tuple[int, ...]:
        """Returns a value that changes when the file is written to, and differs between files."""
        status = os.fstat(self.file.fileno())
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def read(self, start: int, length: int) -> Array:
        """Returns consecutive bytes."""
        data, done = np.empty(length, np.uint8), 0
        while done < length:
            if not (count := os.preadv(self.file.fileno(), [data[done:].data], start + done)):
                raise EOFError
            done += count
        return data

    def read_ranges(self, starts: Array, lengths: Array) -> Array:
        """Returns the bytes of one or more ranges, one range after another."""
        mapped, ends = self._map, np.cumsum(lengths)
        if starts.min() < 0 or (starts + lengths).max() > len(mapped):
            raise EOFError
        ranges = np.empty((len(starts), 2), np.intp)  # C's struct iovec: an address and a length
        ranges[:, 0], ranges[:, 1] = starts + mapped.ctypes.data, lengths
        data, done, address = np.empty(ends[-1], np.uint8), 0, ranges.ctypes.data
        outlet, inlet = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            while done < len(data):
                # The pipe may have filled up in the middle of a range.
                first = int(ends.searchsorted(done, "right"))
                left = ends[first] - done
                ranges[first] = ranges[first, 0] + ranges[first, 1] - left, left
                count = min(len(ranges) - first, _MOST_RANGES_OF_A_CALL)
                copied = _writev()(inlet, address + first * ranges.strides[0], count)
                if copied < 0:
                    code = ctypes.get_errno()
                    raise EOFError if code == errno.EFAULT else OSError(code, os.strerror(code))
                end = done + copied
                while done < end:
                    done += os.readv(outlet, [data[done:end].data])
        finally:
            os.close(outlet)
            os.close(inlet)
        return data

    @functools.cached_property
    def _map(self) -> Array:
        try:
            return np.frombuffer(mmap.mmap(self.file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
        except ValueError as error:  # the file is empty
            raise EOFError from error


@functools.cache
def _writev() -> Callable[[int, int, int], int]:
    """Returns C's `writev`. That of `os` needs an object for each range, which costs more than the copy."""
    arguments = ctypes.c_int, ctypes.c_void_p, ctypes.c_int
    prototype = ctypes.CFUNCTYPE(ctypes.c_ssize_t, *arguments, use_errno=True)
    return prototype(("writev", ctypes.CDLL(None)))
