"""Holds an evaluation's samples in bounded memory, and brings those together that must be sorted together."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from densedemo.arrays import Array
from densedemo.errors import DenseDemoError
from densedemo.runtime import watchdog
from densedemo.runtime.group import ProcessGroup

BLOCK = 1 << 18  # the samples that are read at once
_PART = 1 << 18  # about so many are sorted at once
_BYTES_IN_MEMORY = 1 << 23


class Column:
    """An array that only grows. Beyond a few megabytes it lies in a temporary file, which has no name."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self._length = 0
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._length

    def append(self, values: ArrayLike) -> None:
        array = np.ascontiguousarray(values, self.dtype).ravel()
        data = array.view(np.uint8).data
        try:
            self._file.seek(self._length * self.dtype.itemsize)
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise DenseDemoError(
                f"cannot keep an evaluation's samples in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room."
            ) from error
        self._length += len(array)

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self._length)
        self._file.seek(start * self.dtype.itemsize)
        return np.frombuffer(
            self._file.read(max(stop - start, 0) * self.dtype.itemsize), self.dtype
        )


def sum_over(comm: ProcessGroup, values: ArrayLike) -> Array:
    """Returns the sum of all processes' values, in float64. It is a collective."""
    first, *others = comm.gather_arrays(np.asarray(values, np.float64)[np.newaxis])
    return np.asarray(sum(others, first)[0])


def part_count(comm: ProcessGroup, records: int) -> int:
    """Returns into how many parts to divide all processes' records, so that each is small."""
    return comm.process_count * max(1, -(-records // (_PART * comm.process_count)))


def partitioned(
    comm: ProcessGroup, blocks: Iterable[tuple[Array, Array]], dtype: np.dtype, parts: int
) -> Iterator[Array]:
    """Yields all processes' records of each part that falls to this one. Every process must use it up.

    Each block has some records and the number of each one's part. `parts` comes from `part_count`.
    """
    spool, bounds = Column(dtype), []
    for records, numbers in blocks:
        sizes = np.bincount(numbers, minlength=parts)
        bounds.append(len(spool) + np.append(0, np.cumsum(sizes)))
        order = np.argsort(numbers.astype(np.min_scalar_type(parts)), kind="stable")
        spool.append(records.take(order))
    for first in range(0, parts, comm.process_count):
        received: list[Array] = []
        for owner in range(comm.process_count):
            pieces = (spool[ends[first + owner] : ends[first + owner + 1]] for ends in bounds)
            received += comm.gather_arrays(_joined(pieces, dtype), to=owner)
        watchdog.progressed()
        yield _joined(received, dtype)


def _joined(pieces: Iterable[Array], dtype: np.dtype) -> Array:
    """Concatenates records as bytes, which is many times faster than field by field."""
    return np.frombuffer(b"".join(piece.tobytes() for piece in pieces), dtype)
