"""Finds columns by the names or numbers that a user gives, and says which were taken."""

import functools
from collections.abc import Collection, Mapping, Sequence

from densedemo import console
from densedemo.data.names import folded
from densedemo.data.sources.layout import column_number, without_type
from densedemo.data.sources.source import Source
from densedemo.errors import DenseDemoError

_COLUMNS_SHOWN = 6


def find_column(source: Source, flag: str, name: str, advice: str = "") -> int:
    """Returns the index of the column with this name, in any letter case, or else this number from 1."""
    matches = _columns_called(source, name)
    if len(matches) > 1:
        numbers = " and ".join(str(i + 1) for i in matches)
        raise DenseDemoError(
            f"columns {numbers} of {source.path} are called {name!r}. Use a number."
        )
    if matches or 1 <= column_number(name) <= source.width:
        return matches[0] if matches else column_number(name) - 1
    raise no_column(source, flag, name, advice)


def no_column(source: Source, flag: str, name: str, advice: str = "") -> DenseDemoError:
    """Returns the error for a column that `--<flag>` names and the log lacks."""
    if source.header:
        choice = f"Its columns are: {', '.join(source.header)}."
    else:
        choice = f"No header was found, so give numbers from 1 to {source.width}."
    message = f"{source.path} has no column {name!r} for --{flag}. {choice} {advice}"
    return DenseDemoError(message.rstrip())


def has_column(source: Source, name: str) -> bool:
    return bool(_columns_called(source, name))


def has_names(source: Source) -> bool:
    """Returns whether the log has a header, and not just the numbers that pandas writes for one."""
    return any(name and not name.isdecimal() for name in source.header or ())


def _columns_called(source: Source, name: str) -> list[int]:
    exact, in_any_case, without_types = _columns_by_name(source)
    return exact.get(name) or in_any_case.get(folded(name)) or without_types.get(folded(name), [])


@functools.lru_cache(maxsize=1)
def _columns_by_name(source: Source) -> list[dict[str, list[int]]]:
    """Returns the columns by their exact names, by their folded names, and by those without types."""
    indexes: list[dict[str, list[int]]] = [{}, {}, {}]
    for i, cell in enumerate(source.header or ()):
        for index, name in zip(indexes, (cell, folded(cell), without_type(cell)), strict=True):
            index.setdefault(name, []).append(i)
    return indexes


def check_numbers_are_clear(source: Source, numbers: Collection[str]) -> None:
    """Refuses a "2" that is the name of one column and the number of another, in a header of digits.

    They are taken for names if all are in the header, and one of them, such as pandas's 0, can be
    no number.
    """
    names = {n: matches[0] for n in numbers if (matches := _columns_called(source, n))}
    in_range = [name for name in names if 1 <= column_number(name) <= source.width]
    if len(in_range) < len(names) == len(set(numbers)):
        return
    for name in in_range:
        if (number := names[name] + 1) != column_number(name):
            raise DenseDemoError(
                f"in {source.path}, {name} is the name of column {number} and the number of column "
                f"{name}. Write column_{number} or column_{name} in its place, and likewise for the "
                "other columns."
            )


def check_header_is_clear(source: Source) -> None:
    """Refuses a first row that may be a header or a sample. Only a log without labels leaves that open."""
    if source.header_in_doubt:
        raise DenseDemoError(
            f"{source.path} begins with words, which may be a header or data. Pass --header=yes or "
            "--header=no, or give the columns by name."
        )


def is_spaced(source: Source, column: int) -> bool:
    """Returns whether the header says, as RecBole's do, that spaces separate the column's items."""
    name = folded(source.header[column]) if source.header else ""
    return name.endswith((":token_seq", ":float_seq"))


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
                    f"the same flag picks {describe(first, [i])} in {first.path} and "
                    f"{describe(source, [j])} in {source.path}. Give names instead of numbers."
                )


def describe(source: Source, columns: Sequence[int]) -> str:
    """Returns these columns as a message names them: `userId (1), movieId (2)`, or the first and last."""
    names = source.header or [""] * source.width
    parts = [f"{names[i]} ({i + 1})" if names[i] else f"column {i + 1}" for i in columns]
    if len(parts) > _COLUMNS_SHOWN and list(columns) == list(range(columns[0], columns[-1] + 1)):
        return f"{parts[0]} to {parts[-1]}"
    return ", ".join(parts) or "none"


def announce(sources: Sequence[Source], roles: Sequence[Mapping[str, Sequence[int]]]) -> None:
    """Prints the columns in each role, for each source that differs from the one before."""
    previous = None
    for source, columns in zip(sources, roles, strict=True):
        text = "; ".join(f"{role} = {describe(source, columns[role])}" for role in columns)
        if text != previous:
            header = "" if source.header else ", which has no header"
            console.info(f"Columns of {source.path}{header}: {text}")
        previous = text


def ambiguous(source: Source, role: str, flag: str, columns: Sequence[int]) -> DenseDemoError:
    """Returns the error for a role that several columns may have."""
    return DenseDemoError(
        f"in {source.path}, each of {describe(source, columns)} may be the {role}. "
        f"Name one with --{flag}."
    )


def misfit_header(source: Source, names: Sequence[str], cure: str) -> DenseDemoError:
    """Returns the error for a row of names that could not be taken as the header."""
    cause = f"it has {len(names)} names for {source.width} columns"
    if len(names) == source.width:
        cause = "another row of words follows it"
    return DenseDemoError(
        f"the header of {source.path} does not fit its rows: {cause}. Keep one header that names "
        f"every column, or {cure}."
    )
