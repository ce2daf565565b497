"""Streams a Parquet file as the text that a CSV of it would hold, so that both convert alike."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from densedemo.data.convert.chunk import Chunk
from densedemo.data.convert.layout import SAMPLE_ROWS
from densedemo.errors import DenseDemoError

LIST_SEPARATOR = "\x01"  # goes before each item of a list column
_CHUNK_CELLS = 1 << 19


class ParquetSource:
    unit = "row"
    delimiter = ""

    def __init__(self, path: str) -> None:
        self.path = path
        with self._open() as file:
            self._names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
            first = next(file.iter_batches(SAMPLE_ROWS, columns=self._names), None)
            columns = [_as_text(column).to_pylist() for column in first.columns] if first else []
        self.header: list[str] | None = [name.strip() for name in self._names]
        self.width = len(self._names)
        self.sample = [[cell.strip() for cell in row] for row in zip(*columns, strict=True)]

    def chunks(self) -> Iterator[tuple[Chunk, int]]:
        with self._open() as file:
            size, done = os.path.getsize(self.path), 0
            step = max(1, _CHUNK_CELLS // self.width)
            for batch in file.iter_batches(step, columns=self._names, use_threads=False):
                numbers = partial(range, done + 1, done + 1 + len(batch))
                done += len(batch)
                chunk = Chunk([_as_text(c) for c in batch.columns], self.header, numbers, [])
                yield chunk, size * done // file.metadata.num_rows

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with (
                open(self.path, "rb") as raw,
                pq.ParquetFile(raw, buffer_size=1 << 18, pre_buffer=False) as file,
            ):
                yield file
        except (pa.ArrowException, OSError) as error:
            raise DenseDemoError(
                f"{self.path} is a Parquet file that is cut short or corrupt ({error}). "
                "Copy it again."
            ) from error


def _as_text(column: pa.Array) -> pa.Array:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _as_text(column.dictionary_decode())
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lists = column.cast(pa.list_(kind.value_type))
        items = pa.ListArray.from_arrays(lists.offsets, _as_text(lists.values))
        joined = pc.binary_join(items, LIST_SEPARATOR)
        marked = pc.binary_join_element_wise("", joined, LIST_SEPARATOR)
        return pc.if_else(pc.equal(joined, ""), "", marked)
    if pa.types.is_floating(kind):  # whole numbers in full, not as 1e+10
        column = pc.if_else(pc.is_nan(column), None, column)
        wide = column.cast(pa.float64())
        whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**63))
        digits = pc.if_else(whole, wide, None).cast(pa.int64()).cast(pa.string())
        return pc.coalesce(digits, column.cast(pa.string()), "")
    try:
        return column.cast(pa.string()).fill_null("")
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # structs, maps and raw bytes
        return pa.array(["" if c is None else str(c) for c in column.to_pylist()], "string")
