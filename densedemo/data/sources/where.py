"""Picks the rows of a log that `--where` asks for."""

import operator
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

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
_EQUALITIES = ("=", "==", "!=")


class Verdicts(NamedTuple):
    """Two masks: what is known to pass a condition, and what is known to fail it."""

    passes: Array
    fails: Array


@dataclass(frozen=True)
class Condition:
    """One test, such as `date<=20220504`."""

    column: str
    operator: str
    value: str
    is_quoted: bool = False  # Then 007 is not 7.

    def __str__(self) -> str:
        return f"{self.column}{self.operator}{self.value}"

    def holds(self, chunk: Chunk, column: int) -> Array:
        """Returns which rows pass. A cell that cannot be compared makes a bad row."""
        compare = _OPERATORS[self.operator]
        is_equality = self.operator in _EQUALITIES
        wanted = Chunk.of(pa.array([self.value]))
        is_date = bool(re.match(_DATE, self.value))
        if is_equality and not is_date:
            value, cells = wanted.ids(0), chunk.ids(column)
            if not self.is_quoted:
                value, cells = (
                    pc.replace_substring_regex(texts, r"^(-?)0+([0-9]+)$", r"\1\2")
                    for texts in (value, cells)
                )
            value = value[0].as_py()
            if re.match(NUMBER, value):
                dates = matches(chunk.text(column), _DATE + r"(?:[T ][0-9]{2}:|$)")
                chunk.reject(dates, column, f"a number, which --where {self} compares it with")
            if (digit := LABEL_WORDS.get(value.lower(), value)) in ("0", "1"):  # as labels are read
                words = [digit, *(word for word in LABEL_WORDS if LABEL_WORDS[word] == digit)]
                is_equal = pc.is_in(pc.utf8_lower(cells), pa.array(words))
                return compare(as_mask(is_equal), True)
            if not re.match(NUMBER, value) or float(value).is_integer():
                return compare(as_mask(pc.equal(cells, value)), True)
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

    def verdicts(self, cells: pa.Array, dialect: Dialect | None = None) -> Verdicts:
        """Returns which cells pass and which fail. One that cannot be compared does neither."""
        alone = Chunk.of(cells, dialect)
        holds = self.holds(alone, 0)
        return Verdicts(holds & alone.good_rows(), ~holds & alone.good_rows())

    def verdicts_between(self, lows: pa.Array, highs: pa.Array) -> Verdicts:
        """Returns for which pairs of bounds all values pass, and for which all fail. A null is no bound."""
        low, high = self.verdicts(lows), self.verdicts(highs)
        is_known = as_mask(lows.is_valid())
        is_settled = as_mask(pc.equal(lows, highs).fill_null(False))
        if self.operator not in _EQUALITIES:  # What holds at both ends holds between them.
            is_settled = is_known
        passes, fails = is_settled & low.passes & high.passes, is_settled & low.fails & high.fails
        if self.operator in ("=", "=="):
            with suppress(DenseDemoError):  # A value that is text has no order.
                above = replace(self, operator=">").verdicts(lows).passes
                below = replace(self, operator="<").verdicts(highs).passes
                fails |= is_known & low.fails & high.fails & (above | below)
        return Verdicts(passes, fails)


@dataclass(frozen=True)
class Filter:
    """Picks the rows that pass all of `where`, unless they pass all of `held_out` and there are some."""

    where: tuple[Condition, ...] = ()
    held_out: tuple[Condition, ...] = ()

    def columns(self, source: Source) -> dict[Condition, int]:
        """Returns the column that each condition tests in this file."""
        flags = dict.fromkeys(self.held_out, "eval_where") | dict.fromkeys(self.where, "where")
        return {c: source.find_column(flag, c.column) for c, flag in flags.items()}

    def apply(self, chunk: Chunk, columns: Mapping[Condition, int]) -> set[str]:
        """Leaves the other rows out, and returns the conditions of `where` that some row has failed.

        A cell that cannot be compared is a fault only if no other condition leaves its row out.
        """
        verdicts = {}
        for condition, column in columns.items():
            cells = chunk.distinct(column)
            of_distinct = condition.verdicts(cells.dictionary, chunk.dialect)
            verdicts[condition] = Verdicts(
                *(mask[cells.indices.to_numpy()] for mask in of_distinct)
            )
        chunk.leave_out(self.leaves_out(verdicts, len(chunk)))
        for condition in self.where:
            if not (verdicts[condition].passes | verdicts[condition].fails).all():
                condition.holds(chunk, columns[condition])
        return self.failed(verdicts)

    def leaves_out(self, verdicts: Mapping[Condition, Verdicts], count: int) -> Array:
        """Returns which of so many rows, row groups or files these verdicts are enough to leave out."""
        unknown = Verdicts(np.zeros(count, bool), np.zeros(count, bool))
        left_out = np.full(count, bool(self.held_out))
        for condition in self.held_out:
            left_out &= verdicts.get(condition, unknown).passes
        for condition in self.where:
            left_out |= verdicts.get(condition, unknown).fails
        return left_out

    def failed(self, verdicts: Mapping[Condition, Verdicts]) -> set[str]:
        return {str(c) for c in self.where if c in verdicts and verdicts[c].fails.any()}

    def rest(self, verdicts: Mapping[Condition, Verdicts]) -> "Filter":
        """Returns what is still to be tested in one file, given the verdicts on its path."""
        passed = {condition for condition in verdicts if verdicts[condition].passes.all()}
        is_evaluated = not any(verdicts[c].fails.all() for c in self.held_out if c in verdicts)
        held_out = tuple(c for c in self.held_out if is_evaluated and c not in passed)
        return Filter(tuple(c for c in self.where if c not in passed), held_out)

    def warnings(self, failed: Collection[str]) -> list[str]:
        """Returns a warning for each `!=` that has left out nothing, which is likely a typing error."""
        return [
            f'--where {condition} left out no row: no cell has that value. A blank is written "".'
            for condition in self.where
            if condition.operator == "!=" and condition.value and str(condition) not in failed
        ]


def parse(texts: Sequence[str]) -> tuple[Condition, ...]:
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
            is_quoted = match[3][0] in "\"'"
            value = match[3][1:-1] if is_quoted else match[3]
            conditions.append(Condition(match[1], match[2], value, is_quoted))
            position = match.end()
    return tuple(conditions)
