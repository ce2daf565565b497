"""Streams samples into a data file."""

import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from densedemo.arrays import Array
from densedemo.data.format.header import (
    BLOCK_BYTES,
    MAGIC,
    ArrayInfo,
    Header,
    NewerFormatError,
    ShardInfo,
    read_header,
    room_for_header,
)
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError
from densedemo.files import check_replaceable

_ARRAY_ALIGNMENT = 64


class _Body:
    """Appends to the file's body and keeps a checksum of each block."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = 0
        self.checksums: list[int] = []

    def write(self, data: bytes) -> None:
        self._file.write(data)
        rest = memoryview(data)
        while rest:
            used = self.size % BLOCK_BYTES
            piece, rest = rest[: BLOCK_BYTES - used], rest[BLOCK_BYTES - used :]
            self.checksums.append(zlib.crc32(piece, self.checksums.pop() if used else 0))
            self.size += len(piece)

    def align(self) -> int:
        """Pads the body to where an array may start, and returns that offset."""
        self.write(bytes(-self.size % _ARRAY_ALIGNMENT))
        return self.size


def write_samples(
    path: Path,
    schema: Schema,
    chunks: Iterable[Samples],
    shard: ShardInfo | None = None,
    extras: Mapping[str, Array] | None = None,
    progress: Callable[[int], object] = lambda samples: None,
    final_schema: Callable[[], Schema] | None = None,
) -> Header:
    """Writes a data file in place, and returns its header. Take `path` from `files.staged`.

    Keys go straight to the file. The other columns are spooled to temporary files beside it,
    because their offsets are not known before the last chunk.

    Args:
        extras: further int64 arrays, by name.
        progress: it is called with the number of samples of each chunk.
        final_schema: gives the schema to store, once all chunks are read. It may only add a few words
            to the `source`, for which the header has room.
    """
    extras = extras or {}
    types = schema.arrays()
    types |= dict.fromkeys(extras, ("int64", ()))
    rows = dict.fromkeys(types, 0)
    body_offset = room_for_header(schema, len(types))

    with ExitStack() as stack:
        file = stack.enter_context(open(path, "wb"))
        file.seek(body_offset)
        body = _Body(file)
        spooled = {
            name: stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
            for name in types
            if name != "keys"
        }

        def append(name: str, values: Array) -> None:
            dtype, shape = types[name]
            assert values.shape[1:] == shape, f"{name} does not match the schema"
            data = values.astype(np.dtype(dtype).newbyteorder("<"), copy=False).tobytes()
            (spooled.get(name) or body).write(data)
            rows[name] += len(values)

        for chunk in chunks:
            for name in schema.columns():
                append(name, chunk[name])
            for name, (items, _) in schema.ragged_columns().items():
                append(f"{name}/ends", rows[items] + np.cumsum(chunk[name].lengths))
                append(items, chunk[name].keys)
            progress(len(chunk["keys"]))
        for name, values in extras.items():
            append(name, values)

        offsets = {"keys": 0}
        for name, column in spooled.items():
            offsets[name] = body.align()
            column.seek(0)
            while data := column.read(BLOCK_BYTES):
                body.write(data)
            column.close()
        checksums = np.array(body.checksums, "<u4").tobytes()
        file.write(checksums)
        arrays = {n: ArrayInfo(t, (rows[n], *shape), offsets[n]) for n, (t, shape) in types.items()}
        schema = final_schema() if final_schema else schema
        header = Header(
            rows["keys"], schema, shard, arrays, body_offset, body.size, zlib.crc32(checksums)
        )
        file.seek(0)
        file.write(header.encode())
    return header


def check_data_output(path: str, *, generated: bool = False, shard: bool = False) -> None:
    """Refuses to let a data file replace a file of another kind.

    Generated files, converted files and the shards of each are four kinds. A data file whose header is
    damaged belongs to all of them, since the cure is to make it again.
    """

    def is_same_kind(existing: Path) -> bool:
        with open(existing, "rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                return False
            file.seek(0)
            try:
                header = read_header(file, path)
            except DenseDemoError as error:
                return not isinstance(error, NewerFormatError)
        return (header.schema.is_generated, header.shard is not None) == (generated, shard)

    kind = f"a file that {'gen-data' if generated else 'convert'} wrote"
    check_replaceable(path, f"a shard of {kind}" if shard else kind, is_same_kind)
