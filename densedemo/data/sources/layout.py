"""Works out from a text file's first lines how it was saved: delimiter, title and header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from densedemo.data.names import folded
from densedemo.data.normalization import MISSING
from densedemo.data.sources.chunk import LABEL_WORDS, NUMBER

SAMPLE_ROWS = 200
MOST_COLUMNS = 100_000
DOUBLE_COLON = "\x1f"  # stands in for "::", as parsers take one character
HIVE = "\x01"  # parts the cells of Hive's default text, which has neither a header nor quotes
HIVE_ITEMS = "\x02"  # parts the items of an array there
_DELIMITERS = ("\t", DOUBLE_COLON, ";", ",", "|")
_VALUE = re.compile(rf"{NUMBER}|[0-9a-f]{{8}}$|({'|'.join(LABEL_WORDS)})$", re.IGNORECASE)
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:|$)")


@dataclass(frozen=True)
class Hints:
    """What a converter knows of its files beforehand."""

    min_columns: int = 1
    names: tuple[str, ...] = ()  # that the header has
    header: bool | None = None  # whether there is one, if the user said
    blank_rows: bool = False  # whether a row of blanks is a sample
    numbers: tuple[str, ...] = ()  # by which the user picked columns
    is_header: Callable[[list[str]], bool] | None = None  # knows one by its words
    column_names: tuple[str, ...] = ()  # that the user has given to a text without a header

    def picking(self, columns: Iterable[str]) -> "Hints":
        """Returns these hints with the names and numbers by which a user has picked columns."""
        picked = list(columns)
        names = tuple(c for c in picked if not c.isdecimal())
        numbers = tuple(column for column in picked if column.isdecimal())
        return replace(self, names=self.names + names, numbers=self.numbers + numbers)


@dataclass(frozen=True)
class Layout:
    """How a text file was saved."""

    delimiter: str
    width: int
    header: list[str] | None
    lines_before_data: int
    sample: list[list[str]]  # the first rows of the right width
    title: tuple[list[str], ...]  # the rows above the header, or above the data
    header_in_doubt: bool  # whether the first rows may as well be read the other way


def column_number(column: str) -> int:
    """Returns 3 for "3" and for "column_3", and 0 for a name."""
    match = re.fullmatch(r"(?:column_)?([0-9]{1,9})", column)
    return int(match[1]) if match else 0


def without_type(name: str) -> str:
    """Returns a column's folded name, without the type that RecBole puts after it."""
    return re.sub(r":(token|float)(_seq)?$", "", folded(name))


def records(text: str, delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """Yields the first line, the last line (from 1) and the cells of each record that is not empty."""
    if delimiter == DOUBLE_COLON:
        text = text.replace("::", DOUBLE_COLON)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    quotechar = None if delimiter == HIVE else '"'
    reader = csv.reader(io.StringIO(text, newline="\n"), delimiter=delimiter, quotechar=quotechar)
    previous = 0
    for cells in reader:
        if cells:
            yield previous + 1, reader.line_num, cells
        previous = reader.line_num


def is_value(cell: str) -> bool:
    """Returns whether a cell is a number, a hexadecimal id, a label or a word for a blank."""
    return bool(_VALUE.match(cell.replace(",", "."))) or cell.lower() in MISSING[1:]


def find_layout(text: str, hints: Hints) -> Layout:
    """Returns the most regular reading of the text, among those that agree with the hints."""
    delimiters = (HIVE, *_DELIMITERS) if HIVE in text else _DELIMITERS
    return max((_layout(text, d, hints) for d in delimiters), key=lambda scored: scored[0])[1]


def _layout(text: str, delimiter: str, hints: Hints) -> tuple[tuple[int, ...], Layout]:
    """Returns how well this delimiter fits the text (greater is better), and the layout that it gives."""
    rows = [
        (first, last, [cell.strip() for cell in cells[: MOST_COLUMNS + 1]])
        for first, last, cells in islice(records(text, delimiter), SAMPLE_ROWS)
        if "".join(cells).strip()
    ]
    table = [cells for _, _, cells in rows]
    widths = Counter(len(cells) for cells in table if len(cells) >= max(hints.min_columns, 2))
    widths = widths or Counter(map(len, table))
    width = max(widths, key=lambda w: (widths[w], w), default=0)
    table = table if delimiter == HIVE else _with_whole_header(table, width)

    named = _row_with_names(table, width, hints.names or hints.column_names)
    if hints.header is None and (delimiter == HIVE or hints.column_names):
        hints = replace(hints, header=False)
    header_row, in_doubt = _find_header(table, width, hints) if named is None else (named, False)
    header = None
    if header_row is not None:
        header = table[header_row]
        width = len(header)
        start = header_row + 1
    elif delimiter == HIVE or hints.column_names:  # A program wrote it, and wrote only rows.
        start = 0
    else:  # a title has neither numbers nor the width of the table
        titles = [not (any(map(is_value, cells)) or _is_full(cells, width)) for cells in table]
        start = titles.index(False) if False in titles else len(table)
    skipped = rows[start - 1][1] if start else 0
    sample = [
        cells[:width] for cells in table[start:] if len(cells) >= width and not any(cells[width:])
    ]
    score: tuple[int, ...] = (named is not None, width >= max(hints.min_columns, 2), len(sample))
    misfit = abs(width - len(hints.column_names)) if hints.column_names else 0
    score += (delimiter == HIVE and width > 1, -misfit, bool(header), delimiter != HIVE)
    title = tuple(table[: start if header_row is None else header_row])
    return score, Layout(delimiter, width, header, skipped, sample, title, in_doubt)


def _with_whole_header(table: list[list[str]], width: int) -> list[list[str]]:
    """Adds a blank name for the row numbers that R writes, or for a delimiter that ends each row."""
    first = next((i for i, cells in enumerate(table) if len(cells) == width), 0)
    names = table[first - 1] if first else []
    rows = table[first:]
    if width < 3 or len(names) != width - 1 or not all(names) or any(map(is_value, names)):
        return table
    if any(map(is_value, rows[0])) and not any(cells[-1] for cells in rows):
        names = [*names, ""]
    elif len(rows) > 1 and all(cells[0] == str(i + 1) for i, cells in enumerate(rows)):
        names = ["", *names]
    return [*table[: first - 1], names, *rows]


def _row_with_names(table: list[list[str]], width: int, names: tuple[str, ...]) -> int | None:
    """Returns the first row with all these names, unless it holds values and lies under a header."""
    # column_3 may be a name, but also a place, so it only counts where nothing else does.
    wanted = set(map(folded, [name for name in names if not column_number(name)] or names))
    if not wanted:
        return None
    is_under_header = False
    for i, cells in enumerate(table):
        has_values = any(map(_is_datum, cells))
        if wanted <= {*map(folded, cells), *map(without_type, cells)}:
            return None if has_values and is_under_header else i
        is_under_header |= _is_full(cells, width) and not has_values
    return None


def _is_full(cells: list[str], width: int) -> bool:
    """Returns whether a row has the table's width, and most of its cells are not blank."""
    return len(cells) == width and 2 * sum(map(bool, cells)) > width


def _is_datum(cell: str) -> bool:
    return is_value(cell) or bool(_DATE.match(cell))


def _find_header(table: list[list[str]], width: int, hints: Hints) -> tuple[int | None, bool]:
    """Returns the header's row, if there is one, and whether the rows leave that in doubt.

    A row of words is a header if a column below it holds numbers or dates. It is data if one of its
    words comes again in the same column.
    """
    full = [i for i, cells in enumerate(table) if _is_full(cells, width)]
    if hints.header is not None:
        return (full[0] if hints.header and full else None), False
    words: list[int] = []  # the full rows above the first row of values
    has_values = False
    for i, cells in enumerate(table):
        names = [cell for cell in cells if cell]
        numbered = len(names) > 2 and names == [str(n) for n in range(len(names))]  # as pandas does
        if i in full and (numbered or not any(map(_is_datum, cells))):
            if numbered or (hints.is_header and hints.is_header(cells)):
                return i, False
            words.append(i)
        elif len(cells) == width and any(map(_is_datum, cells)) and len(names) > min(2, width - 1):
            has_values = True
            break
    if not words:
        return None, False
    first = table[words[0]]

    def differs(cells: list[str]) -> bool:
        return len(cells) == width and [cells[0].removeprefix("\ufeff"), *cells[1:]] != first

    below = list(zip(*filter(differs, table[words[0] + 1 :]), strict=True))
    heads_values = any(
        name and 2 * sum(map(_is_datum, cells)) > sum(map(bool, cells))
        for name, cells in zip(first, below, strict=False)
    )
    if not below or (heads_values and not any(differs(table[i]) for i in words)):
        return words[0], False
    comes_again = any(name and name in cells for name, cells in zip(first, below, strict=True))
    if comes_again and not heads_values:
        return None, False
    return (words[-1] if has_values else None), True
