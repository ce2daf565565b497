"""Reads data files: our own piece by piece, and the pickles of SOK's tutorial whole."""

import pickle
import re
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO, TypeVar

import numpy as np
from zlib_ng import zlib_ng

from densedemo.arrays import Array
from densedemo.data.features import Renumbered
from densedemo.data.format import pickled
from densedemo.data.format.file_bytes import FileBytes
from densedemo.data.format.header import BLOCK_BYTES, MAGIC, ShardInfo, damaged, read_header
from densedemo.data.samples import Bags, Samples, ranges, slices
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError
from densedemo.files import local_path, locate
from densedemo.object_stores.paths import reaching

T = TypeVar("T")
Rows = slice | Array  # consecutive rows, or the numbers of single rows

# A pickle goes on with an instruction, where a TFRecord file that begins alike has a zero of its length.
_TUTORIAL_PICKLE = re.compile(rb"\x80[\x02-\x05][^\0]")
# Rows that lie this close on average are cheaper to read together with the bytes between them.
_NEAR_BYTES = 256
FOR_LOGS = "Logs go through `densedemo convert` first. A runner also reads them as they are, with --features."


class DataFile(ABC):
    """An open data file.

    Attributes:
        format: the name and version of its format, for `inspect`.
        sample_bytes: the size of all samples together.
        content_id: a text that changes when the samples do.
    """

    path: str
    format: str
    samples: int
    sample_bytes: int
    schema: Schema
    shard: ShardInfo | None = None
    content_id: str

    @abstractmethod
    def read(self, rows: Rows, with_ids: bool = False) -> Samples:
        """Returns a copy of these samples. A slice must have both ends, within the file."""

    @abstractmethod
    def array(self, name: str, rows: Rows | None = None) -> Array:
        """Returns a copy of one of the file's arrays, or of some of its rows."""

    def chunks(self, start: int, stop: int) -> Iterator[Samples]:
        """Yields these samples with their ids, a few megabytes at a time."""
        for rows in slices(start, stop, self.schema.samples_per_chunk()):
            yield self.read(rows, with_ids=True)

    def raw_ids(self) -> dict[str, Array]:
        """Returns the log's own id for each key, by array, where the converter has renumbered them."""
        rules = (f.rule for f in self.schema.features if isinstance(f.rule, Renumbered))
        return {name: self.array(name) for rule in rules for name in rule.arrays}

    def verify(self) -> None:  # noqa: B027
        """Checks every checksum that has not been checked yet."""

    def close(self) -> None:  # noqa: B027
        """Lets go of the file until it is read again."""


def is_data_file(path: str) -> bool:
    """Returns whether the file begins like a data file. One that does not may be a log, or a folder."""
    with suppress(OSError), reaching(path), locate(path).open("rb", 0) as file:
        start = file.read(len(MAGIC))
        return start == MAGIC or bool(_TUTORIAL_PICKLE.match(start))
    return False


def open_data_file(path: str) -> DataFile:
    """Opens a data file of any version, and checks its header and its length."""
    try:
        with open(local_path(path), "rb") as file:
            start = file.read(len(MAGIC))
            file.seek(0)
            if not start:
                raise DenseDemoError(f"{path} is empty. Copy or generate it again.")
            if MAGIC.startswith(start):
                return ChecksummedFile(path, file)
            if start.startswith(pickle.PROTO):
                return PickledFile(path, file)
    except FileNotFoundError as error:
        raise DenseDemoError(
            f"{path} does not exist. Check the name, or make a data file with "
            "`densedemo gen-data` or `densedemo convert`."
        ) from error
    except IsADirectoryError as error:
        raise DenseDemoError(f"{path} is a folder, and no data file. {FOR_LOGS}") from error
    except OSError as error:
        raise _unreadable(path, error) from error
    raise DenseDemoError(
        f"{path} is not a densedemo data file, or its start is corrupt. {FOR_LOGS}"
    )


class ChecksummedFile(DataFile):
    """A file in densedemo's own format.

    Each block is checked against its checksum the first time that it is read, and again if the file has
    been written to since.
    """

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path = path
        self.header = header = read_header(file, path)
        self.format = f"densedemo version {header.version}"
        self.samples, self.schema, self.shard = header.samples, header.schema, header.shard
        self.sample_bytes = header.body_bytes
        self._ragged = header.schema.ragged_columns()
        self.content_id = f"{header.samples:x}-{header.checksums_crc32:08x}"
        file.seek(header.body_offset + header.body_bytes)
        checksums = file.read(4 * header.blocks)
        if zlib_ng.crc32(checksums) != header.checksums_crc32:
            raise damaged(path, "its table of checksums is damaged")
        self._checksums = np.frombuffer(checksums, "<u4")
        self._checked = np.zeros(header.blocks, bool)
        self._checked_version: object = None
        self._bytes: FileBytes | None = None
        self._confirming = threading.Lock()  # training and evaluation each read ahead in a thread

    def read(self, rows: Rows, with_ids: bool = False) -> Samples:
        ragged = [name for name in self._ragged if with_ids or name != "ids"]

        def read_from(file: FileBytes) -> Samples:
            samples: Samples = {
                name: self._rows(file, name, rows) for name in self.schema.columns()
            }
            return samples | {name: self._bags(file, name, rows) for name in ragged}

        return self._while_unchanged(read_from)

    def array(self, name: str, rows: Rows | None = None) -> Array:
        wanted = slice(0, self.header.arrays[name].shape[0]) if rows is None else rows
        return self._while_unchanged(lambda file: self._rows(file, name, wanted))

    def verify(self) -> None:
        self._while_unchanged(lambda file: self._check(file, np.arange(self.header.blocks)))

    def close(self) -> None:
        self._bytes = None

    def _rows(self, file: FileBytes, name: str, rows: Rows) -> Array:
        """Returns some rows of one array."""
        info = self.header.arrays[name]
        if not isinstance(rows, slice):
            return self._runs(file, name, rows, np.ones(len(rows), np.int64))
        count, start = rows.stop - rows.start, info.offset + rows.start * info.row_bytes
        self._check_ranges(file, np.array([start]), np.array([count * info.row_bytes]))
        data = file.read(self.header.body_offset + start, count * info.row_bytes)
        return data.view(info.numpy_type).reshape(count, *info.shape[1:])

    def _runs(self, file: FileBytes, name: str, firsts: Array, counts: Array) -> Array:
        """Returns several runs of consecutive rows of one array, one run after another."""
        info = self.header.arrays[name]
        if not len(firsts):
            return self._rows(file, name, slice(0, 0))
        low, end = int(firsts.min()), int((firsts + counts).max())
        if (end - low) * info.row_bytes <= _NEAR_BYTES * len(firsts):
            return self._rows(file, name, slice(low, end)).take(
                ranges(firsts - low, counts), axis=0
            )
        starts, lengths = info.offset + firsts * info.row_bytes, counts * info.row_bytes
        self._check_ranges(file, starts, lengths)
        data = file.read_ranges(self.header.body_offset + starts, lengths)
        return data.view(info.numpy_type).reshape(-1, *info.shape[1:])

    def _bags(self, file: FileBytes, name: str, rows: Rows) -> Bags:
        """Returns some rows of a column of variable length."""
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        has_previous = numbers > 0  # a bag starts where the one before it ends
        bounds = self._runs(file, f"{name}/ends", numbers - has_previous, 1 + has_previous)
        places = np.cumsum(1 + has_previous) - 1
        starts, ends = np.where(has_previous, bounds[places - 1], 0), bounds[places]
        lengths = ends - starts
        items, _ = self._ragged[name]
        if np.any((starts < 0) | (lengths < 0) | (ends > self.header.arrays[items].shape[0])):
            raise damaged(self.path, f"the bounds of {name} are out of order")
        if isinstance(rows, slice) and len(ends):
            return Bags(self._rows(file, items, slice(int(starts[0]), int(ends[-1]))), lengths)
        return Bags(self._runs(file, items, starts, lengths), lengths)

    def _check_ranges(self, file: FileBytes, starts: Array, lengths: Array) -> None:
        """Checks every block that these ranges of the body reach into."""
        if self._checked.all():
            return
        starts, lasts = starts[lengths > 0], (starts + lengths - 1)[lengths > 0]
        for skip in range(0, int(lengths.max()) + BLOCK_BYTES, BLOCK_BYTES):
            self._check(file, np.minimum(starts + skip, lasts) // BLOCK_BYTES)

    def _check(self, file: FileBytes, blocks: Array) -> None:
        body = self.header.body_offset
        for block in sorted(set(blocks[~self._checked[blocks]].tolist())):
            start = body + block * BLOCK_BYTES
            stop = min(start + BLOCK_BYTES, body + self.header.body_bytes)
            if zlib_ng.crc32(file.read(start, stop - start).data) != self._checksums[block]:
                raise damaged(self.path, f"bytes {start:,} to {stop:,} fail their checksum")
            self._checked[block] = True

    def _while_unchanged(self, read: Callable[[FileBytes], T]) -> T:
        """Returns what `read` gives for a file that was not written to meanwhile.

        If it was, it may still hold the same samples, and is then read again.
        """
        try:
            while True:
                file = self._bytes or self._reopen()
                version = file.version
                try:
                    result = read(file)
                    if file.current_version() == version:
                        return result
                except DenseDemoError:  # another file's bytes may look like damage
                    if file.current_version() == version:
                        raise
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
        """Accepts the file as it is now, if its header still names the same samples."""
        with self._confirming:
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
    """A file of SOK's tutorial, which is held in memory."""

    format = "SOK tutorial pickle"

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path = path
        self.schema, self._columns = pickled.load(file, path)
        self.samples = len(self._columns["keys"])
        self.sample_bytes = sum(column.nbytes for column in self._columns.values())
        crcs = (zlib_ng.crc32(column.data) for column in self._columns.values())
        self.content_id = "-".join(f"{crc:08x}" for crc in crcs)

    def read(self, rows: Rows, with_ids: bool = False) -> Samples:
        return {name: self.array(name, rows) for name in self._columns}

    def array(self, name: str, rows: Rows | None = None) -> Array:
        return self._columns[name][slice(None) if rows is None else rows].copy()


def _unreadable(path: str, error: OSError) -> DenseDemoError:
    return DenseDemoError(f"cannot read {path}: {error.strerror}. Name a readable data file.")


def _changed(path: str) -> DenseDemoError:
    return DenseDemoError(
        f"{path} changed while in use: it was cut short or overwritten, or its disk has failed. Put "
        "it back and start again, and write new data under another name."
    )
