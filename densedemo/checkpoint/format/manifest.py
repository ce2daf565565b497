"""`checkpoint.json`: what a checkpoint holds, and the size and checksum of each piece of it."""

import json
import math
import re
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from densedemo.errors import DenseDemoError

VERSION = 2
MANIFEST = "checkpoint.json"
ARRAYS = "arrays.bin"
ARRAY_TYPES = r"\A(bool|float(16|32|64)|u?int(8|16|32|64))\Z"
_HEAD = re.compile(rb'\{"crc32": "([0-9a-f]{8})", ("version": ([0-9]{1,9}),)')
_MAX_MANIFEST_BYTES = _MAX_PIECE_BYTES = 1 << 28
_IN_VERSION_1 = {"placement": "rows", "owners": None, "planned": False, "initializer": "uniform"}

Size = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class DamagedError(DenseDemoError):
    """A checkpoint that is incomplete or corrupt, so that an older one should be tried."""

    def __init__(self, path: Path, what: str) -> None:
        super().__init__(f"{path} {what}. Copy the checkpoint again, or use an older one.")
        self.fact = f"{path} {what}"  # the message without its advice


@dataclass(frozen=True)
class TableInfo:
    name: str
    width: Size
    rows: Size | None  # of a fixed table
    first_key: int
    init_scale: int | float
    state: dict[str, Size]  # the widths of the matrices of optimizer state
    placement: Literal["rows", "hashed", "whole", "replicated"] = "rows"
    owners: list[Size] | None = None  # the first and last part with its rows; None for all
    planned: bool = False  # whether the planner chose the placement
    initializer: Literal["uniform", "normal"] = "uniform"

    @property
    def widths(self) -> list[int]:
        return [self.width, *self.state.values()]

    @property
    def row_bytes(self) -> int:
        return 8 + 4 * sum(self.widths)


@dataclass(frozen=True)
class Piece:
    """Some rows of one table: their keys, then each matrix."""

    table: Size
    rows: Size
    smallest_key: int
    largest_key: int
    crc32: int


@dataclass(frozen=True)
class ArrayInfo:
    name: str
    dtype: Annotated[str, msgspec.Meta(pattern=ARRAY_TYPES)]
    shape: list[Size]
    crc32: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Manifest:
    step: Size
    seed: int
    optimizer: str | None
    tables: list[TableInfo]
    parts: Annotated[list[list[Piece]], msgspec.Meta(min_length=1)]  # by worker
    arrays: list[ArrayInfo]
    notes: dict[str, Any]
    version: int = VERSION

    def pieces_of(self, table: int) -> list[Piece]:
        return [piece for part in self.parts for piece in part if piece.table == table]

    def row_count(self, table: int) -> int:
        return sum(piece.rows for piece in self.pieces_of(table))

    def file_sizes(self) -> dict[str, int]:
        sizes = {ARRAYS: sum(array.bytes for array in self.arrays)}
        for rank, part in enumerate(self.parts):
            sizes[part_name(rank)] = sum(p.rows * self.tables[p.table].row_bytes for p in part)
        return sizes

    def encode(self) -> bytes:
        return with_checksum({"version": VERSION} | asdict(replace(self, version=VERSION)))


def part_name(rank: int) -> str:
    return f"rows-{rank:05d}.bin"


def with_checksum(fields: dict[str, Any]) -> bytes:
    """JSON whose first field is the checksum of all the bytes after it."""
    rest = json.dumps(fields, allow_nan=False).encode()[1:] + b"\n"
    return b'{"crc32": "%08x", ' % zlib.crc32(rest) + rest


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError as error:
        raise DamagedError(path, "is missing") from error
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: Path, error: OSError) -> DenseDemoError:
    """Not damage: the checkpoint may be sound, and must not be set aside."""
    return DenseDemoError(f"cannot read {path}: {error.strerror}. Check its rights and its disk.")


def read_manifest(folder: Path) -> Manifest:
    """Every size in the result is that of a file in the folder, so it is safe to allocate."""
    path = folder / MANIFEST
    if size_of(path) > _MAX_MANIFEST_BYTES:
        raise DamagedError(path, "is far too large for a manifest")
    try:
        text = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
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
        if (size := size_of(folder / name)) != wanted:
            raise DamagedError(folder / name, f"has {size:,} bytes and should have {wanted:,}")
    return manifest


def _parse(text: bytes) -> Manifest:
    fields = json.loads(text)  # msgspec's decoder refuses the lone surrogates that names may have
    manifest = msgspec.convert(fields, Manifest)
    if manifest.version < 2:
        fields["tables"] = [_IN_VERSION_1 | table for table in fields["tables"]]
        manifest = msgspec.convert(fields, Manifest)
    for name in ("tables", "parts", "arrays"):  # in a dataclass, msgspec ignores unknown fields
        if msgspec.to_builtins(getattr(manifest, name)) != fields[name]:
            raise ValueError(f"its {name} have unknown fields")
    pieces = [piece for part in manifest.parts for piece in part]
    if any(max(p.rows, 1) * manifest.tables[p.table].row_bytes > _MAX_PIECE_BYTES for p in pieces):
        raise ValueError("a piece is too large")
    for number, table in enumerate(manifest.tables):
        stored = manifest.row_count(number)
        if table.row_bytes > _MAX_PIECE_BYTES or table.rows not in (None, stored):
            raise ValueError(f"the size of table {table.name!r} is not that of its pieces")
        first, last = table.owners or (0, len(manifest.parts) - 1)
        counts = {"rows": [len(manifest.parts)], "hashed": range(1, len(manifest.parts) + 1)}
        owned = [p for part in manifest.parts[first : last + 1] for p in part if p.table == number]
        is_possible = last < len(manifest.parts) and last + 1 - first in counts.get(
            table.placement, [1]
        )
        if not is_possible or owned != manifest.pieces_of(number):
            raise ValueError(f"table {table.name!r} is not where its placement says")
    return manifest
