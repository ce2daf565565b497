"""Rows of a raw file as columns of text, and their conversion to numbers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.data.samples import Bags

NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n")
LABEL_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_SHOWN_CHARACTERS = 40


@dataclass(frozen=True, order=True)
class BadRow:
    line: int  # in a Parquet file, the row
    reason: str


def as_mask(mask: pa.Array) -> np.ndarray:
    return np.asarray(mask.to_numpy(zero_copy_only=False), bool)


def is_missing(cells: pa.Array) -> np.ndarray:
    return as_mask(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)))


class Chunk:
    """Each reading method notes the rows that it cannot read, and gives them a harmless value.

    `lines` gives each row's line number; it is slow, and called only to report a bad row.
    """

    def __init__(
        self,
        columns: list[pa.Array],
        header: list[str] | None,
        lines: Callable[[], Sequence[int]],
        malformed: list[BadRow],
        decimal_comma: bool = False,
    ) -> None:
        self._columns = [pc.utf8_trim_whitespace(column) for column in columns]
        self._header, self._lines, self._malformed = header, lines, malformed
        self._decimal_comma = decimal_comma
        self._first_bad: tuple[int, str] | None = None
        self._bad = np.zeros(len(columns[0]), bool)
        self._ignored = self._equal_to([""] * len(columns))
        if header:  # files joined end to end repeat it
            self._ignored |= self._equal_to(header)

    def __len__(self) -> int:
        return len(self._bad)

    def good_rows(self) -> np.ndarray:
        return ~(self._bad | self._ignored)

    def bad_count(self) -> int:
        return int(self._bad.sum()) + len(self._malformed)

    def first_bad_row(self) -> BadRow:
        candidates = self._malformed[:1]
        if self._first_bad:
            row, reason = self._first_bad
            candidates.append(BadRow(self._lines()[row], reason))
        return min(candidates)

    def reject(self, rows: np.ndarray, column: int, wanted: str) -> None:
        rows = rows & ~self._ignored
        if not rows.any():
            return
        self._bad |= rows
        row = int(rows.argmax())
        if self._first_bad is None or row < self._first_bad[0]:
            name = f" ({self._header[column]})" if self._header and self._header[column] else ""
            cell = self._columns[column][row].as_py()[:_SHOWN_CHARACTERS]
            self._first_bad = (row, f"column {column + 1}{name}: {cell!r} is not {wanted}")

    def text(self, column: int) -> pa.Array:
        return self._columns[column]

    def utf8(self, column: int) -> Bags:
        cells = self._columns[column]
        data = b"".join(cells.cast(pa.binary()).to_pylist())
        return Bags(np.frombuffer(data, np.uint8), pc.binary_length(cells).to_numpy())

    def ids(self, column: int) -> pa.Array:
        return self.plain_ids(self._columns[column])

    def plain_ids(self, cells: pa.Array) -> pa.Array:
        """Drops the `.0` that whole numbers gain in a column with gaps."""
        marks = ".," if self._decimal_comma else "."
        if not any(mark.encode() in cells.buffers()[2].to_pybytes() for mark in marks):
            return cells
        return pc.replace_substring_regex(cells, rf"^(-?[0-9]+)[{marks}]0+$", r"\1")

    def numbers(self, column: int, blank: float | None = None, counts: bool = False) -> np.ndarray:
        """Float64 values that also fit a float32. A blank cell reads as `blank`, or is bad.

        3.157 may mean 3157 among decimal commas, or among `counts` that are whole: it is bad too.
        """
        cells = self._columns[column]
        values, missing = self._parse(cells)
        if blank is not None:
            values[missing] = blank
        bad = ~(np.abs(values) <= np.finfo(np.float32).max)
        self.reject(bad, column, "a finite number")
        decimal_commas = self._decimal_comma and pc.any(pc.match_substring(cells, ",")).as_py()
        fractions = np.where(bad, 0, values) % 1 != 0
        if decimal_commas or (counts and fractions.any()):
            grouped = as_mask(pc.match_substring_regex(cells, r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"))
            if decimal_commas or grouped[fractions].all():
                self.reject(grouped, column, "clear: the point may mark thousands or a fraction")
        return np.where(bad, 0.0, values) + 0.0  # adding zero turns -0 into 0

    def integers(self, column: int) -> np.ndarray:
        cells = self.ids(column)
        try:
            return pc.cast(cells, pa.int64()).to_numpy()
        except pa.ArrowInvalid:
            good = pc.match_substring_regex(cells, r"^-?[0-9]{1,18}$")
            self.reject(~as_mask(good), column, "a whole number")
            return pc.cast(pc.if_else(good, cells, "0"), pa.int64()).to_numpy()

    def times(self, column: int) -> np.ndarray:
        """Numbers as they are, and ISO 8601 dates as seconds since 1970."""
        cells = self._columns[column]
        values, _ = self._parse(cells)
        if np.isnan(values).any():
            zoned = pc.replace_substring_regex(cells, r"^([0-9-]{10})$", r"\1 00:00:00")
            zoned = pc.replace_substring_regex(zoned, r"^(.{10})[T ](.{8})(\.[0-9]+)?", r"\1 \2")
            zoned = pc.replace_substring_regex(zoned, r"^(.{19})(Z| UTC)?$", r"\1+0000")
            dates = pc.strptime(zoned, "%Y-%m-%d %H:%M:%S%z", "s", error_is_null=True)
            seconds = dates.cast(pa.int64()).to_numpy(zero_copy_only=False)
            values = np.where(np.isnan(values), seconds, values)
        self.reject(~np.isfinite(values), column, "a time (seconds, or 2018-09-24 14:27:30)")
        return values

    def expect_no_labels(self, column: int) -> None:
        present = ~is_missing(self._columns[column])
        self.reject(present, column, "blank, though the file's first rows have no labels")

    def labels(self, column: int) -> np.ndarray:
        cells = self._columns[column]
        values, _ = self._parse(cells)
        if np.isnan(values).any():
            lower = pc.utf8_lower(cells)
            for word, digit in LABEL_WORDS.items():
                values[as_mask(pc.equal(lower, word))] = int(digit)
        self.reject((values != 0) & (values != 1), column, "a label (0 or 1)")
        return np.asarray(values == 1, np.uint8)

    def _parse(self, cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """The numbers, NaN where there is none, and which cells stand for a missing value."""
        if self._decimal_comma:
            cells = pc.replace_substring(cells, ",", ".")
        blank = pc.equal(cells, "")
        with suppress(pa.ArrowInvalid):  # the fast way, if every cell is a number or blank
            values = pc.cast(pc.if_else(blank, None, cells), pa.float64())
            if not pc.any(pc.is_nan(values)).as_py():
                return values.to_numpy(zero_copy_only=False, writable=True), as_mask(blank)
        numeric = pc.match_substring_regex(cells, NUMBER)
        values = pc.cast(pc.if_else(numeric, cells, None), pa.float64())
        return values.to_numpy(zero_copy_only=False, writable=True), is_missing(cells)

    def _equal_to(self, cells: list[str]) -> np.ndarray:
        same = np.ones(len(self), bool)
        for column, cell in zip(self._columns, cells, strict=True):
            if same.any():
                same &= as_mask(pc.equal(column, cell))
        return same
