"""The header of a data file, which has its schema and says where its arrays lie."""

import json
import math
import os
import struct
import zlib
from dataclasses import dataclass
from typing import IO, Annotated

import msgspec
import numpy as np

from densedemo.data.format.stored_schema import schema_from_json, schema_to_json, version_of
from densedemo.data.schema import ArrayType, Schema
from densedemo.errors import DenseDemoError

MAGIC = b"\x89DDEMO\r\n"
VERSION = 3
BLOCK_BYTES = 1 << 20
_PREAMBLE = struct.Struct("<8sIII")  # magic, version, length and CRC-32 of the JSON
_MAX_JSON_BYTES = 1 << 26
_PAGE = 4096

Size = Annotated[int, msgspec.Meta(ge=0)]


class NewerFormatError(DenseDemoError):
    """A data file that may be sound, and that only a later densedemo can read."""


class ShardInfo(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A file's place in a set of shards."""

    set_id: str
    index: Size
    count: Size


class ArrayInfo(msgspec.Struct, frozen=True):
    """The type, shape and place of one array of the body."""

    dtype: ArrayType
    shape: Annotated[tuple[Size, ...], msgspec.Meta(min_length=1)]
    offset: Size  # from the start of the body

    @property
    def numpy_type(self) -> np.dtype:
        return np.dtype(self.dtype).newbyteorder("<")

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.numpy_type.itemsize


class _StoredHeader(msgspec.Struct, forbid_unknown_fields=True):
    """The header's JSON, as it is checked."""

    samples: Size
    schema: dict[str, object]
    shard: ShardInfo | None
    arrays: dict[str, ArrayInfo]
    body_offset: Size
    body_bytes: Size
    checksums_crc32: int


@dataclass(frozen=True)
class Header:
    """What a data file says of itself."""

    samples: int
    schema: Schema
    shard: ShardInfo | None
    arrays: dict[str, ArrayInfo]
    body_offset: int
    body_bytes: int
    checksums_crc32: int

    @property
    def blocks(self) -> int:
        return -(-self.body_bytes // BLOCK_BYTES)

    @property
    def version(self) -> int:
        return version_of(self.schema)

    def encode(self) -> bytes:
        """Returns the bytes that go before the body."""
        room = self.body_offset - _PREAMBLE.size
        fields = msgspec.to_builtins(vars(self) | {"schema": schema_to_json(self.schema)})
        if self.version == 1:
            del fields["schema"]["description"]
        text = json.dumps(fields).encode().ljust(room)
        assert len(text) == room, "the header outgrew the room left for it"
        return _PREAMBLE.pack(MAGIC, self.version, room, zlib.crc32(text)) + text


def room_for_header(schema: Schema, arrays: int) -> int:
    """Returns a body offset that leaves room for the header, whatever the sizes turn out to be."""
    longest = (
        len(json.dumps(schema_to_json(schema))) + 160 * arrays + 512 + 24 * len(schema.labels[1:])
    )
    return -(-longest // _PAGE) * _PAGE


def damaged(path: str, what: str) -> DenseDemoError:
    """Returns the error for a corrupt file."""
    return DenseDemoError(f"{path} is corrupt: {what}. Copy or generate it again.")


def read_header(file: IO[bytes], path: str) -> Header:
    """Reads and checks a header. Every size in the result lies within the file."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)

    def need(length: int) -> None:
        if size < length:
            raise DenseDemoError(
                f"{path} is cut short: it has {size:,} bytes and needs {length:,}. "
                "Copy or generate it again."
            )

    need(_PREAMBLE.size)
    _, version, length, crc = _PREAMBLE.unpack(file.read(_PREAMBLE.size))
    if not 1 <= version <= VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this densedemo reads up to version {VERSION}. "
            "Upgrade densedemo, or copy the file again if it is corrupt."
        )
    if length > _MAX_JSON_BYTES:
        raise damaged(path, f"it claims a header of {length:,} bytes")
    need(_PREAMBLE.size + length)
    text = file.read(length)
    if zlib.crc32(text) != crc:
        raise damaged(path, "its header fails its checksum")
    try:
        header = _parse(text)
    except (msgspec.ValidationError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(path, f"its header makes no sense ({error})") from error
    if version != header.version:
        raise damaged(
            path, f"it claims version {version}, and has the header of version {header.version}"
        )
    expected = header.body_offset + header.body_bytes + 4 * header.blocks
    need(expected)
    if size > expected:
        raise damaged(path, f"{size - expected:,} bytes follow its end")
    return header


def _parse(text: bytes) -> Header:
    fields = json.loads(text)  # msgspec's decoder refuses the lone surrogates that names may have
    stored = msgspec.structs.asdict(msgspec.convert(fields, _StoredHeader))
    stored["schema"] = schema_from_json(stored["schema"])
    header = Header(**stored)
    schema, arrays = header.schema, header.arrays
    if header.shard and header.shard.index >= header.shard.count:
        raise ValueError("impossible shard number")
    for name, array in arrays.items():
        if array.offset + array.shape[0] * array.row_bytes > header.body_bytes:
            raise ValueError(f"{name} lies outside the file")
    # These arrays have a row for each item, and not for each sample.
    items = dict(schema.ragged_columns().values())
    for name, (dtype, shape) in schema.arrays().items():
        rows = arrays[name].shape[0] if name in items else header.samples
        if (arrays[name].dtype, arrays[name].shape) != (dtype, (rows, *shape)):
            raise ValueError(f"{name} does not match the schema")
    if header.samples > header.body_bytes:
        raise ValueError("it claims more samples than it has bytes")
    return header
