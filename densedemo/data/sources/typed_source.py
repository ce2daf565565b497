"""What the logs whose columns have types share: Parquet, ORC and TFRecord."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from densedemo.data.sources.chunk import LONGEST_LIST, Chunk, Dialect, one_item_as_value
from densedemo.data.sources.decoding import LONGEST_LINE
from densedemo.data.sources.layout import SAMPLE_ROWS
from densedemo.data.sources.listing import LogFile
from densedemo.data.sources.source import Source
from densedemo.data.sources.typed_cells import as_cells, is_list, is_number, is_words, plain
from densedemo.errors import DenseDemoError

CHUNK_VALUES = 1 << 20
TOO_LONG = f"has a list of more than the limit of {LONGEST_LIST:,} items. Shorten it"
TOO_LARGE = f"has a value of more than the limit of {LONGEST_LINE:,} bytes. Shorten it"
_DIALECT = Dialect(blank_rows=True, is_typed=True)


class _UnusableColumnError(DenseDemoError):
    """A column cannot be read. That does no harm as long as nobody names it."""


class Batch(NamedTuple):
    """Some consecutive rows, by column. `position` counts the bytes of the file that are done with."""

    arrays: dict[int, pa.Array]
    rows_before: int
    rows: int
    position: int


class TypedSource(Source):
    """A log that gives Arrow's arrays. Their cells mean what the same rows would mean as text."""

    unit = "row"

    def __init__(self, file: LogFile) -> None:
        super().__init__(file)
        self._samples: dict[int, list[str]] = {}

    @abstractmethod
    def _batches(
        self, columns: Sequence[int], span: range | None, most_rows: int
    ) -> Iterator[Batch]:
        """Yields these columns, for at most so many rows at a time."""

    def _first_cells(self, column: int) -> list[str]:
        """Returns a column's cells in the first rows, or none if the column cannot be used."""
        if column not in self._samples:
            self._samples[column] = []
            with suppress(_UnusableColumnError):
                for batch in self._batches([column], None, SAMPLE_ROWS):
                    cells = as_cells(self._checked(column, batch.arrays[column]))
                    self._samples[column] = [
                        t.strip() for t in one_item_as_value(cells.texts).to_pylist()
                    ]
                    break
        return self._samples[column]

    def _chunks(
        self, columns: Sequence[int], span: range | None, most_rows: int
    ) -> Iterator[tuple[Chunk, int]]:
        for arrays, before, rows, position in self._batches(
            columns, span, min(most_rows, CHUNK_VALUES)
        ):
            checked = {column: self._checked(column, array) for column, array in arrays.items()}
            numbers = partial(range, before + 1, before + rows + 1)
            yield Chunk(checked, self.names, numbers, [], _DIALECT, rows), position

    def _checked(self, column: int, array: pa.Array) -> pa.Array:
        """Returns an array without wrappers, and refuses one that passes a limit or has no text."""
        array = plain(array)
        if is_list(array.type) and largest(pc.list_value_length(array)) > LONGEST_LIST:
            raise self._unusable(column, TOO_LONG)
        may_be_large = is_words(array.type) and array.get_total_buffer_size() > LONGEST_LINE
        if may_be_large and largest(pc.binary_length(array.cast(pa.large_binary()))) > LONGEST_LINE:
            raise self._unusable(column, TOO_LARGE)
        try:
            if not is_number(array.type):
                as_cells(array[:1])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise self._unusable(column, f"has no text ({error}). Store it as text") from error
        return array

    def _unusable(self, column: int, complaint: str) -> DenseDemoError:
        return _UnusableColumnError(f"{self.path}: {self.names.title(column)} {complaint}.")


def largest(numbers: pa.Array) -> int:
    return pc.max(numbers).as_py() or 0
