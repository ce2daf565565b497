"""Writes and reads the binary files of a checkpoint, one piece in memory at a time."""

import re
import zlib
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from densedemo.checkpoint.format.manifest import (
    ARRAY_TYPES,
    ARRAYS,
    ArrayInfo,
    DamagedError,
    Manifest,
    Piece,
    part_name,
    read_manifest,
    unreadable,
)
from densedemo.errors import DenseDemoError
from densedemo.files import sync, writing

TableRows = tuple[int, np.ndarray, list[np.ndarray]]  # a table's number, keys, and matrices


def write_part(
    folder: Path, rank: int, names: Sequence[str], rows: Iterable[TableRows]
) -> list[Piece]:
    pieces = []
    with _durable_file(folder / part_name(rank)) as file:
        for table, keys, matrices in rows:
            crc = 0
            for array in (keys, *matrices):
                file.write(data := _finite_bytes(array, f"table {names[table]!r}"))
                crc = zlib.crc32(data, crc)
            pieces.append(Piece(table, len(keys), int(keys.min()), int(keys.max()), crc))
    return pieces


def write_arrays(folder: Path, arrays: Iterable[tuple[str, np.ndarray]]) -> list[ArrayInfo]:
    written = []
    with _durable_file(folder / ARRAYS) as file:
        for name, array in arrays:
            # bfloat16 is no NumPy type, and float32 holds it exactly.
            plain = array if re.match(ARRAY_TYPES, array.dtype.name) else array.astype(np.float32)
            file.write(data := _finite_bytes(plain, name))
            written.append(ArrayInfo(name, plain.dtype.name, [*plain.shape], zlib.crc32(data)))
    return written


@contextmanager
def _durable_file(path: Path) -> Iterator[BinaryIO]:
    with writing(path):
        with open(path, "wb") as file:
            yield file
        sync(path)


def _finite_bytes(array: np.ndarray, name: str) -> memoryview:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise DenseDemoError(
            f"{name} has values that are not finite, so no checkpoint was written; earlier ones "
            "are whole. Lower the learning rate."
        )
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel().view(np.uint8).data


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose manifest is sound. Each piece is checked as it is read."""

    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        return cls(path, read_manifest(path))

    def arrays(self, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
        """Those whose names start with `prefix`, which is cut off."""
        offset = 0
        for info in self.manifest.arrays:
            if info.name.startswith(prefix):
                data = self._read(ARRAYS, offset, info.bytes, info.crc32)
                array = np.frombuffer(data, np.dtype(info.dtype).newbyteorder("<"))
                yield info.name.removeprefix(prefix), array.reshape(info.shape)
            offset += info.bytes

    def rows(
        self, parts: Iterable[int] | None = None, only: Container[int] | None = None
    ) -> Iterator[TableRows]:
        """The pieces in these workers' files (default: all), of all tables or only some."""
        for rank in range(len(self.manifest.parts)) if parts is None else parts:
            offset = 0
            for piece in self.manifest.parts[rank]:
                table, count = self.manifest.tables[piece.table], piece.rows
                if only is None or piece.table in only:
                    data = self._read(part_name(rank), offset, count * table.row_bytes, piece.crc32)
                    floats = np.frombuffer(data, "<f4", offset=8 * count)
                    flat = np.split(floats, np.cumsum(table.widths[:-1], dtype=np.int64) * count)
                    matrices = [
                        m.reshape(count, w) for m, w in zip(flat, table.widths, strict=True)
                    ]
                    yield piece.table, np.frombuffer(data, "<i8", count), matrices
                offset += count * table.row_bytes

    def verify(self, index: int = 0, count: int = 1) -> None:
        """Reads one of `count` equal shares of the files."""
        for _ in self.arrays() if index == 0 else ():
            pass
        for _ in self.rows(range(index, len(self.manifest.parts), count)):
            pass

    def _read(self, name: str, offset: int, length: int, crc32: int) -> bytes:
        try:
            with open(self.path / name, "rb") as file:
                file.seek(offset)
                data = file.read(length)
        except OSError as error:
            raise unreadable(self.path / name, error) from error
        if len(data) != length or zlib.crc32(data) != crc32:
            where = f"bytes {offset:,} to {offset + length:,}"
            raise DamagedError(self.path / name, f"fails its checksum in {where}")
        return data
