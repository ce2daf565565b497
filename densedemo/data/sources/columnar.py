"""Streams the wanted columns of a Parquet or ORC file as text, so that all formats convert alike."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.orc
import pyarrow.parquet as pq

from densedemo.data.sources.chunk import LONGEST_LIST, Chunk, Dialect, one_item_as_value
from densedemo.data.sources.decoding import LONGEST_LINE
from densedemo.data.sources.layout import SAMPLE_ROWS
from densedemo.data.sources.source import Source
from densedemo.data.sources.typed_cells import Cells, as_cells, has_text, is_list, stored_type
from densedemo.errors import DenseDemoError

_CHUNK_VALUES = 1 << 19
_CHUNK_BYTES = 1 << 26
# Parquet packs a run of equal items into a few bytes, and Arrow unpacks a list whole before its
# length can be seen. So beyond one for each row, a row group may hold this many items, or so many
# for each byte. Even the plainest list takes a few bytes until it is compressed, and one after that.
_ITEMS_OF_ANY_GROUP = 1 << 23
_ITEMS_PER_BYTE = 1 << 10
_TOO_LONG = f"has a list of more than the limit of {LONGEST_LIST:,} items. Shorten it"
_TOO_LARGE = f"has a value of more than the limit of {LONGEST_LINE:,} bytes. Shorten it"


class _UnusableColumnError(DenseDemoError):
    """A column cannot be read. That does no harm as long as nobody names it."""


def columnar_format(path: str) -> str | None:
    """Returns "Parquet" or "ORC" by the file's first bytes, unless they are text, such as ORCID,name."""
    with open(path, "rb") as file:
        start = file.read(64)
    if all(byte >= ord(" ") or byte in b"\t\r\n" for byte in start):
        return None
    return "Parquet" if start.startswith(b"PAR1") else "ORC" if start.startswith(b"ORC") else None


class ColumnarSource(Source):
    """A Parquet or ORC file."""

    unit = "row"

    def __init__(self, path: str, file_format: str) -> None:
        self.path, self._format = path, file_format
        with self._open() as raw:
            if file_format == "ORC":
                orc = pyarrow.orc.ORCFile(raw)
                self._schema, self._rows = orc.schema, orc.nrows
            else:
                parquet = pq.ParquetFile(raw)
                self._schema, self._rows = parquet.schema_arrow, parquet.metadata.num_rows
            names = self._schema.names
        # For each column, its place in the schema. The index that pandas saves is no column.
        self._fields = [i for i, name in enumerate(names) if not name.startswith("__index_level_")]
        self._names = [names[i] for i in self._fields]
        self.header = [name.strip() for name in self._names]
        self.width = len(self._fields)
        self._first_cells: dict[int, list[str]] = {}

    def first_cells(self, column: int) -> list[str]:
        """Returns a column's cells in the first rows, or none if the column cannot be used."""
        if column not in self._first_cells:
            self._first_cells[column] = []
            with suppress(_UnusableColumnError), self._open() as raw:
                if first := next(self._batches(raw, [column], SAMPLE_ROWS), None):
                    texts = one_item_as_value(first[column].texts).to_pylist()
                    self._first_cells[column] = [text.strip() for text in texts]
        return self._first_cells[column]

    def chunks(self, columns: Collection[int]) -> Iterator[tuple[Chunk, int]]:
        """Yields chunks of these columns alone, each with the share of the file's bytes read so far."""
        with self._open() as raw:
            size = os.path.getsize(self.path)
            done = 0
            for cells in self._batches(raw, sorted(set(columns))):
                texts = {i: column.texts for i, column in cells.items()}
                first = done + 1
                done += len(next(iter(texts.values())))
                numbers = partial(range, first, done + 1)
                chunk = Chunk(texts, self.header, numbers, [], Dialect(blank_rows=True))
                for i, column in cells.items():
                    if column.unreadable is not None:
                        chunk.unreadable[i] = column.unreadable, column.wanted
                    if column.inexact is not None:
                        chunk.inexact[i] = column.inexact
                yield chunk, size * done // max(self._rows, done, 1)

    def _batches(
        self, raw: IO[bytes], columns: Sequence[int], most_rows: int = _CHUNK_VALUES
    ) -> Iterator[dict[int, Cells]]:
        """Yields these columns as text, for some rows at a time."""
        fields = [self._schema.field(self._fields[column]) for column in columns]
        for column, field in zip(columns, fields, strict=True):
            if not has_text(field.type):
                raise self._unusable(
                    column,
                    f"has nested values ({str(field.type)[:80]}). Store each part that you need as "
                    "a column of values, or of lists of values",
                )
        names = list(dict.fromkeys(field.name for field in fields))
        if self._format == "ORC":
            orc = pyarrow.orc.ORCFile(raw)
            rows = min(most_rows, _CHUNK_VALUES // len(names) or 1)
            stripes = (orc.read_stripe(i, names) for i in range(orc.nstripes))
            batches = (s.slice(first, rows) for s in stripes for first in range(0, len(s), rows))
        else:
            parquet = pq.ParquetFile(raw, buffer_size=1 << 18, pre_buffer=False)
            rows = min(most_rows, self._rows_at_once(raw, parquet.metadata, columns))
            batches = parquet.iter_batches(rows, columns=names, use_threads=False)
        for batch in batches:
            yield {column: self._cells(batch, column) for column in columns}

    def _cells(self, batch: pa.RecordBatch, column: int) -> Cells:
        """Returns one column as text. A batch has its own order of columns, and several may have one name."""
        field, name = self._fields[column], self._names[column]
        in_file, in_batch = (s.get_all_field_indices(name) for s in (self._schema, batch.schema))
        if len(in_batch) != len(in_file):
            raise self._unusable(column, "has the name of another. Rename one")
        array = batch.column(sorted(in_batch)[sorted(in_file).index(field)])
        plain = array.storage if isinstance(array, pa.ExtensionArray) else array
        if is_list(plain.type) and _largest(pc.list_value_length(plain)) > LONGEST_LIST:
            raise self._unusable(column, _TOO_LONG)
        try:
            cells = as_cells(array)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise self._unusable(column, f"has no text ({error}). Store it as text") from error
        if not is_list(plain.type) and _largest(pc.binary_length(cells.texts)) > LONGEST_LINE:
            raise self._unusable(column, _TOO_LARGE)
        return cells

    def _rows_at_once(self, raw: IO[bytes], file: pq.FileMetaData, columns: Sequence[int]) -> int:
        """Returns how many rows fit a chunk, by the sizes that the file states.

        A column whose sizes are past the limits is refused before it is read.
        """
        leaves = [0, *accumulate(_leaf_count(field.type) for field in self._schema)]
        fewest = _CHUNK_VALUES
        for number in range(file.num_row_groups):
            group = file.row_group(number)
            if not (rows := group.num_rows):
                continue
            values = size = 1
            for column in columns:
                leaf = leaves[self._fields[column]]
                part = group.column(leaf)
                if part.num_values > rows * LONGEST_LIST:
                    raise self._unusable(column, _TOO_LONG)
                unpacked = part.total_uncompressed_size
                stored = min(unpacked, rows + part.total_compressed_size)
                if part.num_values - rows > max(_ITEMS_OF_ANY_GROUP, _ITEMS_PER_BYTE * stored):
                    raise self._unusable(
                        column,
                        f"packs {part.num_values:,} items into {stored:,} bytes, and the limit is "
                        f"{_ITEMS_PER_BYTE:,} for each byte. Shorten its lists",
                    )
                if unpacked > 2 * LONGEST_LINE * part.num_values:
                    raise self._unusable(column, _TOO_LARGE)
                has_words = part.physical_type == "BYTE_ARRAY" and part.has_dictionary_page
                if has_words and unpacked * part.num_values > _CHUNK_BYTES:
                    longest = self._longest_word(raw, file, number, column, leaf)
                    unpacked = max(unpacked, longest * part.num_values)
                values += part.num_values
                size += unpacked
            fewest = min(fewest, rows * _CHUNK_VALUES // values, rows * _CHUNK_BYTES // size)
        return max(fewest, 1)

    def _longest_word(
        self, raw: IO[bytes], file: pq.FileMetaData, group: int, column: int, leaf: int
    ) -> int:
        """Returns the most bytes of an entry in the row group's dictionary, which every row may repeat."""
        name = self._names[column]
        parquet = pq.ParquetFile(
            raw, metadata=file, read_dictionary=[leaf], buffer_size=1 << 18, pre_buffer=False
        )
        longest = 0
        for array in next(parquet.iter_batches(1, [group], [name], use_threads=False)).columns:
            values = array.flatten() if is_list(array.type) else array
            if pa.types.is_dictionary(values.type):
                longest = max(longest, _largest(pc.binary_length(values.dictionary)))
        if longest > LONGEST_LINE:
            raise self._unusable(column, _TOO_LARGE)
        return longest

    def _unusable(self, column: int, complaint: str) -> DenseDemoError:
        name = self._names[column]
        return _UnusableColumnError(f"{self.path}: column {column + 1} ({name}) {complaint}.")

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            with open(self.path, "rb") as raw:
                yield raw
        except (MemoryError, pa.ArrowCapacityError) as error:
            raise DenseDemoError(
                f"some rows of {self.path} are too large to unpack ({error}). Shorten its lists."
            ) from error
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise DenseDemoError(
                f"the {self._format} file {self.path} is cut short or corrupt ({error}). "
                "Copy it again."
            ) from error


def _largest(numbers: pa.Array) -> int:
    return pc.max(numbers).as_py() or 0


def _leaf_count(kind: pa.DataType) -> int:
    """Returns how many of Parquet's own columns store a column of this type."""
    kind = stored_type(kind)
    return sum(_leaf_count(kind.field(i).type) for i in range(kind.num_fields)) or 1
