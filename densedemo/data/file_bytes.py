"""Reads a file that another program may cut short or overwrite at any moment.

Consecutive bytes are read by a system call, which fails cleanly. Scattered rows are fast enough only
through a memory map, and touching one beyond its file's end raises SIGBUS. No check beforehand can
rule that out, so a handler puts zeros in the map's place, and the read then fails.
"""

import ctypes
import functools
import math
import mmap
import os
import signal
import threading
import weakref

import numpy as np

_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_earlier_handler = ctypes.create_string_buffer(512)  # room for C's struct sigaction
_gathering: dict[int, "FileBytes"] = {}  # by thread
_mapping = threading.Lock()


class FileBytes:
    """An open file, which threads may share. Reads raise EOFError where it has become too short."""

    def __init__(self, path: str) -> None:
        self.file = open(path, "rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)  # once no thread reads it any more
        self.version = self.current_version()
        self._map: np.ndarray | None = None
        self._lost = False

    def current_version(self) -> tuple[int, ...]:
        """Changes when the file is written to, and differs between files."""
        status = os.fstat(self.file.fileno())
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def read(self, start: int, length: int) -> np.ndarray:
        data, done = np.empty(length, np.uint8), 0
        while done < length:
            if not (count := os.preadv(self.file.fileno(), [data[done:].data], start + done)):
                raise EOFError
            done += count
        return data

    def gather(
        self, start: int, shape: tuple[int, ...], dtype: np.dtype, rows: np.ndarray
    ) -> np.ndarray:
        """A copy of these rows of the array that begins at byte `start`."""
        mapped = self._mapped()
        if len(mapped) < start + math.prod(shape) * dtype.itemsize:
            raise EOFError
        array = np.ndarray(shape, dtype, mapped, start)
        _gathering[threading.get_ident()] = self
        try:
            selected = array[rows]
        finally:
            del _gathering[threading.get_ident()]
        if self._lost:
            raise EOFError
        return selected

    def replace_map_with_zeros(self) -> None:
        self._lost, mapped = True, self._mapped()
        flags = _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        _libc.mmap(mapped.ctypes.data, len(mapped), mmap.PROT_READ, flags, -1, 0)

    def _mapped(self) -> np.ndarray:
        with _mapping:
            if self._map is None:
                _handle_bus_errors()
                try:
                    mapped = mmap.mmap(self.file.fileno(), 0, prot=mmap.PROT_READ)
                except ValueError as error:  # the file is empty
                    raise EOFError from error
                self._map = np.frombuffer(mapped, np.uint8)
            return self._map


def _on_bus_error(number: int) -> None:
    """Runs in the thread that touched the map, which then tries again."""
    if file := _gathering.get(threading.get_ident()):
        file.replace_map_with_zeros()
    else:
        _libc.sigaction(number, _earlier_handler, None)
        signal.raise_signal(number)


@functools.cache
def _handle_bus_errors() -> object:
    """Through C, as `signal.signal` would run the handler too late. The cache keeps it alive."""
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(_on_bus_error)
    _libc.sigaction(signal.SIGBUS, None, _earlier_handler)
    _libc.signal(signal.SIGBUS, handler)
    return handler
