"""Reads data files: ours through a memory map, the tutorial's pickles whole."""

import mmap
import pickle
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from densedemo.data import pickled
from densedemo.data.header import BLOCK_BYTES, MAGIC, VERSION, ShardInfo, damaged, read_header
from densedemo.data.samples import Bags, Samples, slices
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError

_RESIDENT_BYTES = 1 << 25
Rows = slice | np.ndarray  # consecutive rows, or the numbers of single rows


class DataFile(ABC):
    path: str
    format: str
    samples: int
    schema: Schema
    shard: ShardInfo | None = None
    content_id: str  # changes when the samples do

    @abstractmethod
    def read(self, rows: Rows) -> Samples:
        """A copy of these samples. A slice must have both ends, within the file."""

    def read_with_ids(self, rows: Rows) -> Samples:
        """`read`, and the id column if there is one."""
        return self.read(rows)

    def chunks(self, start: int, stop: int) -> Iterator[Samples]:
        """These samples with their ids, a few megabytes at a time."""
        return map(self.read_with_ids, slices(start, stop, self.schema.samples_per_chunk()))

    def scan(self, progress: Callable[[int], object]) -> dict[str, Any]:
        """Reads the whole file, which checks it, and returns statistics of its keys and labels."""
        extremes, positives = [], 0
        for chunk in self.chunks(0, self.samples):
            for keys in (chunk["keys"], *(chunk[name].keys for name in self.schema.list_names)):
                extremes += [int(keys.min()), int(keys.max())] if keys.size else []
            positives += int(np.count_nonzero(chunk.get("labels", 0)))
            progress(len(chunk["keys"]))
        return {
            "smallest_key": min(extremes, default=None),
            "largest_key": max(extremes, default=None),
            "positives": positives if self.schema.labels else None,
        }

    def close(self) -> None:  # noqa: B027
        """Lets go of the file until it is read again."""


def open_data_file(path: str) -> DataFile:
    try:
        with open(path, "rb") as file:
            start = file.read(len(MAGIC))
            file.seek(0)
            if not start:
                raise DenseDemoError(f"{path} is empty. Copy or generate it again.")
            if MAGIC.startswith(start):
                return MappedFile(path, file)
            if start.startswith(pickle.PROTO):
                return PickledFile(path, file)
    except FileNotFoundError as error:
        raise DenseDemoError(
            f"{path} does not exist. Check the name, or make a data file with "
            "`densedemo gen-data` or `densedemo convert`."
        ) from error
    except OSError as error:
        raise _unreadable(path, error) from error
    raise DenseDemoError(
        f"{path} is not a densedemo data file, or its start is corrupt. Text and Parquet files "
        "go through `densedemo convert` first."
    )


def _unreadable(path: str, error: OSError) -> DenseDemoError:
    return DenseDemoError(f"cannot read {path}: {error.strerror}. Name a readable data file.")


class MappedFile(DataFile):
    """Checks each block against its checksum the first time that it is read."""

    format = f"densedemo version {VERSION}"

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path = path
        self.header = header = read_header(file, path)
        self.samples, self.schema, self.shard = header.samples, header.schema, header.shard
        self.content_id = f"{header.samples:x}-{header.checksums_crc32:08x}"
        file.seek(header.body_offset + header.body_bytes)
        checksums = file.read(4 * header.blocks)
        if zlib.crc32(checksums) != header.checksums_crc32:
            raise damaged(path, "its table of checksums is damaged")
        self._checksums = np.frombuffer(checksums, "<u4")
        self._checked = np.zeros(header.blocks, bool)
        self._map: mmap.mmap | None = None
        self._resident = 0

    def read(self, rows: Rows) -> Samples:
        samples: Samples = {name: self.array(name, rows) for name in self.schema.columns()}
        return samples | {name: self._bags(name, rows) for name in self.schema.list_names}

    def read_with_ids(self, rows: Rows) -> Samples:
        return self.read(rows) | ({"ids": self._bags("ids", rows)} if self.schema.id_column else {})

    def array(self, name: str, rows: Rows | None = None) -> np.ndarray:
        """A copy of one of the file's arrays, or of some of its rows."""
        info = self.header.arrays[name]
        rows = slice(0, info.shape[0]) if rows is None else rows
        if isinstance(rows, slice):
            starts = np.array([info.offset + rows.start * info.row_bytes])
            length = (rows.stop - rows.start) * info.row_bytes
            self._release_pages(length)
        else:
            starts, length = info.offset + rows * info.row_bytes, info.row_bytes
        if length:  # one byte of each block that a row reaches into
            for skip in (*range(0, length, BLOCK_BYTES), length - 1):
                self._check((starts + skip) // BLOCK_BYTES)
        offset = self.header.body_offset + info.offset
        selected = np.ndarray(info.shape, info.numpy_type, self._mapped(), offset)[rows]
        return selected.copy() if isinstance(rows, slice) else selected

    def scan(self, progress: Callable[[int], object]) -> dict[str, Any]:
        statistics = super().scan(progress)
        self._check(np.arange(self.header.blocks))  # also those of arrays that are no column
        return statistics

    def close(self) -> None:
        self._map = None  # unmapped once no array refers to it

    def _bags(self, name: str, rows: Rows) -> Bags:
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        ends = self.array(f"{name}/ends", rows)
        starts = np.where(numbers > 0, self.array(f"{name}/ends", np.maximum(numbers - 1, 0)), 0)
        lengths = ends - starts
        items, _ = self.schema.ragged_columns()[name]
        total = self.header.arrays[items].shape[0]
        if np.any((starts < 0) | (lengths < 0) | (ends > total)):
            raise damaged(self.path, f"the bounds of {name} are out of order")
        wanted: Rows
        if isinstance(rows, slice) and len(ends):
            wanted = slice(int(starts[0]), int(ends[-1]))
        else:
            wanted = np.repeat(ends - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
        return Bags(self.array(items, wanted), lengths)

    def _check(self, blocks: np.ndarray) -> None:
        for block in np.unique(blocks[~self._checked[blocks]]).tolist():
            start = self.header.body_offset + block * BLOCK_BYTES
            stop = min(start + BLOCK_BYTES, self.header.body_offset + self.header.body_bytes)
            if zlib.crc32(memoryview(self._mapped())[start:stop]) != self._checksums[block]:
                raise damaged(self.path, f"bytes {start:,} to {stop:,} fail their checksum")
            self._checked[block] = True

    def _mapped(self) -> mmap.mmap:
        if self._map is None:
            try:
                with open(self.path, "rb") as file:
                    if read_header(file, self.path) != self.header:
                        raise DenseDemoError(f"{self.path} changed while in use. Start again.")
                    self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                raise _unreadable(self.path, error) from error
        return self._map

    def _release_pages(self, length: int) -> None:
        """Hands pages already read back to the page cache, so that resident memory stays flat."""
        if self._resident > _RESIDENT_BYTES:
            self._mapped().madvise(mmap.MADV_DONTNEED)
            self._resident = 0
        self._resident += length


class PickledFile(DataFile):
    format = "SOK tutorial pickle"

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path = path
        self.schema, self._columns = pickled.load(file, path)
        self.samples = len(self._columns["keys"])
        crcs = (zlib.crc32(column.data) for column in self._columns.values())
        self.content_id = "-".join(f"{crc:08x}" for crc in crcs)

    def read(self, rows: Rows) -> Samples:
        return {name: column[rows].copy() for name, column in self._columns.items()}
