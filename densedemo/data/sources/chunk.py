"""Some rows of a log, and the reading of their cells as text, numbers and times."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array
from densedemo.data.normalization import LIST_SEPARATOR, MISSING, NEWEST_KEY_VERSION, NORMALIZATIONS
from densedemo.data.samples import Bags
from densedemo.data.sources import typed_cells
from densedemo.data.sources.typed_cells import Items
from densedemo.data.sources.values import as_mask, matches, normalize, select
from densedemo.data.texts import as_bags

NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
LABEL_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
LONGEST_LIST = 1 << 20  # items
_SHOWN_CHARACTERS = 40
_ONE_ITEM = f"^{LIST_SEPARATOR}([^{LIST_SEPARATOR}]*)$"
_DATE = (
    r"^(?P<day>[0-9-]{10})(?:[T ](?P<minute>[0-9]{2}:[0-9]{2})"
    r"(?P<second>:[0-9]{2})?(?:[.,](?P<fraction>[0-9]+))?)? ?(?:Z|UTC|(?P<zone>[+-][0-9:]+))?$"
)
_DECIMAL = r"^(?P<whole>[0-9]{1,18})[.,](?P<fraction>[0-9]+)$"


@dataclass(frozen=True, order=True)
class BadRow:
    """Where a row is that cannot be converted, and why."""

    line: int  # in a Parquet or ORC file, the row
    reason: str


@dataclass(frozen=True)
class Dialect:
    """What a file's format says about its cells."""

    encoding: str = "utf-8"
    decimal_comma: bool = False
    repeats_header: bool = False  # as files that were joined end to end do
    blank_rows: bool = False  # whether a row of blanks is a sample, and not padding
    is_typed: bool = False  # whether its columns have Arrow's types, and not only text
    is_hive: bool = False  # whether it is Hive's default text


@dataclass(frozen=True)
class Names:
    """The names of a log's columns. The `further` ones follow the file's own, and have no numbers."""

    header: Sequence[str] | None = None
    further: Mapping[int, str] = field(default_factory=dict)

    def __getitem__(self, column: int) -> str:
        return self.further.get(column) or (self.header[column] if self.header else "")

    def title(self, column: int) -> str:
        """Returns what to call a column in a message."""
        if column in self.further:
            return f"column {self[column]}"
        return f"column {column + 1}" + (f" ({self[column]})" if self[column] else "")


def one_item_as_value(cells: pa.Array) -> pa.Array:
    """Returns the cells with each list of one item as that item. Some writers of Parquet store values so."""
    if not pc.any(pc.starts_with(cells, LIST_SEPARATOR)).as_py():
        return cells
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(cells, _ONE_ITEM, r"\1"))


def quoted(cell: str) -> str:
    """Returns the start of a cell as a message shows it."""
    if cell.startswith(LIST_SEPARATOR):
        cell = f"[{cell[1 : _SHOWN_CHARACTERS + 1].replace(LIST_SEPARATOR, ', ')}]"
    return repr(cell[:_SHOWN_CHARACTERS])


def is_missing(cells: pa.Array) -> Array:
    """Returns which cells are blank, or a word for that such as NA."""
    return as_mask(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)))


class Chunk:
    """Some consecutive rows of a log, and what is wrong with them.

    Each method that reads a column notes the rows that it cannot read, and gives them a harmless
    value. A typed cell means what its text would, but that text is made only where it is needed.

    Args:
        columns: all of them, or those that were asked for by their indices.
        lines: gives each row's line number. It is slow, and called only to report a bad row.
        malformed: the rows that had another number of columns, and are not among these.
        rows: their count, which is needed only if there is no column.
    """

    def __init__(
        self,
        columns: list[pa.Array] | Mapping[int, pa.Array],
        names: Names,
        lines: Callable[[], Sequence[int]],
        malformed: list[BadRow],
        dialect: Dialect,
        rows: int = 0,
    ) -> None:
        self._columns = dict(columns if isinstance(columns, Mapping) else enumerate(columns))
        self._stored = list(self._columns)  # those of the file itself
        self.dialect = dialect
        rows = len(self._columns[self._stored[0]]) if self._stored else rows
        self._items: dict[int, Items] = {}
        self._texts: dict[int, pa.Array] = {}
        self._names, self._lines, self._malformed = names, lines, malformed
        self._first_bad: tuple[int, str] | None = None
        self._bad = np.zeros(rows, bool)
        self._unwanted = np.zeros(rows, bool)
        self._ignored = np.zeros(rows, bool)
        if not dialect.blank_rows:
            self.ignore_blank_rows()
        if (header := names.header) and dialect.repeats_header:
            self._ignored |= self._equal_to(header)
            self._ignored |= self._equal_to([f"\ufeff{header[0]}", *header[1:]])

    @classmethod
    def of(cls, cells: pa.Array, dialect: Dialect | None = None) -> "Chunk":
        """Returns a chunk of one column, in which a blank is a sample."""
        dialect = replace(dialect or Dialect(is_typed=True), blank_rows=True)
        return cls([cells], Names(), lambda: range(len(cells)), [], dialect)

    def add_constant(self, column: int, text: str) -> None:
        """Adds a column that the file does not store, and that is the same in all rows."""
        self._columns[column] = pa.repeat(text, len(self))
        codes = np.zeros(len(self), np.int32)
        self._items[column] = Items(pa.DictionaryArray.from_arrays(codes, pa.array([text])), None)
        if text and self.dialect.blank_rows:
            self._blank = np.zeros(len(self), bool)

    def replace_text(self, column: int, cells: pa.Array) -> None:
        """Gives a column of a text file other cells."""
        self._columns[column] = cells
        self._items.pop(column, None)
        self._texts.pop(column, None)

    def __len__(self) -> int:
        return len(self._bad)

    def good_rows(self) -> Array:
        """Returns which rows are samples: not bad, not padding, and not left out."""
        return ~(self._bad | self._ignored | self._unwanted)

    def leave_out(self, rows: Array) -> None:
        """Leaves these rows out. Whatever else is wrong with them is then no fault."""
        self._unwanted |= rows

    def ignore_blank_rows(self) -> None:
        """Leaves out, and counts, the rows that hold only blanks."""
        self._ignored |= self._blank

    def bad_count(self) -> int:
        return int(self._bad.sum()) + len(self._malformed)

    def ignored_count(self) -> int:
        """Returns how many rows hold only blanks, or repeat the header."""
        return int(self._ignored.sum())

    def first_bad_row(self) -> BadRow:
        candidates = self._malformed[:1]
        if self._first_bad:
            row, reason = self._first_bad
            candidates.append(BadRow(self._lines()[row], reason))
        return min(candidates)

    def reject(self, rows: Array, column: int, wanted: str) -> None:
        """Marks these rows as bad, because their cell in this column is not what was `wanted`."""
        if not rows.any():
            return
        self._ignored |= rows & self._blank  # a blank row has no label, but nothing to mend
        rows = rows & ~(self._ignored | self._unwanted)
        if not rows.any():
            return
        self._bad |= rows
        row = int(rows.argmax())
        if self._first_bad is None or row < self._first_bad[0]:
            cell = quoted(_trimmed(pa.array([self.cell(column, row)]))[0].as_py())
            self._first_bad = (row, f"{self.name(column)}: {cell} is not {wanted}")

    def name(self, column: int) -> str:
        """Returns what to call a column in a message."""
        return self._names.title(column)

    def expect_text(self) -> None:
        """Rejects the rows with a typed cell that has no text."""
        for column in self._stored if self.dialect.is_typed else ():
            if typed_cells.is_number(self._columns[column].type):
                continue
            if (items := self.items(column)).unreadable is not None:
                self.reject(items.unreadable, column, items.wanted)

    def expect_exact_ids(self, column: int) -> None:
        """Rejects the rows whose id is in a float that is too short for it."""
        if self.dialect.is_typed and (inexact := self.items(column).inexact) is not None:
            wanted = "an id in full: its float is too short for it. Store ids as integers or text"
            self.reject(inexact, column, wanted)

    def stored(self, column: int) -> pa.Array:
        """Returns a column in the type that the file has given it."""
        return self._columns[column]

    def as_written(self, column: int) -> pa.Array:
        """Returns the cells of a column as text, before they are trimmed."""
        cells = self._columns[column]
        return typed_cells.as_cells(cells).texts if self.dialect.is_typed else cells

    def cell(self, column: int, row: int) -> str:
        """Returns one cell as it is written."""
        return typed_cells.as_cells(self._columns[column][row : row + 1]).texts[0].as_py()

    def text(self, column: int) -> pa.Array:
        """Returns the trimmed cells of a column."""
        if column not in self._texts:
            self._texts[column] = _trimmed(self.as_written(column))
        return self._texts[column]

    def items(self, column: int) -> Items:
        """Returns the items of a typed column of lists, or the cells of any other, as they are written."""
        if column not in self._items:
            cells = self._columns[column]
            is_typed = self.dialect.is_typed
            items = (
                typed_cells.as_items(cells) if is_typed else Items(cells.dictionary_encode(), None)
            )
            self._items[column] = items
        return self._items[column]

    def distinct(self, column: int) -> pa.DictionaryArray:
        """Returns the cells as they are written, each distinct one once. A list of one may be its item."""
        items = self.items(column)
        if items.lengths is None or (items.lengths == 1).all():
            return items.texts
        return self.as_written(column).dictionary_encode()

    def utf8(self, column: int) -> Bags:
        """Returns the bytes of each trimmed cell."""
        return as_bags(self.text(column))

    def ids(self, column: int, version: int = NEWEST_KEY_VERSION) -> pa.Array:
        """Returns the cells of a column, normalised as a key version says."""
        return normalize(self.text(column), NORMALIZATIONS[version], self.dialect.decimal_comma)

    def missing(self, column: int) -> Array:
        """Returns which cells are blank, or a word for that such as NA."""
        numbers = self._typed_numbers(column)
        return is_missing(self.text(column)) if numbers is None else np.isnan(numbers)

    def numbers(
        self, column: int, blank: float | None = None, counts: bool = False, words: bool = False
    ) -> Array:
        """Returns float64 values that also fit a float32. A blank cell reads as `blank`, or else is bad.

        Among decimal commas, or among `counts` that are otherwise whole, 3.157 may mean 3157, so it
        is bad too. With `words`, true and yes are 1, and false and no are 0.
        """
        values, missing = self._numbers(column, words)
        if blank is not None:
            values[missing] = blank
        bad = ~(np.abs(values) <= np.finfo(np.float32).max)
        self.reject(bad, column, "a finite number")
        decimal_commas = (
            self.dialect.decimal_comma
            and pc.any(pc.match_substring(self.text(column), ",")).as_py()
        )
        values[bad] = 0
        fractions = values % 1 != 0 if counts else bad
        if decimal_commas or (counts and fractions.any()):
            grouped = matches(self.text(column), r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$")
            if decimal_commas or grouped[fractions].all():
                self.reject(grouped, column, "clear: the point may mark thousands or a fraction")
        return values + 0.0  # adding zero turns -0 into 0

    def integers(self, column: int) -> Array:
        self.expect_exact_ids(column)
        cells = self.ids(column)
        try:
            return pc.cast(cells, pa.int64()).to_numpy()
        except pa.ArrowInvalid:
            good = pc.match_substring_regex(cells, r"^-?[0-9]{1,18}$")
            self.reject(~as_mask(good), column, "a whole number")
            return pc.cast(pc.if_else(good, cells, "0"), pa.int64()).to_numpy()

    def times(
        self, column: int, wanted: str = "a time (seconds, or 2018-09-24 14:27:30)"
    ) -> tuple[Array, Array]:
        """Returns the whole parts and the fractions of a column of times.

        Numbers stay as they are, and ISO 8601 dates become seconds since 1970. The two parts are
        kept apart because a float64 cannot tell today's nanoseconds apart.
        """
        cells = self.text(column)
        with suppress(pa.ArrowInvalid):
            return pc.cast(cells, pa.int64()).to_numpy(), np.zeros(len(self))
        numbers, _ = self.parse(cells)
        good = np.abs(numbers) < 2.0**63
        whole, fractions = np.divmod(np.where(good, numbers, 0), 1)
        whole = whole.astype(np.int64)
        integers = good & matches(cells, "^[0-9]+$")
        whole[integers] = select(cells, integers).cast(pa.int64()).to_numpy()
        for pattern in (_DECIMAL, _DATE):
            extracted = pc.extract_regex(cells, pattern)
            rows = as_mask(extracted.is_valid()) & (good if pattern == _DECIMAL else ~good)
            parts = select(extracted, rows)
            exact = (
                parts.field("whole").cast(pa.int64()) if pattern == _DECIMAL else _seconds(parts)
            )
            whole[rows], good[rows] = exact.fill_null(0).to_numpy(), as_mask(exact.is_valid())
            digits = pc.binary_join_element_wise("0.", parts.field("fraction"), "")
            fractions[rows] = digits.cast(pa.float64()).to_numpy()
        self.reject(~good, column, wanted)
        return whole, fractions

    def expect_no_labels(self, column: int) -> None:
        present = ~self.missing(column)
        self.reject(present, column, "blank, though the file's first rows have no labels")

    def labels(
        self, column: int, wanted: str = "a label (0 or 1)", may_be_blank: bool = False
    ) -> Array:
        """Returns a column of binary labels as uint8. One that `may_be_blank` is 0 where it is."""
        values, missing = self._numbers(column, words=True)
        self.reject((values != 0) & (values != 1) & ~(missing & may_be_blank), column, wanted)
        return np.asarray(values == 1, np.uint8)

    def _numbers(self, column: int, words: bool) -> tuple[Array, Array]:
        """Returns what `parse` does for a column."""
        if (values := self._typed_numbers(column)) is not None:
            return values, np.isnan(values)
        values, missing = self.parse(self.text(column))
        if words and (np.isnan(values) & ~missing).any():
            lower = pc.utf8_lower(self.text(column))
            for word, digit in LABEL_WORDS.items():
                values[as_mask(pc.equal(lower, word))] = int(digit)
        return values, missing

    def _typed_numbers(self, column: int) -> Array | None:
        """Returns a column that is stored as numbers, with NaN for a null, or None for any other."""
        cells = self._columns[column]
        if not typed_cells.is_number(cells.type):
            return None
        if typed_cells.is_list((cells := typed_cells.single_values(cells)).type):
            return None
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False, writable=True)

    def parse(self, cells: pa.Array) -> tuple[Array, Array]:
        """Returns the numbers, with NaN where there is none, and which cells stand for a missing value."""
        if self.dialect.decimal_comma:
            cells = pc.replace_substring(cells, ",", ".")
        blank = pc.equal(cells, "")
        with suppress(pa.ArrowInvalid):  # the fast way, if every cell is a number or blank
            values = pc.cast(pc.if_else(blank, None, cells), pa.float64())
            if not pc.any(pc.is_nan(values)).as_py():
                return values.to_numpy(zero_copy_only=False, writable=True), as_mask(blank)
        numeric = pc.match_substring_regex(cells, NUMBER)
        values = pc.cast(pc.if_else(numeric, cells, None), pa.float64())
        return values.to_numpy(zero_copy_only=False, writable=True), is_missing(cells)

    @cached_property
    def _blank(self) -> Array:
        return self._equal_to([""] * len(self._stored)) & bool(self._stored)

    def _equal_to(self, cells: Sequence[str]) -> Array:
        same = np.ones(len(self), bool)
        for column, cell in zip(self._stored, cells, strict=True):
            if same.any():
                same &= as_mask(pc.equal(self.text(column), cell))
        return same


def _trimmed(cells: pa.Array) -> pa.Array:
    return one_item_as_value(pc.utf8_trim_whitespace(cells))


def _seconds(dates: pa.StructArray) -> pa.Array:
    """Returns the seconds since 1970, with a null where there is no such date."""
    defaults = {"day": "", "minute": "00:00", "second": ":00", "zone": "+0000"}
    day, minute, second, zone = (
        pc.if_else(pc.equal(dates.field(name), ""), default, dates.field(name))
        for name, default in defaults.items()
    )
    texts = pc.binary_join_element_wise(day, " ", minute, second, zone, "")
    return pc.strptime(texts, "%Y-%m-%d %H:%M:%S%z", "s", error_is_null=True).cast(pa.int64())
