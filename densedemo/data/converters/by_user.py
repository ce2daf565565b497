"""Brings each user's events together through temporary files, so that memory follows the users alone."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np

from densedemo.arrays import Array
from densedemo.data.samples import Samples, concatenate
from densedemo.files import scratch_for

_SORTED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class EventsByUser:
    """Events in a temporary file, in groups of consecutive users that each fit in memory."""

    users: Array  # distinct and ascending
    catalog: Array  # the first event of each item, in the order of the items
    groups: Callable[[], Iterator[Array]]  # yields each group's events, in the order they came in


class FirstOfEach:
    """Keeps the first of all rows with the same number in one column, in a time that grows as they do.

    Of the column `summed`, it keeps those rows' sum instead.
    """

    def __init__(self, column: str, summed: str | None = None) -> None:
        self._column, self._summed = column, summed
        self._parts: list[Samples] = []
        self._settled = self._waiting = 0  # the rows of the first part, and of the others

    def add(self, rows: Samples) -> None:
        self._parts.append(self._firsts(rows))
        self._waiting += len(self._parts[-1][self._column])
        if self._waiting > self._settled:
            self.result()

    def result(self) -> Samples:
        """Returns the rows that are kept, in the order of their numbers. Some must have been added."""
        self._parts = [self._firsts(concatenate(self._parts))]
        self._settled, self._waiting = len(self._parts[0][self._column]), 0
        return self._parts[0]

    def _firsts(self, rows: Samples) -> Samples:
        _, firsts, places = np.unique(rows[self._column], return_index=True, return_inverse=True)
        kept = {name: column.take(firsts) for name, column in rows.items()}
        if self._summed:
            kept[self._summed] = np.bincount(places, rows[self._summed]).astype(np.int64)
        return kept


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
        of_user, of_item = FirstOfEach("user", summed="count"), FirstOfEach("item")
        for part in events:
            raw.write(part.tobytes())
            of_user.add({"user": part["user"], "count": np.ones(len(part), np.int64)})
            of_item.add({"item": part["item"], "event": part})
        (users, counts), catalog = of_user.result().values(), of_item.result()["event"]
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
