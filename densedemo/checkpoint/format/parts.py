"""The layout of a checkpoint's binary files: writing them, and decoding one piece of rows."""

import re
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from densedemo.arrays import Array
from densedemo.checkpoint.format import storage
from densedemo.checkpoint.format.manifest import (
    ARRAY_TYPES,
    ARRAYS,
    ArrayInfo,
    Piece,
    TableInfo,
    part_name,
)
from densedemo.errors import DenseDemoError
from densedemo.files import Location


class StoredRows(NamedTuple):
    """Some keys of the table with this number, and what is stored for them."""

    table: int
    keys: Array
    # The values come first, and then the optimizer state. Keys that wait for admission have none.
    matrices: list[Array]
    # The access statistics, as uint32 [keys, 2], if the table has lifetimes.
    stats: Array | None = None

    def select(self, rows: Array) -> "StoredRows":
        """Returns the rows with these indices."""
        matrices = [matrix.take(rows, axis=0) for matrix in self.matrices]
        stats = None if self.stats is None else self.stats[rows]
        return StoredRows(self.table, self.keys[rows], matrices, stats)


def write_parts(
    folder: Location,
    ranks: Sequence[int],
    names: Sequence[str],
    rows: Iterable[tuple[int, StoredRows]],
) -> list[list[Piece]]:
    """Writes a file of rows for each of these workers, and returns the pieces of each file.

    Each item of `rows` comes with its worker's place in `ranks`, in any order. `names` are the tables'.
    """
    pieces: list[list[Piece]] = [[] for _ in ranks]
    with ExitStack() as stack:
        files = [stack.enter_context(storage.new_file(folder / part_name(rank))) for rank in ranks]
        for place, (table, keys, matrices, stats) in rows:
            crc32 = 0
            for array in (keys, *matrices, stats):
                if array is not None:
                    data = _finite_bytes(array, f"table {names[table]!r}")
                    files[place].write(data)
                    crc32 = zlib.crc32(data, crc32)
            bounds = int(keys.min()), int(keys.max())
            pieces[place].append(Piece(table, len(keys), *bounds, crc32, waiting=not matrices))
    return pieces


def decode_piece(data: bytes, piece: Piece, table: TableInfo) -> StoredRows:
    """Returns the rows in a piece's bytes, as read-only views of them."""
    count = piece.rows
    keys = np.frombuffer(data, "<i8", count)
    rest = np.frombuffer(data, "<f4", offset=keys.nbytes)
    matrices = []
    if not piece.waiting:
        for width in table.widths:
            matrices.append(rest[: count * width].reshape(count, width))
            rest = rest[count * width :]
    stats = rest.view("<u4").reshape(count, 2) if table.lifetimes else None
    return StoredRows(piece.table, keys, matrices, stats)


def write_arrays(folder: Location, arrays: Iterable[tuple[str, Array]]) -> list[ArrayInfo]:
    """Writes the file of named arrays, one at a time, and returns their entries for the manifest."""
    written = []
    with storage.new_file(folder / ARRAYS) as file:
        for name, array in arrays:
            # bfloat16 is no NumPy type, and float32 holds it exactly.
            plain = array if re.match(ARRAY_TYPES, array.dtype.name) else array.astype(np.float32)
            data = _finite_bytes(plain, name)
            file.write(data)
            written.append(ArrayInfo(name, plain.dtype.name, [*plain.shape], zlib.crc32(data)))
    return written


def _finite_bytes(array: Array, name: str) -> memoryview:
    """Returns an array's little-endian bytes, and refuses values that are not finite."""
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise DenseDemoError(
            f"{name} has values that are not finite, so no checkpoint was written; earlier ones "
            "are whole. Lower the learning rate."
        )
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel().view(np.uint8).data
