"""Brings each user's events together through temporary files, so that memory follows the users alone."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np

from densedemo.arrays import Array
from densedemo.files import scratch_for

_SORTED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class EventsByUser:
    """Events in a temporary file, in groups of consecutive users that each fit in memory."""

    users: Array  # distinct and ascending
    catalog: Array  # the first event of each item, in the order of the items
    groups: Callable[[], Iterator[Array]]  # yields each group's events, in the order they came in


@contextmanager
def by_user(events: Iterable[Array], dtype: np.dtype, output: str) -> Iterator[EventsByUser]:
    """Yields the events grouped by user. They are records with the fields "user" and "item".

    The temporary files lie beside `output`.
    """
    with (
        scratch_for(output) as folder,
        tempfile.TemporaryFile(dir=folder) as raw,
        tempfile.TemporaryFile(dir=folder) as grouped,
    ):
        users = counts = np.zeros(0, np.int64)
        catalog = np.zeros(0, dtype)
        for part in events:
            raw.write(part.tobytes())
            firsts = part[np.unique(part["item"], return_index=True)[1]]
            known = np.concatenate([catalog, firsts])
            catalog = known[np.unique(known["item"], return_index=True)[1]]
            users, places = np.unique(np.concatenate([users, part["user"]]), return_inverse=True)
            weights = np.concatenate([counts, np.ones(len(part))])
            counts = np.bincount(places, weights).astype(np.int64)
        group_of_user = (np.cumsum(counts) - counts) // _SORTED_AT_ONCE
        sizes = np.bincount(group_of_user, counts).astype(np.int64)
        next_place = np.cumsum(sizes) - sizes
        raw.seek(0)
        while len(block := _read(raw, _SORTED_AT_ONCE, dtype)):
            groups = group_of_user[np.searchsorted(users, block["user"])]
            order = np.argsort(groups, kind="stable")
            numbers, starts = np.unique(groups[order], return_index=True)
            for number, part in zip(numbers, np.split(block[order], starts[1:]), strict=True):
                grouped.seek(next_place[number] * dtype.itemsize)
                grouped.write(part.tobytes())
                next_place[number] += len(part)

        def read_groups() -> Iterator[Array]:
            grouped.seek(0)
            return (_read(grouped, size, dtype) for size in sizes.tolist() if size)

        yield EventsByUser(users, catalog, read_groups)


def _read(file: IO[bytes], count: int, dtype: np.dtype) -> Array:
    return np.frombuffer(file.read(count * dtype.itemsize), dtype)
