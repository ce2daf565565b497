"""Reads a column of lists, and refuses cells that the rules of normalisation would misread."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array
from densedemo.data.converters.keys import KeyVersionTracker, read_lists
from densedemo.data.converters.padding import PaddingCheck
from densedemo.data.features import Feature
from densedemo.data.normalization import LIST_SEPARATOR, MARKS, NORMALIZATIONS
from densedemo.data.schema import Schema
from densedemo.data.sources import values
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

    items: pa.Array
    lengths: Array  # how many items each row has
    places: Array  # and how many places
    is_item: Array  # for each place


def padding_item(stated: str | int, version: int) -> str | None:
    """Returns the text that an item must have to be the padding that a user has stated."""
    if (text := str(stated).strip()) in ("", NO_PADDING):
        return None
    return values.normalize(pa.array([text]), NORMALIZATIONS[version])[0].as_py()


class ListReader:
    """Reads one list feature in all files. Call `finish` after the last chunk.

    If it `may_be_padded`, lists that look padded with anything but the feature's padding are refused.
    """

    def __init__(
        self,
        feature: Feature,
        schema: Schema,
        may_be_padded: bool,
        tracker: KeyVersionTracker | None,
    ) -> None:
        self._name = schema.title_of(feature)
        self._version, self._padding = feature.hashing.version, feature.padding
        self._separator, self._tracker = schema.list_separator, tracker
        self._padding_check = PaddingCheck(self._name) if may_be_padded else None
        # By mark, a cell that it splits, and one in which it is a character of an item.
        self._parted: dict[str, str] = {}
        self._unparted: dict[str, str] = {}

    def read(self, chunk: Chunk, column: int, spaced: bool) -> Lists:
        """Returns a column's lists, without their gaps and padding."""
        self._check_text(chunk, column, spaced)
        lists = read_lists(chunk, column, self._version, self._separator, spaced, self._tracker)
        items, places = lists.flatten(), lists.value_lengths().to_numpy()
        is_item = values.as_mask(items.is_valid())
        if self._padding is not None:
            is_item = values.as_mask(pc.not_equal(items, self._padding).fill_null(False))
        lengths = places
        if not is_item.all():
            lengths = np.diff(np.append(0, np.cumsum(is_item))[lists.offsets.to_numpy()])
            items = values.select(items, is_item)
        if self._padding_check:
            self._padding_check.see(items, lengths, chunk.good_rows())
        return Lists(items, lengths, places, is_item)

    def finish(self) -> None:
        if self._padding_check:
            self._padding_check.finish()

    def _check_text(self, chunk: Chunk, column: int, spaced: bool) -> None:
        """Refuses lists that are too long, and rejects those written in a way that would be misread."""
        cells, separator = chunk.as_written[column], self._separator
        marks = re.escape(separator) if separator else r"\s*[|;,]\s*|\s+"
        long = values.select(cells, pc.binary_length(cells).to_numpy() > LONGEST_LIST)
        # A list of Parquet has a mark before its first item too, and was measured as it was read.
        counts = pc.count_substring_regex(long, f"(?s)^{LIST_SEPARATOR}.*|{LIST_SEPARATOR}|{marks}")
        if (counts.to_numpy() >= LONGEST_LIST).any():
            raise DenseDemoError(
                f"{chunk.name(column)} has a list of more than the limit of {LONGEST_LIST:,} items. "
                "Shorten it."
            )
        rows = ~values.as_mask(pc.starts_with(cells, LIST_SEPARATOR))
        if not (NORMALIZATIONS[self._version].canonical and rows.any()):
            return
        texts = values.select(chunk.text(column), rows)
        patterns = _MISREAD if separator else _MISREAD | _IN_DOUBT
        if values.matches(texts, "(?s)" + "|".join(patterns.values())).any():
            for wanted, pattern in patterns.items():
                misread = rows.copy()
                misread[rows] = values.matches(texts, f"(?s){pattern}")
                chunk.reject(misread, column, wanted)
        if not (separator or spaced):
            self._check_marks(values.select(texts, chunk.good_rows()[rows]))

    def _check_marks(self, cells: pa.Array) -> None:
        """Refuses a mark that splits one cell and is a character in another.

        Each cell finds its own separator, so "Toys, Games" would be two items, and one in "Toys,
        Games|Books".
        """
        cells = values.select(cells, ~values.matches(cells, r"""(?s)^[\[{].*['"]"""))
        is_parted = np.zeros(len(cells), bool)
        for mark in MARKS:
            has_mark = values.as_mask(pc.match_substring(cells, mark))
            for examples, rows in ((self._parted, ~is_parted), (self._unparted, is_parted)):
                if (has_mark & rows).any():
                    examples.setdefault(mark, cells[int((has_mark & rows).argmax())].as_py())
            is_parted |= has_mark
            if mark in self._parted and mark in self._unparted:
                raise DenseDemoError(
                    f"in {self._name}, {mark!r} would part the items of {quoted(self._parted[mark])} "
                    f"but not those of {quoted(self._unparted[mark])}. Name the only separator with "
                    "--list_separator."
                )
