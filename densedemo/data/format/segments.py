"""Samples that were converted apart, and their joining into one data file."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from densedemo.arrays import Array
from densedemo.data.format.header import BLOCK_BYTES, ArrayInfo, Header, room_for_header
from densedemo.data.format.writer import Body, bytes_of, stored_arrays
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError

# From so many bytes in a chunk on, an array gets a file of its own, which goes as soon as it is joined.
_LARGE_ARRAY = 1 << 18


@dataclass(frozen=True)
class Segment:
    """Consecutive samples in local files.

    Attributes:
        path: the file that the arrays share.
        extents: for each array of the schema, the offset and the length of each of its pieces, in bytes.
        own_files: the temporary files of the large arrays, which can be read only once.
    """

    path: Path
    extents: Mapping[str, Array]
    own_files: Mapping[str, Path] = field(default_factory=dict)

    @classmethod
    def spool(cls, path: Path, schema: Schema, chunks: Iterable[Samples]) -> "Segment":
        """Writes the chunks to new files as they come. Their names begin with `path`."""
        extents: dict[str, list[tuple[int, int]]] = {}
        own_files: dict[str, Path] = {}
        for name, values in stored_arrays(schema, chunks):
            if name not in extents and values.nbytes >= _LARGE_ARRAY:
                own_files[name] = path.with_name(f"{path.name}-{len(own_files)}")
            with open(own_files.get(name, path), "ab") as file:
                extents.setdefault(name, []).append((file.tell(), file.write(bytes_of(values))))
        return cls(path, {name: np.array(pieces) for name, pieces in extents.items()}, own_files)

    @classmethod
    def of_file(cls, path: Path, header: Header) -> "Segment":
        """Returns all samples of a data file."""
        extents = {
            name: np.array([(header.body_offset + info.offset, info.shape[0] * info.row_bytes)])
            for name, info in header.arrays.items()
        }
        return cls(path, extents)

    def blocks(self, name: str) -> Iterator[bytes]:
        """Yields the bytes of one array."""
        if name not in self.extents:  # It has no rows.
            return
        with open(path := self.own_files.get(name, self.path), "rb") as file:
            for offset, length in self.extents[name]:
                file.seek(offset)
                for done in range(0, length, BLOCK_BYTES):
                    wanted = min(length - done, BLOCK_BYTES)
                    if len(block := file.read(wanted)) < wanted:
                        raise DenseDemoError(f"{path} was cut short while in use. Try again.")
                    yield block
        if name in self.own_files:
            path.unlink()


def join(
    path: Path,
    schema: Schema,
    segments: Sequence[Segment],
    final: Schema,
    progress: Callable[[int], object],
) -> Header:
    """Writes the very file that `write_samples` would for these samples. `final` is the schema to store.

    `progress` is called with 0 for each block, to show that the work goes on.
    """
    types, arrays = schema.arrays(), {}
    all_ends = {f"{name}/ends" for name in schema.ragged_columns()}
    with open(path, "wb") as file:
        body = Body(file, room_for_header(schema, len(types)))
        for name, (dtype, shape) in types.items():
            offset = body.align()
            for block in (
                _continued_ends(segments, name) if name in all_ends else _all(segments, name)
            ):
                body.write(block)
                progress(0)
            # The keys of a schema without single features take no bytes, and so tell no count.
            row_bytes = ArrayInfo(dtype, (0, *shape), 0).row_bytes
            arrays[name] = ArrayInfo(
                dtype, ((body.size - offset) // (row_bytes or 1), *shape), offset
            )
        if not schema.slots:
            samples, keys = arrays[min(all_ends)].shape[0], arrays["keys"]
            arrays["keys"] = ArrayInfo(keys.dtype, (samples, *keys.shape[1:]), 0)
        return body.finish(final, None, arrays)


def _all(segments: Sequence[Segment], name: str) -> Iterator[bytes]:
    return (block for segment in segments for block in segment.blocks(name))


def _continued_ends(segments: Sequence[Segment], name: str) -> Iterator[bytes]:
    """Yields where each list ends among the items of all segments. A segment counts only its own."""
    last = 0
    for segment in segments:
        before = last
        for block in segment.blocks(name):
            ends = (np.frombuffer(block, "<i8") + before).astype("<i8", copy=False)
            last = int(ends[-1])
            yield ends.tobytes()
