"""What the converters need of a log, whatever its format: its rows, and its columns by name or number."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

from densedemo import console
from densedemo.data.names import folded
from densedemo.data.normalization import MISSING
from densedemo.data.sources.chunk import Chunk
from densedemo.data.sources.layout import column_number, without_type
from densedemo.errors import DenseDemoError

_COLUMNS_SHOWN = 6


class Source(ABC):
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
    header_in_doubt = False
    title: tuple[list[str], ...] = ()
    delimiter = ""

    @abstractmethod
    def first_cells(self, column: int) -> list[str]:
        """Returns a column's cells in the first rows, from which the converters tell what it holds."""

    @abstractmethod
    def chunks(self, columns: Collection[int]) -> Iterator[tuple[Chunk, int]]:
        """Yields chunks that have at least these columns, each with the count of bytes read so far."""

    def first_values(self, column: int) -> list[str]:
        """Returns those of the first cells that are neither blank nor a word for that, such as NA."""
        return [cell for cell in self.first_cells(column) if cell.lower() not in MISSING]

    def find_column(self, flag: str, name: str, advice: str = "") -> int:
        """Returns the index of the column with this name, in any letter case, or else this number from 1."""
        matches = self._columns_called(name)
        if len(matches) > 1:
            numbers = " and ".join(str(i + 1) for i in matches)
            raise DenseDemoError(
                f"columns {numbers} of {self.path} are called {name!r}. Use a number."
            )
        if matches or 1 <= column_number(name) <= self.width:
            return matches[0] if matches else column_number(name) - 1
        raise self.no_column(flag, name, advice)

    def no_column(self, flag: str, name: str, advice: str = "") -> DenseDemoError:
        """Returns the error for a column that `--<flag>` names and the log lacks."""
        if self.header:
            choice = f"Its columns are: {', '.join(self.header)}."
        else:
            choice = f"No header was found, so give numbers from 1 to {self.width}."
        message = f"{self.path} has no column {name!r} for --{flag}. {choice} {advice}"
        return DenseDemoError(message.rstrip())

    def has_column(self, name: str) -> bool:
        return bool(self._columns_called(name))

    def has_names(self) -> bool:
        """Returns whether the log has a header, and not just the numbers that pandas writes for one."""
        return any(name and not name.isdecimal() for name in self.header or ())

    def check_numbers_are_clear(self, numbers: Collection[str]) -> None:
        """Refuses a "2" that is the name of one column and the number of another, in a header of digits.

        They are taken for names if all are in the header, and one of them, such as pandas's 0, can be
        no number.
        """
        names = {n: matches[0] for n in numbers if (matches := self._columns_called(n))}
        in_range = [name for name in names if 1 <= column_number(name) <= self.width]
        if len(in_range) < len(names) == len(set(numbers)):
            return
        for name in in_range:
            if (number := names[name] + 1) != column_number(name):
                raise DenseDemoError(
                    f"in {self.path}, {name} is the name of column {number} and the number of column "
                    f"{name}. Write column_{number} or column_{name} in its place, and likewise for the "
                    "other columns."
                )

    def check_header_is_clear(self) -> None:
        """Refuses a first row that may be a header or a sample, as in a log without labels."""
        if self.header_in_doubt:
            raise DenseDemoError(
                f"{self.path} begins with words, which may be a header or data. Pass --header=yes or "
                "--header=no, or give the columns by name."
            )

    def is_spaced(self, column: int) -> bool:
        """Returns whether the header says, as RecBole's do, that spaces separate the column's items."""
        name = folded(self.header[column]) if self.header else ""
        return name.endswith((":token_seq", ":float_seq"))

    def describe(self, columns: Sequence[int]) -> str:
        """Returns these columns as a message names them: `userId (1), movieId (2)`, or the first and last."""
        names = self.header or [""] * self.width
        parts = [f"{names[i]} ({i + 1})" if names[i] else f"column {i + 1}" for i in columns]
        if len(parts) > _COLUMNS_SHOWN and list(columns) == list(
            range(columns[0], columns[-1] + 1)
        ):
            return f"{parts[0]} to {parts[-1]}"
        return ", ".join(parts) or "none"

    def ambiguous(self, role: str, flag: str, columns: Sequence[int]) -> DenseDemoError:
        """Returns the error for a role that several columns may have."""
        return DenseDemoError(
            f"in {self.path}, each of {self.describe(columns)} may be the {role}. "
            f"Name one with --{flag}."
        )

    def misfit_header(self, names: Sequence[str], cure: str) -> DenseDemoError:
        """Returns the error for a row of names that could not be taken as the header."""
        cause = f"it has {len(names)} names for {self.width} columns"
        if len(names) == self.width:
            cause = "another row of words follows it"
        return DenseDemoError(
            f"the header of {self.path} does not fit its rows: {cause}. Keep one header that names "
            f"every column, or {cure}."
        )

    def _columns_called(self, name: str) -> list[int]:
        exact, in_any_case, without_types = self._columns_by_name
        return (
            exact.get(name) or in_any_case.get(folded(name)) or without_types.get(folded(name), [])
        )

    @cached_property
    def _columns_by_name(self) -> list[dict[str, list[int]]]:
        """The columns by their exact names, by their folded names, and by those without types."""
        indexes: list[dict[str, list[int]]] = [{}, {}, {}]
        for i, cell in enumerate(self.header or ()):
            for index, name in zip(indexes, (cell, folded(cell), without_type(cell)), strict=True):
                index.setdefault(name, []).append(i)
        return indexes


def check_same_order(sources: Sequence[Source], picked: Sequence[Sequence[int]]) -> None:
    """Refuses a number that picks another column in a file with the same columns in another order."""
    named = [
        (source, [without_type(name) for name in source.header], columns)
        for source, columns in zip(sources, picked, strict=True)
        if source.header
    ]
    for source, names, columns in named[1:]:
        first, first_names, first_columns = named[0]
        for i, j in zip(first_columns, columns, strict=True):
            if first_names[i] != names[j] and (first_names[i] in names or names[j] in first_names):
                raise DenseDemoError(
                    f"the same flag picks {first.describe([i])} in {first.path} and "
                    f"{source.describe([j])} in {source.path}. Give names instead of numbers."
                )


def announce(sources: Sequence[Source], roles: Sequence[Mapping[str, Sequence[int]]]) -> None:
    """Prints the columns in each role, for each source that differs from the one before."""
    previous = None
    for source, columns in zip(sources, roles, strict=True):
        text = "; ".join(f"{role} = {source.describe(columns[role])}" for role in columns)
        if text != previous:
            header = "" if source.header else ", which has no header"
            console.info(f"Columns of {source.path}{header}: {text}")
        previous = text
