"""`checkpoint.json`: what a checkpoint holds, and the size and checksum of each piece of it."""

import json
import math
import re
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from densedemo.checkpoint.format import storage
from densedemo.checkpoint.format.notes import check_notes
from densedemo.checkpoint.format.storage import DamagedError
from densedemo.errors import DenseDemoError
from densedemo.files import Location
from densedemo.object_stores.paths import StoreError

VERSION = 2
MANIFEST = "checkpoint.json"
ARRAYS = "arrays.bin"
ARRAY_TYPES = r"\A(bool|float(16|32|64)|u?int(8|16|32|64))\Z"
_HEAD = re.compile(rb'\{"crc32": "([0-9a-f]{8})", ("version": ([0-9]{1,9}),)')
_MAX_MANIFEST_BYTES = _MAX_PIECE_BYTES = 1 << 28
_KEY_BYTES = _STATS_BYTES = 8

Size = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


@dataclass(frozen=True)
class LifetimeInfo:
    """The rules and counts of a table whose keys come and go. Its pieces have access statistics."""

    admit_after: Size
    expire_after: Size | None
    capacity: Size | None
    evict: Literal["lru", "lfu"]
    tally: dict[str, Size]
    waiting: Size  # the keys that have no row yet
    # In a delta, each cut since the parent: its step, and the halves of the lowest rank that stayed.
    cuts: list[Annotated[list[Size], msgspec.Meta(min_length=3, max_length=3)]]


@dataclass(frozen=True)
class TableInfo:
    """A table's entry in the manifest. Version 1 lacks the fields that have defaults."""

    name: str
    width: Size
    rows: Size | None  # of a fixed table
    first_key: int
    init_scale: int | float
    state: dict[str, Size]  # the widths of the matrices of optimizer state
    placement: Annotated[str, msgspec.Meta(pattern=r"\A(rows|hashed|whole|replicated)\Z")] = "rows"
    owners: list[Size] | None = None  # the first and last part with its rows; None for all
    planned: bool = False  # whether the planner chose the placement
    initializer: Literal["uniform", "normal"] = "uniform"
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"  # in memory; files have float32
    clock: Annotated[int, msgspec.Meta(ge=0, lt=2**31 - 1)] = 0  # the steps that have trained it
    lifetimes: LifetimeInfo | None = None
    total_rows: Size | None = None  # in a delta: with those that its parents hold

    @property
    def widths(self) -> list[int]:
        return [self.width, *self.state.values()]

    @property
    def row_bytes(self) -> int:
        return _KEY_BYTES + 4 * sum(self.widths) + (_STATS_BYTES if self.lifetimes else 0)


@dataclass(frozen=True)
class Piece:
    """The entry of some rows of one table, which lie together in a file and share a checksum."""

    table: Size
    rows: Size
    smallest_key: int
    largest_key: int
    crc32: int
    waiting: bool = False  # keys that have no rows yet, and so no matrices


@dataclass(frozen=True)
class Parent:
    """The checkpoint, in the same folder, that a delta changes."""

    name: Annotated[str, msgspec.Meta(pattern=r"\Astep-[0-9]+(\.[0-9]+)?\Z")]
    crc32: int  # of its manifest


@dataclass(frozen=True)
class ArrayInfo:
    """The entry of one array in `arrays.bin`."""

    name: str
    dtype: Annotated[str, msgspec.Meta(pattern=ARRAY_TYPES)]
    shape: list[Size]
    crc32: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Manifest:
    """The content of `checkpoint.json`. Its fields are stored by name, in this order."""

    step: Size
    seed: int
    optimizer: str | None
    tables: list[TableInfo]
    parts: Annotated[list[list[Piece]], msgspec.Meta(min_length=1)]  # by worker
    arrays: list[ArrayInfo]
    notes: dict[str, Any]
    version: int = VERSION
    parent: Parent | None = None
    crc32: int = 0  # of the file that it was read from

    @property
    def pieces(self) -> list[Piece]:
        """The pieces of all workers."""
        return [piece for part in self.parts for piece in part]

    @cached_property
    def _pieces_by_table(self) -> list[list[Piece]]:
        by_table: list[list[Piece]] = [[] for _ in self.tables]
        for piece in self.pieces:
            if not piece.waiting:
                by_table[piece.table].append(piece)
        return by_table

    def pieces_of(self, table: int) -> list[Piece]:
        """Returns the pieces that hold rows of the table with this number."""
        return self._pieces_by_table[table]

    def row_count(self, table: int) -> int:
        """Returns the rows of the table with this number, with those that a delta's parents hold."""
        total = self.tables[table].total_rows
        return sum(piece.rows for piece in self.pieces_of(table)) if total is None else total

    def bytes_of(self, piece: Piece) -> int:
        if piece.waiting:
            return piece.rows * (_KEY_BYTES + _STATS_BYTES)
        return piece.rows * self.tables[piece.table].row_bytes

    def file_sizes(self) -> dict[str, int]:
        """Returns the size that each binary file must have, by name."""
        sizes = {ARRAYS: sum(array.bytes for array in self.arrays)}
        for rank, part in enumerate(self.parts):
            sizes[part_name(rank)] = sum(map(self.bytes_of, part))
        return sizes

    def encode(self) -> bytes:
        """Returns the bytes of its file, in the current version."""
        fields = {"version": VERSION} | asdict(replace(self, version=VERSION))
        del fields["crc32"]
        return with_checksum(fields)


def part_name(rank: int) -> str:
    return f"rows-{rank:05d}.bin"


def with_checksum(fields: Mapping[str, object]) -> bytes:
    """Returns JSON whose first field is the checksum of all the bytes after it."""
    rest = json.dumps(fields, allow_nan=False).encode()[1:] + b"\n"
    return b'{"crc32": "%08x", ' % zlib.crc32(rest) + rest


def read_manifest(folder: Location) -> Manifest:
    """Returns a checkpoint's manifest. Its sizes are those of the files, and so are safe to allocate."""
    path = folder / MANIFEST
    size = storage.size_of(path)
    if size > _MAX_MANIFEST_BYTES:
        raise DamagedError(path, "is far too large for a manifest")
    text = storage.read(path, 0, size)
    head = _HEAD.match(text)
    if head and int(head[3]) > VERSION:
        raise DenseDemoError(
            f"{path} has format version {int(head[3])}, and this densedemo reads version "
            f"{VERSION}. Upgrade densedemo."
        )
    if not head or zlib.crc32(text[head.start(2) :]) != int(head[1], 16):
        raise DamagedError(path, "fails its checksum")
    try:
        manifest = _parse(text)
    except (msgspec.ValidationError, ValueError, IndexError, RecursionError) as error:
        raise DamagedError(path, f"makes no sense ({error})") from error
    for name, wanted in manifest.file_sizes().items():
        if (size := storage.size_of(folder / name)) != wanted:
            raise DamagedError(folder / name, f"has {size:,} bytes and should have {wanted:,}")
    return manifest


def stated_checksum(folder: Location) -> int | None:
    """Returns the checksum that a checkpoint's manifest begins with, unchecked, or None if it has none."""
    try:
        head = _HEAD.match(storage.read(folder / MANIFEST, 0, 64))
    except StoreError:
        raise
    except DenseDemoError:
        return None
    return int(head[1], 16) if head else None


def is_damaged(folder: Location) -> bool:
    """Returns whether a checkpoint's manifest, or the size of one of its files, shows damage."""
    try:
        read_manifest(folder)
    except DamagedError:
        return True
    return False


def _parse(text: bytes) -> Manifest:
    """Decodes a manifest, and raises ValueError or the like for one that no save can have written."""
    fields = json.loads(text)  # msgspec's decoder refuses the lone surrogates that names may have.
    manifest = msgspec.convert(fields | {"crc32": int(fields["crc32"], 16)}, Manifest)
    check_notes(manifest.notes)
    for name in ("tables", "parts", "arrays"):  # In a dataclass, msgspec ignores unknown fields.
        if not _has_only_known_fields(fields[name], msgspec.to_builtins(getattr(manifest, name))):
            raise ValueError(f"its {name} have unknown fields")
    holders: list[set[int]] = [set() for _ in manifest.tables]
    for rank, part in enumerate(manifest.parts):
        for piece in part:
            if manifest.bytes_of(piece) > _MAX_PIECE_BYTES:
                raise ValueError("a piece is too large")
            if piece.waiting and not manifest.tables[piece.table].lifetimes:
                raise ValueError("keys wait for a table that admits all")
            holders[piece.table].add(rank)
    for number, table in enumerate(manifest.tables):
        if (table.total_rows is None) != (manifest.parent is None):
            raise ValueError(f"table {table.name!r} has total_rows only in a delta")
        if table.row_bytes > _MAX_PIECE_BYTES or table.rows not in (
            None,
            manifest.row_count(number),
        ):
            raise ValueError(f"the size of table {table.name!r} is not that of its pieces")
        if not _is_placed_soundly(table, len(manifest.parts), holders[number]):
            raise ValueError(f"table {table.name!r} is not where its placement says")
    return manifest


def _is_placed_soundly(table: TableInfo, workers: int, holders: set[int]) -> bool:
    """Returns whether a table's owners suit its placement, and include the workers that hold its pieces."""
    first, last = table.owners or (0, workers - 1)
    fewest = workers if table.placement == "rows" else 1
    most = workers if table.placement in ("rows", "hashed") else 1
    is_possible = last < workers and fewest <= last + 1 - first <= most
    return is_possible and all(first <= rank <= last for rank in holders)


def _has_only_known_fields(given: object, decoded: Any) -> bool:
    """Returns whether decoding has kept every field of some JSON. It may have added defaults."""
    if isinstance(given, dict):
        return all(
            name in decoded and _has_only_known_fields(value, decoded[name])
            for name, value in given.items()
        )
    return not isinstance(given, list) or all(map(_has_only_known_fields, given, decoded))
