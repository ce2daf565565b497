"""Works out from a text file's first lines how it was saved: delimiter, title and header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from densedemo.data.convert.chunk import LABEL_WORDS, NUMBER
from densedemo.data.convert.spelling import MISSING
from densedemo.features.names import folded

SAMPLE_ROWS = 200
MOST_COLUMNS = 100_000
DOUBLE_COLON = "\x1f"  # stands in for "::", as parsers take one character
_DELIMITERS = ("\t", DOUBLE_COLON, ";", ",", "|")
_VALUE = re.compile(rf"{NUMBER}|[0-9a-f]{{8}}$|({'|'.join(LABEL_WORDS)})$", re.IGNORECASE)


@dataclass(frozen=True)
class Hints:
    """What a converter knows of its files beforehand."""

    min_columns: int = 1
    names: tuple[str, ...] = ()  # that the header has
    header: bool | None = None  # whether there is one, if the user said
    blank_rows: bool = False  # whether a row of blanks is a sample


@dataclass(frozen=True)
class Layout:
    delimiter: str
    width: int
    header: list[str] | None
    lines_before_data: int
    sample: list[list[str]]  # the first rows of the right width
    title: tuple[list[str], ...]  # the rows above the header, or above the data


def untyped(name: str) -> str:
    """The same, without the type that RecBole puts after it."""
    return re.sub(r":(token|float)(_seq)?$", "", folded(name))


def records(text: str, delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """The first line, last line (from 1) and cells of each record that is not an empty line."""
    if delimiter == DOUBLE_COLON:
        text = text.replace("::", DOUBLE_COLON)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader, previous = csv.reader(io.StringIO(text, newline="\n"), delimiter=delimiter), 0
    for cells in reader:
        if cells:
            yield previous + 1, reader.line_num, cells
        previous = reader.line_num


def is_value(cell: str) -> bool:
    return bool(_VALUE.match(cell.replace(",", "."))) or cell.lower() in MISSING[1:]


def find_layout(text: str, hints: Hints) -> Layout:
    """The most regular reading of the text, among those that agree with the hints."""
    return max((_layout(text, d, hints) for d in _DELIMITERS), key=lambda found: found[0])[1]


def _layout(text: str, delimiter: str, hints: Hints) -> tuple[tuple[int, ...], Layout]:
    """How well this delimiter fits the text (greater is better), and the layout that it gives."""
    rows = [
        (first, last, [cell.strip() for cell in cells[: MOST_COLUMNS + 1]])
        for first, last, cells in islice(records(text, delimiter), SAMPLE_ROWS)
        if "".join(cells).strip()
    ]
    table = [cells for _, _, cells in rows]
    widths = Counter(len(cells) for cells in table if len(cells) >= max(hints.min_columns, 2))
    widths = widths or Counter(map(len, table))
    width = max(widths, key=lambda w: (widths[w], w), default=0)
    table = _with_whole_header(table, width)

    named = [i for i, cells in enumerate(table) if _has_names(cells, hints.names)]
    header_row = named[0] if named else _find_header(table, width, hints.header)
    header = None
    if header_row is not None:
        header, width, start = table[header_row], len(table[header_row]), header_row + 1
    else:  # a title has neither numbers nor the width of the table
        titles = [not any(map(is_value, c)) and not _is_full(c, width) for c in table]
        start = titles.index(False) if False in titles else len(table)
    skipped = rows[start - 1][1] if start else 0
    sample = [
        cells[:width] for cells in table[start:] if len(cells) >= width and not any(cells[width:])
    ]
    score = (bool(named), width >= max(hints.min_columns, 2), len(sample), bool(header))
    title = tuple(table[: start if header_row is None else header_row])
    return score, Layout(delimiter, width, header, skipped, sample, title)


def _with_whole_header(table: list[list[str]], width: int) -> list[list[str]]:
    """Adds a blank name for the row numbers that R writes, or for a delimiter that ends each row."""
    first = next((i for i, cells in enumerate(table) if len(cells) == width), 0)
    names, rows = table[first - 1] if first else [], table[first:]
    if width < 3 or len(names) != width - 1 or not all(names) or any(map(is_value, names)):
        return table
    if any(map(is_value, rows[0])) and not any(cells[-1] for cells in rows):
        names = [*names, ""]
    elif len(rows) > 1 and all(cells[0] == str(i + 1) for i, cells in enumerate(rows)):
        names = ["", *names]
    return [*table[: first - 1], names, *rows]


def _has_names(cells: list[str], names: tuple[str, ...]) -> bool:
    return bool(names) and set(map(folded, names)) <= {*map(folded, cells), *map(untyped, cells)}


def _is_full(cells: list[str], width: int) -> bool:
    return len(cells) == width and 2 * sum(map(bool, cells)) > width


def _find_header(table: list[list[str]], width: int, stated: bool | None) -> int | None:
    """The last full row of words above the first row of values."""
    full = [i for i, cells in enumerate(table) if _is_full(cells, width)]
    if stated is not None:
        return full[0] if stated and full else None
    header = None
    for i, cells in enumerate(table):
        names = [cell for cell in cells if cell]
        numbered = len(names) > 2 and names == [str(n) for n in range(len(names))]  # as pandas does
        if i in full and (numbered or not any(map(is_value, cells))):
            header = i
        elif len(cells) == width and any(map(is_value, cells)) and len(names) > min(2, width - 1):
            return header
    # With no values at all, rows of words cannot be told from a header.
    return header if len(full) == 1 else None
