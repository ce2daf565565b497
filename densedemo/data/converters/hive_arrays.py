"""Tells Hive's arrays from its strings. In its text, an array of one item looks just like a string."""

from dataclasses import dataclass

import pyarrow.compute as pc

from densedemo.data.normalization import LIST_SEPARATOR, NEWEST_KEY_VERSION, NORMALIZATIONS
from densedemo.data.sources import typed_cells, values
from densedemo.data.sources.chunk import Chunk, quoted
from densedemo.data.sources.layout import HIVE_ITEMS
from densedemo.errors import DenseDemoError


@dataclass
class HiveArrays:
    """Reads one column of lists as arrays, or with a `separator` as strings, and refuses a wrong reading.

    Attributes:
        array: a cell with several items of an array.
        string: a cell that would have several items if it were a string.
    """

    name: str
    separator: str | None
    array: str = ""
    string: str = ""

    def read(self, chunk: Chunk, column: int) -> None:
        """Notes what the cells show, and makes arrays of them unless they are strings."""
        cells = chunk.as_written(column)
        has_several = pc.starts_with(cells, LIST_SEPARATOR)
        is_array = pc.or_(has_several, pc.equal(cells, ""))
        if not self.array and len(arrays := cells.filter(has_several)):
            self.array = arrays[0].as_py()
        if not self.string:
            others, rules = cells.filter(pc.invert(is_array)), NORMALIZATIONS[NEWEST_KEY_VERSION]
            lists = values.split(pc.utf8_trim_whitespace(others), rules, self.separator, False)
            several = values.select(others, typed_cells.list_lengths(lists) > 1)
            self.string = several[0].as_py() if len(several) else ""
        if self.separator in (None, HIVE_ITEMS):
            as_arrays = pc.binary_join_element_wise("", cells, LIST_SEPARATOR)
            chunk.replace_text(column, pc.if_else(is_array, cells, as_arrays))

    def merge(self, later: "HiveArrays") -> None:
        self.array, self.string = self.array or later.array, self.string or later.string

    def finish(self) -> None:
        if self.string and self.separator and self.array:
            raise DenseDemoError(
                f"{self.name} has arrays, such as {quoted(self.array)}, and --list_separator would cut "
                f"the one item of {quoted(self.string)}. Leave it out."
            )
        if self.string and not (self.separator or self.array):
            raise DenseDemoError(
                f"in {self.name}, {quoted(self.string)} may be an array of one item or a string of several. "
                'Name the --list_separator, which for arrays is the byte 2: "\\u0002" in a features file.'
            )
