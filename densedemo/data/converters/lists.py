"""Reads a column of lists, and refuses cells that the rules of normalisation would misread."""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array
from densedemo.data.converters.keys import KeyVersionTracker, read_items
from densedemo.data.features import Feature
from densedemo.data.normalization import LIST_SEPARATOR, MARKS, NORMALIZATIONS
from densedemo.data.sources import typed_cells, values
from densedemo.data.sources.chunk import LONGEST_LIST, Chunk, quoted
from densedemo.errors import DenseDemoError

NO_PADDING = "none"  # as the value of --padding, it says that every item is one

_QUOTED = r"""(?:'[^']*'|"[^"]*")"""
_TO_UNQUOTED = rf"""^[\[{{](?:[^'"]|{_QUOTED})*"""  # from a bracket to a place outside quotes
_CALLS = "array|tensor|c|list|List|set|frozenset|Seq|Vector|ArraySeq|ArrayBuffer|WrappedArray"
_AS_PLAIN = "Write the items alone, as in a|b, or save the column as Parquet lists"
# What each cell should have been, and the pattern of those that are not. The rules that cut lists
# decide released keys, so they cannot learn these spellings.
_MISREAD = {
    f"a plain list: it has a program's type names or parentheses. {_AS_PLAIN}": (
        rf"^(?:{_CALLS})\(.*\)$|^\[\s*[bu]['\"]|^\(\s*(?:(?:-?[0-9.]+|{_QUOTED})\s*,.*)?\)$"
        r"|^[\[{](?:[^'\"]*,)?\s*[A-Za-z_][\w.]*\(.*\)\s*[\]}]$"
    ),
    f"a flat list: it has lists, pairs or a map inside. {_AS_PLAIN}": (
        rf"^[\[{{]\s*[\[{{]|^\[\s*\(.*,.*\)\s*\]$|^\[[^'\"]*\][^'\"]*\]$"
        rf"|^\{{\s*(?:{_QUOTED}\s*:|[0-9]+: |\S+ -> )"
    ),
    "a whole list: it was cut short when it was printed. Save the column as Parquet lists": (
        rf"{_TO_UNQUOTED}[\s,]\.\.\.(?:[\s,\]]|$)|^\[[^\]]*,[^\]]*$"
    ),
    f"a list without escapes: its backslashes would be taken as written (JSON needs ensure_ascii=False). "
    f"{_AS_PLAIN}": (r"""^[\[{].*['"].*\\[^N].*[\]}]$"""),
    f"a list in brackets: its quotes would be taken as written. {_AS_PLAIN}": (
        rf"^{_QUOTED}(?:\s*[|;,]\s*{_QUOTED})+$"
    ),
}
# These can be meant as they are, which a --list_separator says.
_IN_DOUBT = {
    "a list that |, ; or a comma parts. Name its separator with --list_separator": (
        r"^[^|;,]*[\x02-\x08\x0e-\x1f][^|;,]*$|^[\w.-]+(?:\^[\w.-]+)+$"
    ),
    (
        "a list of ids alone: its items have weights. Take them off, or name the --list_separator "
        "to have each item read as written"
    ): r"^\[?[^:|;,\s]+:-?[0-9]*\.[0-9]+(?:[|;,\s]+[^:|;,\s]+:[-+0-9.eE]+)*\]?$",
}


@dataclass(frozen=True)
class Lists:
    """The lists of a chunk. A place holds an item, or else a gap: a blank, a null or padding."""

    items: pa.DictionaryArray
    lengths: Array  # how many items each row has
    places: Array  # and how many places
    is_item: Array  # for each place


def padding_item(stated: str | int, version: int) -> str | None:
    """Returns the text that an item must have to be the padding that a user has stated."""
    if (text := str(stated).strip()) in ("", NO_PADDING):
        return None
    return values.normalize(pa.array([text]), NORMALIZATIONS[version])[0].as_py()


@dataclass
class MarkCheck:
    """Refuses a mark that splits one cell of a column and is a character in another.

    Each cell finds its own separator, so "Toys, Games" would be two items, and one in "Toys, Games|Books".

    Attributes:
        parted, unparted: by mark, a cell that it splits, and one in which it is a character of an item.
    """

    name: str
    parted: dict[str, str] = field(default_factory=dict)
    unparted: dict[str, str] = field(default_factory=dict)

    def see(self, cells: pa.Array) -> None:
        """Takes some trimmed cells of text."""
        cells = values.select(cells, ~values.matches(cells, r"""(?s)^[\[{].*['"]"""))
        is_parted = np.zeros(len(cells), bool)
        for mark in MARKS:
            has_mark = values.as_mask(pc.match_substring(cells, mark))
            for examples, rows in ((self.parted, ~is_parted), (self.unparted, is_parted)):
                if (has_mark & rows).any():
                    examples.setdefault(mark, cells[int((has_mark & rows).argmax())].as_py())
            is_parted |= has_mark
        self._refuse_both()

    def merge(self, later: "MarkCheck") -> None:
        self.parted, self.unparted = later.parted | self.parted, later.unparted | self.unparted
        self._refuse_both()

    def _refuse_both(self) -> None:
        for mark in MARKS:
            if mark in self.parted and mark in self.unparted:
                raise DenseDemoError(
                    f"in {self.name}, {mark!r} would part the items of {quoted(self.parted[mark])} "
                    f"but not those of {quoted(self.unparted[mark])}. Name the only separator with "
                    "--list_separator."
                )


def read_lists(
    chunk: Chunk,
    column: int,
    feature: Feature,
    separator: str | None,
    marks: MarkCheck,
    tracker: KeyVersionTracker | None,
) -> Lists:
    """Returns a column's lists, without their gaps and padding."""
    version = feature.hashing.version
    if not typed_cells.is_list(chunk.stored(column).type):
        _check_length(chunk, column, separator)
        if NORMALIZATIONS[version].canonical:
            _check_spelling(
                chunk, column, separator, None if separator or feature.spaced else marks
            )
    items, places = read_items(chunk, column, version, separator, feature.spaced, tracker)
    is_gap = values.as_mask(pc.is_in(items.dictionary, pa.array(["", feature.padding or ""])))
    if not is_gap.any():
        return Lists(items, places, places, np.ones(len(items), bool))
    is_item = ~is_gap[items.indices.to_numpy()]
    lengths = np.diff(np.append(0, np.cumsum(is_item))[np.append(0, np.cumsum(places))])
    return Lists(values.select(items, is_item), lengths, places, is_item)


def _check_length(chunk: Chunk, column: int, separator: str | None) -> None:
    """Refuses a text that would split into too many items. A typed list was measured as it was read."""
    cells = chunk.as_written(column)
    marks = re.escape(separator) if separator else r"\s*[|;,]\s*|\s+"
    long = values.select(cells, pc.binary_length(cells).to_numpy() > LONGEST_LIST)
    counts = pc.count_substring_regex(
        pc.utf8_ltrim(long, LIST_SEPARATOR), f"{LIST_SEPARATOR}|{marks}"
    )
    if (counts.to_numpy() >= LONGEST_LIST).any():
        raise DenseDemoError(
            f"{chunk.name(column)} has a list of more than the limit of {LONGEST_LIST:,} items. "
            "Shorten it."
        )


def _check_spelling(
    chunk: Chunk, column: int, separator: str | None, marks: MarkCheck | None
) -> None:
    """Rejects the lists that are written in a way that would be misread."""
    rows = ~values.as_mask(pc.starts_with(chunk.as_written(column), LIST_SEPARATOR))
    if not rows.any():
        return
    texts = values.select(chunk.text(column), rows)
    patterns = _MISREAD if separator else _MISREAD | _IN_DOUBT
    if values.matches(texts, "(?s)" + "|".join(patterns.values())).any():
        for wanted, pattern in patterns.items():
            misread = rows.copy()
            misread[rows] = values.matches(texts, f"(?s){pattern}")
            chunk.reject(misread, column, wanted)
    if marks:
        marks.see(values.select(texts, chunk.good_rows()[rows]))
