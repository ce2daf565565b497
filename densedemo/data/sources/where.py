"""Picks the rows of a log that `--where` asks for."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array
from densedemo.data.sources.chunk import LABEL_WORDS, NUMBER, Chunk, Dialect
from densedemo.data.sources.source import Source
from densedemo.data.sources.values import as_mask, matches
from densedemo.errors import DenseDemoError

_OPERATORS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_CONDITION = re.compile(
    rf"""\s*([^<>=!]*[^<>=!\s])\s*({"|".join(_OPERATORS)})\s*("[^"]*"|'[^']*'|[^<>=!"']*?)"""
    r"\s*(?:\s(?:and|AND)\s|$)"
)
_DATE = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}"
_DAY_SECONDS = 86_400


@dataclass(frozen=True)
class Condition:
    """One test, such as `date<=20220504`."""

    column: str
    operator: str
    value: str

    def __str__(self) -> str:
        return f"{self.column}{self.operator}{self.value}"

    def holds(self, chunk: Chunk, column: int) -> Array:
        """Returns which rows pass. A cell that cannot be compared makes a bad row."""
        compare = _OPERATORS[self.operator]
        is_equality = self.operator in ("=", "==", "!=")
        wanted = Chunk([pa.array([self.value])], None, lambda: [1], [], Dialect(blank_rows=True))
        is_date = bool(re.match(_DATE, self.value))
        if is_equality and not is_date:
            value = wanted.ids(0)[0].as_py()
            if re.match(NUMBER, value):
                dates = matches(chunk.text(column), _DATE + r"(?:[T ][0-9]{2}:|$)")
                chunk.reject(dates, column, f"a number, which --where {self} compares it with")
            if (digit := LABEL_WORDS.get(value.lower(), value)) in ("0", "1"):  # as labels are read
                words = [digit, *(word for word in LABEL_WORDS if LABEL_WORDS[word] == digit)]
                is_equal = pc.is_in(pc.utf8_lower(chunk.ids(column)), pa.array(words))
                return compare(as_mask(is_equal), True)
            if not re.match(NUMBER, value) or float(value).is_integer():
                return compare(as_mask(pc.equal(chunk.ids(column), value)), True)
        (whole,), (fraction,) = wanted.times(0)
        if not wanted.good_rows().all():
            raise DenseDemoError(
                f"--where {self} needs a number, or a date such as 2022-05-04. Text takes only == and !=."
            )
        kind = "a date such as 2022-05-04" if is_date else "a number"
        other_kind = matches(chunk.text(column), _DATE) != is_date
        chunk.reject(other_kind, column, f"{kind}, which --where {self} compares it with")
        wholes, fractions = chunk.times(column, f"{kind}, for --where {self}")
        if is_date and re.fullmatch(_DATE, self.value):  # it stands for that whole day
            return compare(wholes // _DAY_SECONDS, whole // _DAY_SECONDS)
        return np.where(wholes == whole, compare(fractions, fraction), compare(wholes, whole))


class Filter:
    """Applies the conditions of `--<flag>` to chunks. Their order makes no difference."""

    def __init__(self, texts: Sequence[str], flag: str) -> None:
        self.conditions, self._flag = _parse(texts), flag
        self._idle = {condition for condition in self.conditions if condition.operator == "!="}

    def columns(self, source: Source) -> dict[Condition, int]:
        """Returns the column that each condition tests in this log."""
        return {c: source.find_column(self._flag, c.column) for c in self.conditions}

    def apply(self, source: Source, chunk: Chunk) -> None:
        """Leaves out the rows that fail a condition.

        A cell that cannot be compared is a fault only if no other condition leaves its row out.
        """
        undecided = []
        for condition, column in self.columns(source).items():
            alone = _alone(chunk, column)
            fails = ~condition.holds(alone, 0) & alone.good_rows()
            chunk.leave_out(fails)
            if fails.any():
                self._idle.discard(condition)
            if not alone.good_rows().all():
                undecided.append((condition, column))
        for condition, column in undecided:
            condition.holds(chunk, column)

    def leave_out_matches(self, source: Source, chunk: Chunk) -> None:
        """Leaves out the rows that pass all conditions. Without conditions, it leaves out nothing."""
        met = np.full(len(chunk), bool(self.conditions))
        for condition, column in self.columns(source).items():
            alone = _alone(chunk, column)
            met &= condition.holds(alone, 0) & alone.good_rows()
        chunk.leave_out(met)

    def warnings(self) -> list[str]:
        """Returns a warning for each `!=` that has left out nothing, which is likely a typing error."""
        return [
            f'--where {condition} left out no row: no cell has that value. A blank is written "".'
            for condition in self.conditions
            if condition in self._idle and condition.value
        ]


def _alone(chunk: Chunk, column: int) -> Chunk:
    """Returns a chunk of one column, whose faults are not yet those of the whole chunk."""
    return Chunk(
        [chunk.as_written[column]], None, list, [], replace(chunk.dialect, blank_rows=True)
    )


def _parse(texts: Sequence[str]) -> list[Condition]:
    """Returns the conditions of these texts. Each is one condition, or several joined by `and`."""
    conditions = []
    for text in texts:
        position = 0
        while position < len(text) or not position:
            match = _CONDITION.match(text, position)
            if not match or not match[3] or re.search(r"(?i)^[^\"'].*\sor\s", match[3]):
                raise DenseDemoError(
                    f"--where takes a column, one of {' '.join(_OPERATORS)} and a value, such as "
                    f'"date<=20220504", or several joined by `and`; not {text!r}.'
                )
            value = match[3][1:-1] if match[3][0] in "\"'" else match[3]
            conditions.append(Condition(match[1], match[2], value))
            position = match.end()
    return conditions
