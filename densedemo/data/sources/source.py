"""What the converters need of a log, whatever its format, and opening one."""

import os
from collections.abc import Collection, Hashable, Iterator
from typing import Protocol

from densedemo.data.sources.chunk import Chunk
from densedemo.data.sources.columnar import ColumnarSource, columnar_format
from densedemo.data.sources.layout import Hints
from densedemo.data.sources.text import TextSource
from densedemo.errors import DenseDemoError


class Source(Hashable, Protocol):
    """One log, as a table of text.

    Attributes:
        unit: what a message counts to locate a bad row: "line" or "row".
        width: the number of columns.
        header: their names, if it has any.
        header_in_doubt: whether its first row may as well be a header as data.
        title: the rows of text above the header, or above the data.
        delimiter: what separates the cells of text; "" in other formats.
    """

    path: str
    unit: str
    width: int
    header: list[str] | None
    header_in_doubt: bool
    title: tuple[list[str], ...]
    delimiter: str

    def first_cells(self, column: int) -> list[str]:
        """Returns a column's cells in the first rows, from which the converters tell what it holds."""

    def chunks(self, columns: Collection[int]) -> Iterator[tuple[Chunk, int]]:
        """Yields chunks that have at least these columns, each with the count of bytes read so far."""


def open_source(path: str, hints: Hints, encoding: str | None) -> Source:
    """Opens a log, whose format is told from its content and not from its name."""
    if not os.path.exists(path):
        raise DenseDemoError(f"{path} does not exist. Check the name.")
    if not os.path.isfile(path):
        raise DenseDemoError(f"{path} is a folder or a pipe. Name the files themselves, or a glob.")
    columnar = columnar_format(path)
    source = ColumnarSource(path, columnar) if columnar else TextSource(path, hints, encoding)
    if not source.width or not (source.header or source.first_cells(0)):
        raise DenseDemoError(f"{path} is empty: it has no rows. Check the name, or copy it again.")
    return source
