"""Reads one table's keys and vectors, in pieces, from a NumPy file, a Parquet file or a SOK dump."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.lib import format as npy

from densedemo.arrays import Array
from densedemo.checkpoint.format import sok_dump
from densedemo.errors import DenseDemoError

KEY, ID = "key", "id"  # what vectors go by, whatever the kind of file calls them
# Each piece has the name of the column that the vectors go by, those keys or ids, and the vectors.
# Any optimizer state follows the vectors.
Vectors = Iterator[tuple[str, Array, list[Array]]]
_PIECE_FLOATS = 1 << 21
_UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, pa.ArrowException)


def read_vectors(
    path: Path, table: str, width: int, slots: Sequence[sok_dump.Slot] = (), usual: str = KEY
) -> Vectors:
    """Yields a file's vectors as finite float32 values of this width, whatever its kind and types.

    No piece is empty. Keys are integers, and ids are integers or text. `slots` are those to read of a dump.
    `usual` says what to go by in a file that has both.
    """
    piece_rows = max(1, _PIECE_FLOATS // width)
    try:
        for column, keys, matrices in _open(path, table, piece_rows, slots, usual):
            values = matrices[0]
            if keys.ndim != 1 or keys.dtype.kind not in ("iu" if column == KEY else "iuUO"):
                what = "keys" if column == KEY else "ids"
                raise ValueError(
                    f"its {what} are {keys.dtype} {keys.shape}, not a list of integers"
                )
            if values.shape != (len(keys), width) or values.dtype.kind not in "iuf":
                raise ValueError(
                    f"it has {values.dtype} values of shape {values.shape} for {len(keys):,} keys, "
                    f"and the table's width is {width}"
                )
            with np.errstate(over="ignore"):
                floats = [matrix.astype(np.float32) for matrix in matrices]
            for i, matrix in enumerate(floats):
                if not (finite := np.isfinite(matrix).all(axis=1)).all():
                    what = "optimizer state" if i else "vector"
                    raise ValueError(f"the {what} of {column} {keys[~finite][0]} is not finite")
            if len(keys):
                yield column, keys, floats
    except _UNREADABLE as error:
        reason = getattr(error, "strerror", None) or error
        raise DenseDemoError(f"cannot fill table {table!r} from {path}: {reason}.") from error


def _open(
    path: Path, table: str, piece_rows: int, slots: Sequence[sok_dump.Slot], usual: str
) -> Vectors:
    """Returns the unchecked pieces of a file, whose kind it tells from the first bytes."""
    if prefix := sok_dump.prefix_of(path, table):
        return ((KEY, *piece) for piece in sok_dump.read(prefix, piece_rows, slots))
    with open(path, "rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return _from_parquet(path, piece_rows, usual)
    if magic.startswith(b"PK"):
        return _from_npz(path, table, piece_rows, usual)
    if npy.MAGIC_PREFIX.startswith(magic):
        raise ValueError("an .npy file has no keys. Use numpy.savez(file, keys=..., values=...)")
    raise ValueError("it is no .npz file, Parquet file or SOK dump")


def _from_npz(path: Path, table: str, piece_rows: int, usual: str) -> Vectors:
    with zipfile.ZipFile(path) as archive, ExitStack() as stack:
        members = archive.namelist()
        # --final_weights puts the table's name before its arrays' names.
        prefix = f"{table}/" if f"{table}/keys.npy" in members else ""
        has_ids, has_keys = (f"{prefix}{name}s.npy" in members for name in (ID, KEY))
        column = ID if has_ids and (usual == ID or not has_keys) else KEY
        names = [f"{prefix}{column}s.npy", f"{prefix}values.npy"]
        if not set(names) <= set(members):
            listing = ", ".join(name.removesuffix(".npy") for name in members)
            raise ValueError(f"it needs the arrays keys (or ids) and values, and has {listing}")
        members_read = [
            _read_npy(
                stack.enter_context(archive.open(name)), archive.getinfo(name).file_size, piece_rows
            )
            for name in names
        ]
        (count, keys), (rows, values) = members_read
        if count != rows:
            raise ValueError(f"it has {count:,} keys and {rows:,} vectors")
        yield from ((column, some, [vectors]) for some, vectors in zip(keys, values, strict=True))


def _read_npy(file: IO[bytes], size: int, piece_rows: int) -> tuple[int, Iterator[Array]]:
    """Returns the length of an .npy array of `size` bytes, and its rows in pieces of `piece_rows`."""
    version_1 = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if version_1 else npy.read_array_header_2_0
    shape, by_columns, dtype = read_header(file)
    row_bytes = dtype.itemsize * int(np.prod(shape[1:], dtype=object))
    if dtype.hasobject or not shape or shape[0] * row_bytes > size:
        raise ValueError(f"it claims an array of {dtype} {shape}, which it cannot hold as numbers")
    starts = range(0, shape[0], piece_rows)
    if by_columns:
        whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
        return shape[0], (whole[start : start + piece_rows] for start in starts)
    pieces = (np.frombuffer(file.read(piece_rows * row_bytes), dtype) for _ in starts)
    return shape[0], (piece.reshape(-1, *shape[1:]) for piece in pieces)


def _from_parquet(path: Path, piece_rows: int, usual: str) -> Vectors:
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        key, vector = _columns_of(file.schema_arrow, usual)
        for batch in file.iter_batches(piece_rows, columns=[key, vector]):
            keys, vectors = batch[key], batch[vector]
            if keys.null_count or vectors.null_count:
                raise ValueError("a key or a vector is missing")
            if len(pc.unique(pc.list_value_length(vectors))) > 1:
                raise ValueError("its vectors differ in length")
            values = vectors.flatten().to_numpy(zero_copy_only=False)
            yield key, keys.to_numpy(zero_copy_only=False), [values.reshape(len(keys), -1)]


def _columns_of(schema: pa.Schema, first: str) -> tuple[str, str]:
    """Returns the names of a Parquet file's column of keys or ids, and of its column of vectors.

    The usual names win. Otherwise only one column may have a suitable type; pandas's index comes last.
    """
    lists = [field.name for field in schema if hasattr(field.type, "value_field")]
    integers = [field.name for field in schema if pa.types.is_integer(field.type)]
    texts = [field.name for field in schema if _is_text(field.type)]
    usual = [
        name for name in (first, KEY, ID) if name in integers or (name == ID and name in texts)
    ]
    not_index = [name for name in integers if not name.startswith("__index_level_")]
    keys = usual[:1] or not_index or texts or integers
    vectors = ["vector"] if "vector" in lists else lists
    if len(keys) != 1 or len(vectors) != 1:
        raise ValueError(
            "it needs a column `key` of integers (or `id`) and a column `vector` of lists, and has "
            + ", ".join(f"{field.name} ({field.type})" for field in schema)
        )
    return keys[0], vectors[0]


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))
