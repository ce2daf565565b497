"""Streams samples into a data file."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
from zlib_ng import zlib_ng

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


class Body:
    """Appends to the body of a file, from this offset on, and keeps a checksum of each block."""

    def __init__(self, file: IO[bytes], offset: int) -> None:
        self._file, self._offset = file, offset
        self.size = 0
        self._checksums: list[int] = []
        file.seek(offset)

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        rest = memoryview(data)
        while rest:
            used = self.size % BLOCK_BYTES
            piece, rest = rest[: BLOCK_BYTES - used], rest[BLOCK_BYTES - used :]
            self._checksums.append(zlib_ng.crc32(piece, self._checksums.pop() if used else 0))
            self.size += len(piece)

    def align(self) -> int:
        """Pads the body to where an array may start, and returns that offset."""
        self.write(bytes(-self.size % _ARRAY_ALIGNMENT))
        return self.size

    def finish(
        self, schema: Schema, shard: ShardInfo | None, arrays: dict[str, ArrayInfo]
    ) -> Header:
        """Writes the checksums after the body, and the header before it."""
        checksums = np.array(self._checksums, "<u4").tobytes()
        self._file.write(checksums)
        samples, crc32 = arrays["keys"].shape[0], zlib_ng.crc32(checksums)
        header = Header(samples, schema, shard, arrays, self._offset, self.size, crc32)
        self._file.seek(0)
        self._file.write(header.encode())
        return header


def stored_arrays(schema: Schema, chunks: Iterable[Samples]) -> Iterator[tuple[str, Array]]:
    """Yields each chunk's part of each array, by the array's name, in the type that the file stores."""
    types, ragged = schema.arrays(), schema.ragged_columns()
    items_before = dict.fromkeys(ragged, 0)
    for chunk in chunks:
        arrays = {name: chunk[name] for name in schema.columns()}
        for name, (items, _) in ragged.items():
            arrays[f"{name}/ends"] = items_before[name] + np.cumsum(
                chunk[name].lengths, dtype=np.int64
            )
            arrays[items] = chunk[name].keys
            items_before[name] += len(chunk[name].keys)
        for name, (dtype, shape) in types.items():
            assert arrays[name].shape[1:] == shape, f"{name} does not match the schema"
            yield name, _as_stored(arrays[name], dtype)


def _as_stored(values: Array, dtype: str) -> Array:
    return np.ascontiguousarray(values, np.dtype(dtype).newbyteorder("<"))


def bytes_of(array: Array) -> memoryview:
    """Returns the bytes of a contiguous array, without a copy."""
    return array.reshape(-1).view(np.uint8).data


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
        extras: further arrays of int64 or of bytes, by name.
        progress: it is called with the number of samples of each chunk.
        final_schema: gives the schema to store, once all chunks are read. It may only add a few words
            to the `source` and the labels, for which the header has room.
    """
    extras = extras or {}
    types = schema.arrays()
    types |= {n: ("uint8" if a.dtype == np.uint8 else "int64", ()) for n, a in extras.items()}
    rows = dict.fromkeys(types, 0)

    with ExitStack() as stack:
        body = Body(stack.enter_context(open(path, "wb")), room_for_header(schema, len(types)))
        spooled = {
            name: stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
            for name in types
            if name != "keys"
        }
        further = ((name, _as_stored(values, types[name][0])) for name, values in extras.items())
        for name, values in chain(stored_arrays(schema, chunks), further):
            (spooled.get(name) or body).write(bytes_of(values))
            rows[name] += len(values)
            if name == "keys":
                progress(len(values))
        schema = final_schema() if final_schema else schema

        offsets = {"keys": 0}
        for name, column in spooled.items():
            offsets[name] = body.align()
            column.seek(0)
            while data := column.read(BLOCK_BYTES):
                body.write(data)
            column.close()
        arrays = {n: ArrayInfo(t, (rows[n], *shape), offsets[n]) for n, (t, shape) in types.items()}
        return body.finish(schema, shard, arrays)


def check_data_output(path: str, *, generated: bool = False, shard: bool = False) -> None:
    """Refuses to let a data file replace a file of another kind.

    Generated files, converted files and the shards of each are four kinds. A data file whose header is
    damaged belongs to all of them, since the cure is to make it again.
    """

    def is_same_kind(existing: IO[bytes]) -> bool:
        if existing.read(len(MAGIC)) != MAGIC:
            return False
        try:
            header = read_header(existing, path)
        except DenseDemoError as error:
            return not isinstance(error, NewerFormatError)
        return (header.schema.is_generated, header.shard is not None) == (generated, shard)

    kind = f"a file that {'gen-data' if generated else 'convert'} wrote"
    check_replaceable(path, f"a shard of {kind}" if shard else kind, is_same_kind)
