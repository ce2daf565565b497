"""What the converters need of a log, whatever its format: its rows, and its columns by name or number."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

import pyarrow as pa

from densedemo import console
from densedemo.data.names import folded
from densedemo.data.normalization import MISSING
from densedemo.data.sources.chunk import Chunk, Names
from densedemo.data.sources.layout import column_number, without_type
from densedemo.data.sources.listing import LogFile, Partition
from densedemo.errors import DenseDemoError

_COLUMNS_SHOWN = 6
ANY_ROWS = 1 << 30


class Source(ABC):
    """One file of a log, as a table.

    Its own columns have the indices below `width`. A further column gets the next index when it is first
    asked for by name: a field of a struct, a column of the file's path, or one that this part lacks.

    Attributes:
        unit: what a message counts to locate a bad row: "line", "row" or "record".
        width: the number of columns.
        header: their names, if it has any.
        header_in_doubt: whether its first row may as well be a header as data.
        title: the rows of text above the header, or above the data.
        delimiter: what separates the cells of text; "" in other formats.
        lacks: the columns that it was asked for and reads as blanks, each with the message for the case
            that no other part has it either.
    """

    unit: str
    width: int
    header: list[str] | None
    header_in_doubt = False
    title: tuple[list[str], ...] = ()
    delimiter = ""
    has_rows = True

    def __init__(self, file: LogFile) -> None:
        self.file, self.path = file, file.path
        self.lacks: dict[str, str] = {}
        self._further: dict[int, str] = {}
        self._constants: dict[int, str] = {}

    @abstractmethod
    def _first_cells(self, column: int) -> list[str]:
        """Returns `first_cells` for a column that the file stores."""

    @abstractmethod
    def _chunks(
        self, columns: Sequence[int], span: range | None, most_rows: int
    ) -> Iterator[tuple[Chunk, int]]:
        """Yields `chunks` for columns that the file stores."""

    def _inner_name(self, name: str, thorough: bool) -> str | None:
        """Returns the file's own spelling of a column that it stores, and that its header does not list.

        Only a `thorough` search may read the whole file.
        """
        return None

    def group_sizes(self, columns: Sequence[int]) -> list[int] | None:
        """Returns how many values of these columns each row group has, if groups can be read apart."""
        return None

    def bounds(self, column: int) -> tuple[pa.Array, pa.Array] | None:
        """Returns each row group's lowest and highest value. Both are null if it may hold any other."""
        return None

    def is_map(self, column: int) -> bool:
        return False

    def release(self) -> None:  # noqa: B027
        """Lets go of what it has read ahead, which thousands of parts could not all hold."""

    @property
    def names(self) -> Names:
        return Names(self.header, self._further)

    def name_of(self, column: int) -> str:
        """Returns a column's name, or "" if it has none."""
        return self.names[column]

    def is_constant(self, column: int) -> bool:
        """Returns whether a column is not in the file, but in its path or nowhere."""
        return column in self._constants

    def first_cells(self, column: int) -> list[str]:
        """Returns a column's cells in the first rows, from which the converters tell what it holds."""
        return [self._constants[column]] if self.is_constant(column) else self._first_cells(column)

    def chunks(
        self, columns: Collection[int], span: range | None = None, most_rows: int = ANY_ROWS
    ) -> Iterator[tuple[Chunk, int]]:
        """Yields chunks that have at least these columns, each with the count of bytes read so far.

        `span` has the row groups to read. `most_rows` is a wish, for rows that grow much when converted.
        """
        for chunk, position in self._chunks(self._stored(columns), span, most_rows):
            for column in self._constants.keys() & columns:
                chunk.add_constant(column, self._constants[column])
            yield chunk, position

    def first_values(self, column: int) -> list[str]:
        """Returns those of the first cells that are neither blank nor a word for that, such as NA."""
        return [cell for cell in self.first_cells(column) if cell.lower() not in MISSING]

    def index_of(self, name: str) -> int:
        """Returns the index of the column with this name, in any letter case, or else this number from 1.

        It raises LookupError if there is none.
        """
        is_number = 1 <= column_number(name) <= self.width
        matches = self._columns_called(name, thorough=not is_number)
        if len(matches) > 1:
            numbers = " and ".join(str(i + 1) for i in matches)
            raise DenseDemoError(
                f"columns {numbers} of {self.path} are called {name!r}. Use a number."
            )
        if matches or is_number:
            return matches[0] if matches else column_number(name) - 1
        raise LookupError(name)

    def find_column(self, flag: str, name: str, advice: str = "") -> int:
        """Returns `index_of` a column that `--<flag>` names. A part reads one that it lacks as blanks."""
        if name not in self.lacks:
            with suppress(LookupError):
                return self.index_of(name)
        error = self.no_column(flag, name, advice)
        if not (self.file.is_part and (self.has_names() or column_number(name))):
            raise error
        self.lacks.setdefault(name, str(error))
        return self._add(name, "")

    def no_column(self, flag: str, name: str, advice: str = "") -> DenseDemoError:
        """Returns the error for a column that `--<flag>` names and the log lacks."""
        if self.header:
            names = dict.fromkeys(
                [*self.header, *dict(self.file.outer_partition + self.file.partition)]
            )
            choice = f"Its columns are: {', '.join(names)}."
        else:
            choice = (
                f"No header was found, so give numbers from 1 to {self.width}, or --column_names."
            )
        if self.file.is_part and not self.header:
            choice += (
                " If it is no part of the table, move it away, or name the parts by a pattern."
            )
        message = f"{self.path} has no column {name!r} for --{flag}. {choice} {advice}"
        return DenseDemoError(message.rstrip())

    def has_column(self, name: str) -> bool:
        return bool(self._columns_called(name))

    def stores_column(self, name: str) -> bool:
        """Returns whether the file itself has this column, and it is not taken from the path."""
        return bool(self._stored(self._columns_called(name)))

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
        return folded(self.name_of(column)).endswith((":token_seq", ":float_seq"))

    def describe(self, columns: Sequence[int]) -> str:
        """Returns these columns as a message names them: `userId (1), movieId (2)`, or the first and last."""

        def called(column: int) -> str:
            if not (name := self.name_of(column)):
                return f"column {column + 1}"
            return name if column >= self.width else f"{name} ({column + 1})"

        parts = list(map(called, columns))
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

    @cached_property
    def _indexes(self) -> list[dict[str, list[int]]]:
        return _columns_by_name(tuple(self.header or ()))

    def _stored(self, columns: Collection[int]) -> list[int]:
        return sorted(set(columns) - self._constants.keys())

    def _columns_called(self, name: str, thorough: bool = False) -> list[int]:
        if in_path := self._column_in(self.file.partition, name):
            return in_path
        exact, in_any_case, without_types = self._indexes
        own = exact.get(name) or in_any_case.get(folded(name)) or without_types.get(folded(name))
        if own:
            return own
        if (inner := self._inner_name(name, False)) is not None:
            return [self._add(inner)]
        if in_path := self._column_in(self.file.outer_partition, name):
            return in_path
        inner = self._inner_name(name, True) if thorough else None
        return [] if inner is None else [self._add(inner)]

    def _column_in(self, partition: Partition, name: str) -> list[int]:
        return [self._add(*column) for column in partition if folded(column[0]) == folded(name)][
            -1:
        ]

    def _add(self, name: str, constant: str | None = None) -> int:
        """Returns the index of a further column."""
        index = next((i for i, known in self._further.items() if known == name), None)
        if index is None:
            index = self.width + len(self._further)
            self._further[index] = name
            if constant is not None:
                self._constants[index] = constant
        return index


@lru_cache(maxsize=16)  # so that thousands of parts share one
def _columns_by_name(header: tuple[str, ...]) -> list[dict[str, list[int]]]:
    """Returns the columns by their exact names, by their folded names, and by those without types."""
    indexes: list[dict[str, list[int]]] = [{}, {}, {}]
    for i, cell in enumerate(header):
        for index, name in zip(indexes, (cell, folded(cell), without_type(cell)), strict=True):
            index.setdefault(name, []).append(i)
    return indexes


def check_same_order(sources: Sequence[Source], picked: Sequence[Sequence[int]]) -> None:
    """Refuses a number that picks another column in a file with the same columns in another order."""
    named = [pair for pair in zip(sources, picked, strict=True) if pair[0].header]
    for source, columns in named[1:]:
        first, first_columns = named[0]
        for i, j in zip(first_columns, columns, strict=True):
            theirs, ours = without_type(first.name_of(i)), without_type(source.name_of(j))
            if theirs != ours and (source.has_column(theirs) or first.has_column(ours)):
                raise DenseDemoError(
                    f"the same flag picks {first.describe([i])} in {first.path} and "
                    f"{source.describe([j])} in {source.path}. Give names instead of numbers."
                )


def announce(sources: Sequence[Source], roles: Sequence[Mapping[str, Sequence[int]]]) -> None:
    """Prints the columns in each role, once for each way in which the sources have them."""
    seen = set()
    for source, columns in zip(sources, roles, strict=True):
        text = "; ".join(f"{role} = {source.describe(columns[role])}" for role in columns)
        if text not in seen:
            header = "" if source.header else ", which has no header"
            console.info(f"Columns of {source.path}{header}: {text}")
        seen.add(text)
