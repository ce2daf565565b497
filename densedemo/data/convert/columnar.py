"""Streams a Parquet or ORC file as the text that a CSV of it would hold, so that all convert alike."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.orc
import pyarrow.parquet as pq

from densedemo.data.convert.chunk import Chunk, Dialect, one_item_as_value
from densedemo.data.convert.layout import SAMPLE_ROWS
from densedemo.data.convert.spelling import LIST_SEPARATOR
from densedemo.errors import DenseDemoError

_CHUNK_CELLS = 1 << 19
_LARGEST_EXACT = {pa.float32(): 2**24, pa.float64(): 2**53}


def columnar_format(path: str) -> str | None:
    """By the file's first bytes, unless they are text, such as the header ORCID,name."""
    with open(path, "rb") as file:
        start = file.read(64)
    if all(byte >= ord(" ") or byte in b"\t\r\n" for byte in start):
        return None
    return "Parquet" if start.startswith(b"PAR1") else "ORC" if start.startswith(b"ORC") else None


class ColumnarSource:
    unit = "row"
    delimiter = ""
    title: tuple[list[str], ...] = ()

    def __init__(self, path: str, file_format: str) -> None:
        self.path, self._format = path, file_format
        with self._open() as raw:
            names, self._rows = self._describe(raw)
            self._names = [name for name in names if not name.startswith("__index_level_")]
            first = next(iter(self._batches(raw, SAMPLE_ROWS)), None)
            texts = map(_as_text, first.columns if first else [])
            columns = [one_item_as_value(column).to_pylist() for column in texts]
        self.header: list[str] | None = [name.strip() for name in self._names]
        self.width = len(self._names)
        self.sample = [[cell.strip() for cell in row] for row in zip(*columns, strict=True)]

    def chunks(self) -> Iterator[tuple[Chunk, int]]:
        with self._open() as raw:
            size, done = os.path.getsize(self.path), 0
            for batch in self._batches(raw, max(1, _CHUNK_CELLS // self.width)):
                numbers = partial(range, done + 1, done + 1 + len(batch))
                done += len(batch)
                inexact = frozenset(i for i, c in enumerate(batch.columns) if _is_inexact(c))
                columns = [_as_text(column) for column in batch.columns]
                dialect = Dialect(blank_rows=True, inexact=inexact)
                yield Chunk(columns, self.header, numbers, [], dialect), size * done // self._rows

    def _describe(self, raw: IO[bytes]) -> tuple[list[str], int]:
        """The names of the columns, and the count of rows."""
        if self._format == "ORC":
            orc = pyarrow.orc.ORCFile(raw)
            return orc.schema.names, orc.nrows
        parquet = pq.ParquetFile(raw)
        return parquet.schema_arrow.names, parquet.metadata.num_rows

    def _batches(self, raw: IO[bytes], rows: int) -> Iterable[pa.RecordBatch]:
        if self._format == "ORC":
            orc = pyarrow.orc.ORCFile(raw)
            stripes = (orc.read_stripe(i, self._names) for i in range(orc.nstripes))
            return (s.slice(first, rows) for s in stripes for first in range(0, len(s), rows))
        parquet = pq.ParquetFile(raw, buffer_size=1 << 18, pre_buffer=False)
        return parquet.iter_batches(rows, columns=self._names, use_threads=False)

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            with open(self.path, "rb") as raw:
                yield raw
        except (pa.ArrowException, OSError) as error:
            raise DenseDemoError(
                f"the {self._format} file {self.path} is cut short or corrupt ({error}). "
                "Copy it again."
            ) from error


def _is_list(kind: pa.DataType) -> bool:
    tests = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(test(kind) for test in tests)


def _is_inexact(column: pa.Array) -> bool:
    if _is_list(column.type):
        return _is_inexact(column.flatten())
    limit = _LARGEST_EXACT.get(column.type)
    return bool(limit and (pc.max(pc.abs(column)).as_py() or 0) > limit)


def _as_text(column: pa.Array) -> pa.Array:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _as_text(column.dictionary_decode())
    if _is_list(kind):
        lists = column.cast(pa.list_(kind.value_type))
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
        items = pa.ListArray.from_arrays(offsets, _as_text(lists.flatten()))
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
