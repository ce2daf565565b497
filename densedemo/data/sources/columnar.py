"""Streams the wanted columns of a Parquet or ORC file, and of Parquet only the wanted row groups."""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.orc
import pyarrow.parquet as pq

from densedemo.data.names import folded
from densedemo.data.sources.chunk import LONGEST_LIST
from densedemo.data.sources.decoding import LONGEST_LINE
from densedemo.data.sources.listing import LogFile
from densedemo.data.sources.nested import Field, fields_of
from densedemo.data.sources.source import Source
from densedemo.data.sources.typed_cells import has_text, is_list, stored_type, uuids_as_text
from densedemo.data.sources.typed_source import (
    CHUNK_VALUES,
    TOO_LARGE,
    TOO_LONG,
    Batch,
    TypedSource,
    largest,
)
from densedemo.errors import DenseDemoError

_CHUNK_BYTES = 1 << 26
# Parquet packs a run of equal items into a few bytes, and Arrow unpacks a list whole before its
# length can be seen. So beyond one for each row, a row group may hold this many items, or so many
# for each byte. Even the plainest list takes a few bytes until it is compressed, and one after that.
_ITEMS_OF_ANY_GROUP = 1 << 23
_ITEMS_PER_BYTE = 1 << 10
_BUFFER_ON_DISK, _BUFFER_IN_STORE = 1 << 18, 1 << 21  # bytes of each column that are read at once


def columnar_source(file: LogFile, start: bytes) -> Source | None:
    """Opens a file that begins as Parquet or ORC does, unless that is text, such as ORCID,name."""
    if all(byte >= ord(" ") or byte in b"\t\r\n" for byte in start[:64]):
        return None
    if start.startswith(b"PAR1"):
        return ParquetSource(file)
    return OrcSource(file) if start.startswith(b"ORC") else None


@dataclass(frozen=True)
class _Layout:
    """The columns of a schema, and the fields inside them by folded name."""

    schema: pa.Schema
    header: list[str]
    columns: list[Field]
    inner: dict[str, list[Field]]


@functools.lru_cache(maxsize=16)  # so that thousands of parts share one
def _layout_of(serialized: bytes) -> _Layout:
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    # The index that pandas saves is no column.
    columns = [field for field in fields_of(schema) if not field.name.startswith("__index_level_")]
    inner: dict[str, list[Field]] = {}
    for column in columns:
        for field in column.inner():
            inner.setdefault(folded(field.name), []).append(field)
    return _Layout(schema, [column.name.strip() for column in columns], columns, inner)


class _ColumnarSource(TypedSource):
    """What Parquet and ORC have in common: a schema of Arrow's, whose columns may be nested."""

    format: str

    def __init__(self, file: LogFile) -> None:
        super().__init__(file)
        with self._open() as raw:
            schema, self._rows = self._read_schema(raw)
            self._layout = _layout_of(schema.remove_metadata().serialize().to_pybytes())
        self.header, self.width = self._layout.header, len(self._layout.columns)
        self.has_rows = bool(self._rows)

    @abstractmethod
    def _read_schema(self, raw: IO[bytes]) -> tuple[pa.Schema, int]:
        """Returns the file's schema and its count of rows."""

    @abstractmethod
    def _read(
        self, raw: IO[bytes], fields: Mapping[int, Field], span: range | None, most_rows: int
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yields batches that hold these fields, each with the count of the file's rows before it."""

    def is_map(self, column: int) -> bool:
        return not self.is_constant(column) and bool(pa.types.is_map(self._field(column).type))

    def _inner_name(self, name: str, thorough: bool) -> str | None:
        fields = self._layout.inner.get(folded(name), [])
        exact = [field for field in fields if field.name == name]
        if len(fields) > 1 and len(exact) != 1:
            raise DenseDemoError(f"several fields of {self.path} are called {name!r}. Rename one.")
        return (exact or fields)[0].name if fields else None

    def _field(self, column: int) -> Field:
        if column < self.width:
            return self._layout.columns[column]
        name = self.name_of(column)
        return next(field for field in self._layout.inner[folded(name)] if field.name == name)

    def _batches(
        self, columns: Sequence[int], span: range | None, most_rows: int
    ) -> Iterator[Batch]:
        fields = {column: self._field(column) for column in columns}
        for column, field in fields.items():
            if not has_text(field.type):
                inner = [each.name for each in field.inner() if has_text(each.type)]
                cure = "Store each part that you need as a column of values, or of lists of values"
                cure = f"Name one of its fields, such as {inner[0]}" if inner else cure
                raise self._unusable(column, f"has nested values ({str(field.type)[:80]}). {cure}")
        done = 0
        with self._open() as raw:
            for before, batch in self._read(raw, fields, span, most_rows):
                done += batch.num_rows
                arrays = {column: self._values(batch, column, fields[column]) for column in fields}
                position = self.file.size * done // max(self._rows, done, 1)
                yield Batch(arrays, before, batch.num_rows, position)

    def _values(self, batch: pa.RecordBatch, column: int, field: Field) -> pa.Array:
        """Returns one field. A batch has its own order of columns, and several may have one name."""
        schema = self._layout.schema
        name = schema.field(field.column).name
        in_file, in_batch = (sorted(s.get_all_field_indices(name)) for s in (schema, batch.schema))
        if len(in_batch) != len(in_file):
            raise self._unusable(column, "has the name of another. Rename one")
        return field.values_in(batch.column(in_batch[in_file.index(field.column)]))

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            with self.file.open(buffering=0) as raw:
                yield raw
        except (MemoryError, pa.ArrowCapacityError) as error:
            raise DenseDemoError(
                f"some rows of {self.path} are too large to unpack ({error}). Shorten its lists."
            ) from error
        except (pa.ArrowException, OSError, UnicodeError) as error:
            reason = " ".join(str(error).split())
            raise DenseDemoError(
                f"the {self.format} file {self.path} is cut short or corrupt ({reason}). Copy it again."
            ) from error


class OrcSource(_ColumnarSource):
    """An ORC file, which is read a stripe at a time."""

    format = "ORC"

    def _read_schema(self, raw: IO[bytes]) -> tuple[pa.Schema, int]:
        orc = pyarrow.orc.ORCFile(raw)
        return orc.schema, orc.nrows

    def _read(
        self, raw: IO[bytes], fields: Mapping[int, Field], span: range | None, most_rows: int
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        orc, all_names = pyarrow.orc.ORCFile(raw), self._layout.schema.names
        names = list(dict.fromkeys(all_names[f.column] for f in fields.values())) or all_names[:1]
        rows, before = min(most_rows, CHUNK_VALUES // len(names) or 1), 0
        for number in range(orc.nstripes):
            stripe = orc.read_stripe(number, names)
            for first in range(0, len(stripe), rows):
                yield before + first, stripe.slice(first, rows)
            before += len(stripe)


class ParquetSource(_ColumnarSource):
    """A Parquet file."""

    format = "Parquet"
    _footer: pq.FileMetaData = None

    def release(self) -> None:
        self._footer = None

    def group_sizes(self, columns: Sequence[int]) -> list[int]:
        footer, leaves = self._metadata(), [self._field(i).leaf for i in self._stored(columns)]
        groups = map(footer.row_group, range(footer.num_row_groups))
        return [max(g.num_rows, sum(g.column(leaf).num_values for leaf in leaves)) for g in groups]

    def bounds(self, column: int) -> tuple[pa.Array, pa.Array] | None:
        if self.is_constant(column):
            return None
        field, footer = self._field(column), self._metadata()
        kind = stored_type(field.type)
        is_ordered = (
            pa.types.is_integer(kind) or pa.types.is_date(kind) or pa.types.is_timestamp(kind)
        )
        if not (is_ordered or pa.types.is_string(kind) or pa.types.is_large_string(kind)):
            return None  # Floats are left out, because their statistics do not count NaN.
        pairs: list[tuple[object, object]] = []
        with suppress(ValueError, OverflowError, TypeError):  # Python has no type for some times.
            for number in range(footer.num_row_groups):
                seen = footer.row_group(number).column(field.leaf).statistics
                is_known = seen and seen.has_min_max and seen.has_null_count and not seen.null_count
                # Text is compared as numbers or times, and so not in the order of its statistics.
                is_known = is_known and (is_ordered or seen.min == seen.max)
                pairs.append((seen.min, seen.max) if is_known else (None, None))
            lows, highs = (pa.array(side, kind) for side in zip(*pairs, strict=True))
            return lows, highs
        return None

    def _metadata(self) -> pq.FileMetaData:
        if (footer := self._footer) is None:
            with self._open() as raw:
                footer = self._footer = pq.read_metadata(raw)
        return footer

    def _read_schema(self, raw: IO[bytes]) -> tuple[pa.Schema, int]:
        parquet = pq.ParquetFile(raw)
        self._footer = parquet.metadata
        return parquet.schema_arrow, parquet.metadata.num_rows

    def _read(
        self, raw: IO[bytes], fields: Mapping[int, Field], span: range | None, most_rows: int
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        footer = self._metadata()
        groups = range(footer.num_row_groups) if span is None else span
        rows = min(most_rows, self._rows_at_once(raw, fields, groups))
        before = sum(footer.row_group(number).num_rows for number in range(groups.start))
        paths = [
            footer.schema.column(leaf).path for field in fields.values() for leaf in field.needs
        ]
        paths = list(dict.fromkeys(paths)) or [footer.schema.column(0).path]
        for batch in self._parquet(raw).iter_batches(rows, list(groups), paths, use_threads=False):
            yield before, batch
            before += batch.num_rows

    def _values(self, batch: pa.RecordBatch, column: int, field: Field) -> pa.Array:
        values = super()._values(batch, column, field)
        # Older versions of Arrow read a UUID as plain bytes, so this goes by what the file says.
        is_uuid = self._metadata().schema.column(field.leaf).logical_type.type == "UUID"
        return uuids_as_text(values) if is_uuid or field.is_marked_uuid else values

    def _parquet(self, raw: IO[bytes], **options: object) -> pq.ParquetFile:
        size = _BUFFER_IN_STORE if self.file.is_remote else _BUFFER_ON_DISK
        return pq.ParquetFile(
            raw, metadata=self._metadata(), buffer_size=size, pre_buffer=False, **options
        )

    def _rows_at_once(self, raw: IO[bytes], fields: Mapping[int, Field], groups: range) -> int:
        """Returns how many rows fit a chunk, by the sizes that the file states.

        A column whose sizes are past the limits is refused before it is read.
        """
        fewest = CHUNK_VALUES
        for number in groups:
            group = self._metadata().row_group(number)
            if not (rows := group.num_rows):
                continue
            values = size = 1
            for column, field in fields.items():
                part = group.column(field.leaf)
                if part.num_values > rows * LONGEST_LIST:
                    raise self._unusable(column, TOO_LONG)
                unpacked = part.total_uncompressed_size
                stored = min(unpacked, rows + part.total_compressed_size)
                if part.num_values - rows > max(_ITEMS_OF_ANY_GROUP, _ITEMS_PER_BYTE * stored):
                    raise self._unusable(
                        column,
                        f"packs {part.num_values:,} items into {stored:,} bytes, and the limit is "
                        f"{_ITEMS_PER_BYTE:,} for each byte. Shorten its lists",
                    )
                if unpacked > 2 * LONGEST_LINE * part.num_values:
                    raise self._unusable(column, TOO_LARGE)
                has_words = part.physical_type == "BYTE_ARRAY" and part.has_dictionary_page
                if has_words and unpacked * part.num_values > _CHUNK_BYTES:
                    longest = self._longest_word(raw, number, column, field)
                    unpacked = max(unpacked, longest * part.num_values)
                values += part.num_values
                size += unpacked
            fewest = min(fewest, rows * CHUNK_VALUES // values, rows * _CHUNK_BYTES // size)
        return max(fewest, 1)

    def _longest_word(self, raw: IO[bytes], group: int, column: int, field: Field) -> int:
        """Returns the most bytes of an entry in the row group's dictionary, which every row may repeat."""
        paths = [self._metadata().schema.column(leaf).path for leaf in field.needs]
        parquet = self._parquet(raw, read_dictionary=[field.leaf])
        batch = next(parquet.iter_batches(1, [group], paths, use_threads=False))
        values = super()._values(batch, column, field)
        values = values.flatten() if is_list(values.type) else values
        is_encoded = pa.types.is_dictionary(values.type)
        longest = largest(pc.binary_length(values.dictionary)) if is_encoded else 0
        if longest > LONGEST_LINE:
            raise self._unusable(column, TOO_LARGE)
        return longest
