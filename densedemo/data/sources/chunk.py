"""Rows of a raw file as columns of text, and their conversion to numbers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array
from densedemo.data.normalization import LIST_SEPARATOR, MISSING, NEWEST_KEY_VERSION, NORMALIZATIONS
from densedemo.data.samples import Bags
from densedemo.data.sources.values import as_mask, matches, normalize, select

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
    value.

    Args:
        columns: all of them, or those that were asked for by their indices.
        lines: gives each row's line number. It is slow, and called only to report a bad row.
        malformed: the rows that had another number of columns, and are not among these.

    Attributes:
        as_written: the columns before they were trimmed.
        unreadable: by column, the cells of a typed file that have no text, and what they should be.
        inexact: by column, the floats that are too large to tell whole numbers apart.
    """

    def __init__(
        self,
        columns: list[pa.Array] | Mapping[int, pa.Array],
        header: list[str] | None,
        lines: Callable[[], Sequence[int]],
        malformed: list[BadRow],
        dialect: Dialect,
    ) -> None:
        self.as_written = columns if isinstance(columns, Mapping) else dict(enumerate(columns))
        self.dialect = dialect
        rows = len(next(iter(self.as_written.values())))
        self.unreadable: dict[int, tuple[Array, str]] = {}
        self.inexact: dict[int, Array] = {}
        self._columns = {
            i: one_item_as_value(pc.utf8_trim_whitespace(c)) for i, c in self.as_written.items()
        }
        self._header, self._lines, self._malformed = header, lines, malformed
        self._first_bad: tuple[int, str] | None = None
        self._bad = np.zeros(rows, bool)
        self._unwanted = np.zeros(rows, bool)
        self._blank = self._equal_to([""] * len(columns))
        self._ignored = self._blank & (not dialect.blank_rows)
        if header and dialect.repeats_header:
            self._ignored |= self._equal_to(header)
            self._ignored |= self._equal_to([f"\ufeff{header[0]}", *header[1:]])

    def __len__(self) -> int:
        return len(self._bad)

    def good_rows(self) -> Array:
        """Returns which rows are samples: not bad, not padding, and not left out."""
        return ~(self._bad | self._ignored | self._unwanted)

    def leave_out(self, rows: Array) -> None:
        """Leaves these rows out. Whatever else is wrong with them is then no fault."""
        self._unwanted |= rows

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
        self._ignored |= rows & self._blank  # a blank row has no label, but nothing to mend
        rows = rows & ~(self._ignored | self._unwanted)
        if not rows.any():
            return
        self._bad |= rows
        row = int(rows.argmax())
        if self._first_bad is None or row < self._first_bad[0]:
            cell = quoted(self._columns[column][row].as_py())
            self._first_bad = (row, f"{self.name(column)}: {cell} is not {wanted}")

    def name(self, column: int) -> str:
        """Returns what to call a column in a message."""
        name = f" ({self._header[column]})" if self._header and self._header[column] else ""
        return f"column {column + 1}{name}"

    def expect_text(self) -> None:
        """Rejects the rows with a typed cell that has no text."""
        for column, (rows, wanted) in self.unreadable.items():
            self.reject(rows, column, wanted)

    def expect_exact_ids(self, column: int) -> None:
        """Rejects the rows whose id is in a float that is too short for it."""
        if column in self.inexact:
            wanted = "an id in full: its float is too short for it. Store ids as integers or text"
            self.reject(self.inexact[column], column, wanted)

    def text(self, column: int) -> pa.Array:
        """Returns the trimmed cells of a column."""
        return self._columns[column]

    def utf8(self, column: int) -> Bags:
        """Returns the bytes of each trimmed cell."""
        cells = self._columns[column]
        data = b"".join(cells.cast(pa.binary()).to_pylist())
        return Bags(np.frombuffer(data, np.uint8), pc.binary_length(cells).to_numpy())

    def ids(self, column: int, version: int = NEWEST_KEY_VERSION) -> pa.Array:
        """Returns the cells of a column, normalised as a key version says."""
        return normalize(self.text(column), NORMALIZATIONS[version], self.dialect.decimal_comma)

    def numbers(self, column: int, blank: float | None = None, counts: bool = False) -> Array:
        """Returns float64 values that also fit a float32. A blank cell reads as `blank`, or else is
        bad.

        Among decimal commas, or among `counts` that are otherwise whole, 3.157 may mean 3157, so it
        is bad too.
        """
        cells = self._columns[column]
        values, missing = self._parse(cells)
        if blank is not None:
            values[missing] = blank
        bad = ~(np.abs(values) <= np.finfo(np.float32).max)
        self.reject(bad, column, "a finite number")
        decimal_commas = (
            self.dialect.decimal_comma and pc.any(pc.match_substring(cells, ",")).as_py()
        )
        fractions = np.where(bad, 0, values) % 1 != 0
        if decimal_commas or (counts and fractions.any()):
            grouped = matches(cells, r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$")
            if decimal_commas or grouped[fractions].all():
                self.reject(grouped, column, "clear: the point may mark thousands or a fraction")
        return np.where(bad, 0.0, values) + 0.0  # adding zero turns -0 into 0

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
        cells = self._columns[column]
        with suppress(pa.ArrowInvalid):
            return pc.cast(cells, pa.int64()).to_numpy(), np.zeros(len(self))
        numbers, _ = self._parse(cells)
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
        present = ~is_missing(self._columns[column])
        self.reject(present, column, "blank, though the file's first rows have no labels")

    def labels(self, column: int, wanted: str = "a label (0 or 1)") -> Array:
        """Returns a column of binary labels as uint8."""
        cells = self._columns[column]
        values, _ = self._parse(cells)
        if np.isnan(values).any():
            lower = pc.utf8_lower(cells)
            for word, digit in LABEL_WORDS.items():
                values[as_mask(pc.equal(lower, word))] = int(digit)
        self.reject((values != 0) & (values != 1), column, wanted)
        return np.asarray(values == 1, np.uint8)

    def _parse(self, cells: pa.Array) -> tuple[Array, Array]:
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

    def _equal_to(self, cells: list[str]) -> Array:
        same = np.ones(len(self), bool)
        for column, cell in zip(self._columns.values(), cells, strict=True):
            if same.any():
                same &= as_mask(pc.equal(column, cell))
        return same


def _seconds(dates: pa.StructArray) -> pa.Array:
    """Returns the seconds since 1970, with a null where there is no such date."""
    defaults = {"day": "", "minute": "00:00", "second": ":00", "zone": "+0000"}
    day, minute, second, zone = (
        pc.if_else(pc.equal(dates.field(name), ""), default, dates.field(name))
        for name, default in defaults.items()
    )
    texts = pc.binary_join_element_wise(day, " ", minute, second, zone, "")
    return pc.strptime(texts, "%Y-%m-%d %H:%M:%S%z", "s", error_is_null=True).cast(pa.int64())
