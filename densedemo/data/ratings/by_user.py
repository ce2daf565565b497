"""Brings each user's events together through temporary files, so that memory follows the users alone."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

_SORTED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class EventsByUser:
    users: np.ndarray  # distinct and ascending
    file: IO[bytes]
    dtype: np.dtype
    sizes: list[int]

    def groups(self) -> Iterator[np.ndarray]:
        """All events of some consecutive users at a time, in the order in which they came."""
        self.file.seek(0)
        return (_read(self.file, size, self.dtype) for size in self.sizes)


@contextmanager
def by_user(events: Iterable[np.ndarray], dtype: np.dtype, output: str) -> Iterator[EventsByUser]:
    """Events are records with a field "user". The files lie beside `output`."""
    folder = Path(output).expanduser().resolve().parent
    with tempfile.TemporaryFile(dir=folder) as raw, tempfile.TemporaryFile(dir=folder) as grouped:
        users = counts = np.zeros(0, np.int64)
        for some in events:
            raw.write(some.tobytes())
            users, places = np.unique(np.concatenate([users, some["user"]]), return_inverse=True)
            counts = np.bincount(places, np.concatenate([counts, np.ones(len(some))])).astype(
                np.int64
            )
        group_of_user = (np.cumsum(counts) - counts) // _SORTED_AT_ONCE
        sizes = np.bincount(group_of_user, counts).astype(np.int64)
        next_place = np.cumsum(sizes) - sizes
        raw.seek(0)
        while len(some := _read(raw, _SORTED_AT_ONCE, dtype)):
            groups = group_of_user[np.searchsorted(users, some["user"])]
            order = np.argsort(groups, kind="stable")
            numbers, starts = np.unique(groups[order], return_index=True)
            for number, part in zip(numbers, np.split(some[order], starts[1:]), strict=True):
                grouped.seek(next_place[number] * dtype.itemsize)
                grouped.write(part.tobytes())
                next_place[number] += len(part)
        yield EventsByUser(users, grouped, dtype, [size for size in sizes.tolist() if size])


def _read(file: IO[bytes], count: int, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(file.read(count * dtype.itemsize), dtype)
