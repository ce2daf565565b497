"""Streams samples into a data file."""

import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from densedemo.data.header import BLOCK_BYTES, ArrayInfo, Header, ShardInfo, room_for_header
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema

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
        self.write(bytes(-self.size % _ARRAY_ALIGNMENT))
        return self.size


def write_samples(
    path: Path,
    schema: Schema,
    chunks: Iterable[Samples],
    shard: ShardInfo | None = None,
    extras: Mapping[str, np.ndarray] | None = None,
    progress: Callable[[int], object] = lambda samples: None,
) -> Header:
    """Writes `path` in place, so take it from `files.staged`. `extras` are further int64 arrays.

    Keys go straight to the file. The other columns are spooled to temporary files beside it, as
    their offsets are not known before the last chunk.
    """
    extras = extras or {}
    types = schema.columns()
    for name, (items, dtype) in schema.ragged_columns().items():
        types |= {f"{name}/ends": ("int64", ()), items: (dtype, ())}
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

        def append(name: str, values: np.ndarray) -> None:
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
        header = Header(
            rows["keys"], schema, shard, arrays, body_offset, body.size, zlib.crc32(checksums)
        )
        file.seek(0)
        file.write(header.encode())
    return header
