"""Reads data files: ours piece by piece, the tutorial's pickles whole."""

import pickle
import struct
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, TypeVar

import numpy as np

from densedemo.data import pickled
from densedemo.data.file_bytes import FileBytes
from densedemo.data.header import (
    BLOCK_BYTES,
    MAGIC,
    ArrayInfo,
    ShardInfo,
    damaged,
    read_header,
)
from densedemo.data.samples import Bags, Samples, ranges, slices
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError

T = TypeVar("T")
Rows = slice | np.ndarray  # consecutive rows, or the numbers of single rows
_confirming = threading.Lock()  # training and evaluation read ahead in threads of their own


class DataFile(ABC):
    path: str
    format: str
    samples: int
    sample_bytes: int  # of all the samples together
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
        extremes, named = [], self.schema.description
        sums = np.zeros(len(named.labels) if named else 1)
        for chunk in self.chunks(0, self.samples):
            for keys in (chunk["keys"], *(chunk[name].keys for name in self.schema.list_names)):
                extremes += [int(keys.min()), int(keys.max())] if keys.size else []
            sums += chunk["labels"].sum(axis=0, dtype=float) if self.schema.labels else 0
            progress(len(chunk["keys"]))
        names = [label.name for label in named.labels] if named else []
        means = dict(zip(names, (sums / max(self.samples, 1)).tolist(), strict=False))
        return {
            "smallest_key": min(extremes, default=None),
            "largest_key": max(extremes, default=None),
            "positives": int(sums[0]) if self.schema.labels and not named else None,
        } | ({"label_means": means} if named else {})

    def close(self) -> None:  # noqa: B027
        """Lets go of the file until it is read again."""


def is_data_file(path: str) -> bool:
    """Or else it may be a log."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(MAGIC)).startswith((MAGIC, pickle.PROTO))
    return False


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
        "go through `densedemo convert` first, or need --features to be read as they are."
    )


def _unreadable(path: str, error: OSError) -> DenseDemoError:
    return DenseDemoError(f"cannot read {path}: {error.strerror}. Name a readable data file.")


def _changed(path: str) -> DenseDemoError:
    return DenseDemoError(
        f"{path} changed while in use: it was cut short or overwritten, or its disk has failed. Put "
        "it back and start again, and write new data under another name."
    )


class MappedFile(DataFile):
    """Checks each block against its checksum the first time that it is read, and again if the
    file has been written to since.
    """

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path = path
        self.header = header = read_header(file, path)
        self.format = f"densedemo version {header.version}"
        self.samples, self.schema, self.shard = header.samples, header.schema, header.shard
        self.sample_bytes = header.body_bytes
        self.content_id = f"{header.samples:x}-{header.checksums_crc32:08x}"
        file.seek(header.body_offset + header.body_bytes)
        checksums = file.read(4 * header.blocks)
        if zlib.crc32(checksums) != header.checksums_crc32:
            raise damaged(path, "its table of checksums is damaged")
        self._checksums = np.frombuffer(checksums, "<u4")
        self._checked = np.zeros(header.blocks, bool)
        self._checked_version: object = None
        self._bytes: FileBytes | None = None

    def read(self, rows: Rows) -> Samples:
        samples: Samples = {name: self.array(name, rows) for name in self.schema.columns()}
        return samples | {name: self._bags(name, rows) for name in self.schema.list_names}

    def read_with_ids(self, rows: Rows) -> Samples:
        return self.read(rows) | ({"ids": self._bags("ids", rows)} if self.schema.id_column else {})

    def array(self, name: str, rows: Rows | None = None) -> np.ndarray:
        """A copy of one of the file's arrays, or of some of its rows."""
        info = self.header.arrays[name]
        wanted = slice(0, info.shape[0]) if rows is None else rows
        return self._while_unchanged(lambda file: self._rows(file, info, wanted))

    def scan(self, progress: Callable[[int], object]) -> dict[str, Any]:
        statistics = super().scan(progress)
        self.verify()  # also the arrays that are no column
        return statistics

    def verify(self) -> None:
        """Checks every block that has not been checked yet."""
        self._while_unchanged(lambda file: self._check(file, np.arange(self.header.blocks)))

    def close(self) -> None:
        self._bytes = None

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
            wanted = ranges(starts, lengths)
        return Bags(self.array(items, wanted), lengths)

    def _rows(self, file: FileBytes, info: ArrayInfo, rows: Rows) -> np.ndarray:
        if isinstance(rows, slice):
            starts = np.array([info.offset + rows.start * info.row_bytes])
            length = (rows.stop - rows.start) * info.row_bytes
        else:
            starts, length = info.offset + rows * info.row_bytes, info.row_bytes
        if length:  # one byte of each block that a row reaches into
            for skip in (*range(0, length, BLOCK_BYTES), length - 1):
                self._check(file, (starts + skip) // BLOCK_BYTES)
        body = self.header.body_offset
        if not isinstance(rows, slice):
            return file.gather(body + info.offset, info.shape, info.numpy_type, rows)
        data = file.read(body + int(starts[0]), length)
        return data.view(info.numpy_type).reshape(rows.stop - rows.start, *info.shape[1:])

    def _check(self, file: FileBytes, blocks: np.ndarray) -> None:
        unchecked = blocks[~self._checked[blocks]]
        for block in np.unique(unchecked).tolist() if len(unchecked) else ():
            start = self.header.body_offset + block * BLOCK_BYTES
            stop = min(start + BLOCK_BYTES, self.header.body_offset + self.header.body_bytes)
            if zlib.crc32(file.read(start, stop - start).data) != self._checksums[block]:
                raise damaged(self.path, f"bytes {start:,} to {stop:,} fail their checksum")
            self._checked[block] = True

    def _while_unchanged(self, read: Callable[[FileBytes], T]) -> T:
        """Reads again if the file was touched meanwhile, which may have left its samples alone."""
        try:
            while True:
                file = self._bytes or self._reopen()
                result = read(file)
                if file.current_version() == file.version:
                    return result
                self._confirm(file)
        except EOFError as error:
            self.close()
            raise _changed(self.path) from error
        except OSError as error:
            raise _unreadable(self.path, error) from error

    def _reopen(self) -> FileBytes:
        file = FileBytes(self.path)
        if file.version != self._checked_version:
            self._confirm(file)
        self._bytes = file
        return file

    def _confirm(self, file: FileBytes) -> None:
        """Takes the file as it is now, if its header still names the same samples."""
        with _confirming:
            version = file.current_version()
            file.file.seek(0)
            try:
                same = read_header(file.file, self.path) == self.header
            except (DenseDemoError, struct.error):
                same = False
            if not same:
                raise _changed(self.path)
            if version != self._checked_version:
                self._checked[:] = False
            file.version = self._checked_version = version


class PickledFile(DataFile):
    format = "SOK tutorial pickle"

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path = path
        self.schema, self._columns = pickled.load(file, path)
        self.samples = len(self._columns["keys"])
        self.sample_bytes = sum(column.nbytes for column in self._columns.values())
        crcs = (zlib.crc32(column.data) for column in self._columns.values())
        self.content_id = "-".join(f"{crc:08x}" for crc in crcs)

    def read(self, rows: Rows) -> Samples:
        return {name: column[rows].copy() for name, column in self._columns.items()}
