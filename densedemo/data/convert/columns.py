"""Finds columns by the names or numbers that a user gives, and says which were taken."""

from collections.abc import Mapping, Sequence

from densedemo import console
from densedemo.data.convert.columnar import ColumnarSource
from densedemo.data.convert.layout import untyped
from densedemo.data.convert.text import TextSource
from densedemo.errors import DenseDemoError
from densedemo.features.names import folded

Source = TextSource | ColumnarSource
_COLUMNS_SHOWN = 6


def find_column(source: Source, flag: str, name: str) -> int:
    """The index of the column with this name, in any letter case, or this number from 1."""
    header = source.header or []
    matches = (
        [i for i, cell in enumerate(header) if cell == name]
        or [i for i, cell in enumerate(header) if folded(cell) == folded(name)]
        or [i for i, cell in enumerate(header) if untyped(cell) == folded(name)]
    )
    if len(matches) > 1:
        numbers = " and ".join(str(i + 1) for i in matches)
        raise DenseDemoError(
            f"columns {numbers} of {source.path} are called {name!r}. Use a number."
        )
    if matches or (name.isdecimal() and 1 <= int(name) <= source.width):
        return matches[0] if matches else int(name) - 1
    if header:
        advice = f"Its columns are: {', '.join(header)}."
    else:
        advice = f"No header was found, so give numbers from 1 to {source.width}."
    advice += " For rows without labels, leave out --label." if flag == "label" else ""
    raise DenseDemoError(f"{source.path} has no column {name!r} for --{flag}. {advice}")


def has_column(source: Source, name: str) -> bool:
    return any(folded(name) in (folded(cell), untyped(cell)) for cell in source.header or [])


def is_spaced(source: Source, column: int) -> bool:
    """Whether the header says, as RecBole's do, that spaces part the column's items."""
    return folded(source.header[column] if source.header else "").endswith(
        (":token_seq", ":float_seq")
    )


def check_same_order(sources: Sequence[Source], picked: Sequence[Sequence[int]]) -> None:
    """A number must not pick another column in a file that has the same columns in another order."""
    named = [
        (source, [untyped(name) for name in source.header], columns)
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
    """Such as `userId (1), movieId (2)`, or `columns 2 to 14`."""
    names = source.header or [""] * source.width
    parts = [f"{names[i]} ({i + 1})" if names[i] else f"column {i + 1}" for i in columns]
    if len(parts) > _COLUMNS_SHOWN and list(columns) == list(range(columns[0], columns[-1] + 1)):
        return f"{parts[0]} to {parts[-1]}"
    return ", ".join(parts) or "none"


def announce(sources: Sequence[Source], roles: Sequence[Mapping[str, Sequence[int]]]) -> None:
    """Prints the columns in each role, for each source that differs from the one before."""
    previous = None
    for source, columns in zip(sources, roles, strict=True):
        text = "; ".join(f"{role} = {describe(source, each)}" for role, each in columns.items())
        if text != previous:
            header = "" if source.header else ", which has no header"
            console.info(f"Columns of {source.path}{header}: {text}")
        previous = text


def ambiguous(source: Source, role: str, flag: str, columns: Sequence[int]) -> DenseDemoError:
    return DenseDemoError(
        f"in {source.path}, each of {describe(source, columns)} may be the {role}. "
        f"Name one with --{flag}."
    )


def misfit_header(source: Source, names: Sequence[str], cure: str) -> DenseDemoError:
    """For a row of names that was not taken as the header."""
    cause = f"it has {len(names)} names for {source.width} columns"
    if len(names) == source.width:
        cause = "another row of words follows it"
    return DenseDemoError(
        f"the header of {source.path} does not fit its rows: {cause}. Keep one header that names "
        f"every column, or {cure}."
    )
