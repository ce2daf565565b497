"""A level is some rows of one table, with a hash index that gives each key's *place*.

A place is 0 for a key that the level lacks, `GONE` for one that it has removed, and otherwise 1 + the
number of the key's row.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from densedemo.arrays import Array
from densedemo.errors import DenseDemoError
from densedemo.serving.external import library
from densedemo.serving.manifest import TableLayout

GONE = -1
_SLOT_BYTES = 16  # a key and its place
_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Level:
    """One level.

    Attributes:
        slots: `[count, 2]`. A fixed table needs none, since its keys count from `first_key`.
        rows: bytes `[count, row_bytes]`. A level that was merged has none: its rows stay in its `sources`,
            and its places are 1 + their addresses.
    """

    slots: Array
    rows: Array | None
    first_key: int = 0
    sources: tuple[Array, ...] = ()

    def words(self) -> Array:
        """Returns the struct `Level` of the op."""
        rows: tuple[int, ...] = 0, np.iinfo(np.int64).max, 1
        if self.rows is not None:
            rows = self.rows.ctypes.data, *self.rows.shape
        return np.array([self.slots.ctypes.data, len(self.slots), *rows, self.first_key], np.int64)

    def places_of(self, keys: Array) -> Array:
        keys, places = np.ascontiguousarray(keys, np.int64), np.empty(len(keys), np.int64)
        library.functions().dd_find_places(self.words(), keys, places, len(keys))
        return places

    def insert(self, keys: Array, places: Array) -> None:
        """A key that has a place already keeps it."""
        keys, places = (np.ascontiguousarray(array, np.int64) for array in (keys, places))
        library.functions().dd_insert_places(self.words(), keys, places, len(keys))

    def entries(self, among: slice = slice(None)) -> tuple[Array, Array]:
        """Returns the keys and the places in these slots."""
        slots = self.slots[among]
        keys, places = slots[slots[:, 1] != 0].T
        return keys, places


def merged(newer: Level, older: Level) -> Level:
    """Returns one level for two. It copies no row, and lets go of the files whose rows are all replaced."""
    (keys, places), (older_keys, older_places) = map(_with_addresses, (newer, older))
    stays = newer.places_of(older_keys) == 0
    keys, places = np.append(keys, older_keys[stays]), np.append(places, older_places[stays])
    addresses = np.sort(places) - 1

    def is_used(rows: Array) -> bool:
        first, end = np.searchsorted(addresses, [rows.ctypes.data, rows.ctypes.data + rows.nbytes])
        return bool(first < end)

    sources = [rows for each in (newer, older) for rows in (each.rows, *each.sources)]
    used = tuple(rows for rows in sources if rows is not None and is_used(rows))
    level = Level(np.zeros((_slots_for(len(keys)), 2), np.int64), None, sources=used)
    level.insert(keys, places)
    return level


def _with_addresses(level: Level) -> tuple[Array, Array]:
    keys, places = level.entries()
    if level.rows is None:
        return keys, places
    addresses = level.rows.ctypes.data + (places - 1) * level.rows.shape[1]
    return keys, np.where(places == GONE, GONE, addresses + 1)


def _slots_for(keys: int) -> int:
    return keys + keys // 2 + 1


class FilePlan:
    """Lays tables out in a new file, one after another."""

    def __init__(self) -> None:
        self.layouts: list[TableLayout] = []
        self._size = _ALIGNMENT  # An empty file cannot be mapped.

    def add(self, rows: int, row_bytes: int, gone: int = 0, first_key: int | None = None) -> None:
        """A table with a `first_key` has a row for each key from it on, and needs no index."""
        slots = _slots_for(rows + gone) if first_key is None and rows + gone else 0
        offsets = []
        for size in (rows * row_bytes, slots * _SLOT_BYTES):
            offsets.append(self._size)
            self._size += size + -size % _ALIGNMENT
        self.layouts.append(
            TableLayout(rows, row_bytes, offsets[0], slots, offsets[1], first_key or 0)
        )

    def create(self, path: Path) -> list[Level]:
        """Makes the file, and returns its levels for writing."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "x+b") as file:
            # A disk that fills up under a mapping would end the process without a word.
            os.posix_fallocate(file.fileno(), 0, self._size)
            return _levels_in(mmap.mmap(file.fileno(), 0), self.layouts)


def map_levels(path: Path, layouts: Sequence[TableLayout]) -> list[Level]:
    """Maps a file for reading. All processes that do so share its pages, and it may then be removed."""
    memory = _mapped(path)
    try:
        return _levels_in(memory, layouts)
    except ValueError as error:
        raise DenseDemoError(f"{path.name} does not fit its manifest ({error})") from error


def _mapped(path: Path) -> memoryview:
    """Python's own mapping would keep the file open, and a server may have thousands of updates."""
    libc, pointer, size_t = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.restype = pointer
    with open(path, "rb") as file:
        size = size_t(os.fstat(file.fileno()).st_size)
        address = pointer(
            libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), size_t(0))
        )
    if not address.value or address.value == pointer(-1).value:
        raise DenseDemoError(f"{path.name} cannot be mapped ({os.strerror(ctypes.get_errno())})")
    libc.madvise(address, size, mmap.MADV_RANDOM)
    memory = (ctypes.c_ubyte * size.value).from_address(address.value)
    weakref.finalize(memory, libc.munmap, address, size).atexit = False
    return memoryview(memory).toreadonly()


def _levels_in(memory: mmap.mmap | memoryview, layouts: Sequence[TableLayout]) -> list[Level]:
    return [
        Level(
            np.frombuffer(memory, np.int64, 2 * t.slots, t.slots_offset).reshape(t.slots, 2),
            np.frombuffer(memory, np.uint8, t.rows * t.row_bytes, t.rows_offset).reshape(
                t.rows, t.row_bytes
            ),
            t.first_key,
        )
        for t in layouts
    ]
