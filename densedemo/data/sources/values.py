"""Runs the rules of `data/normalization.py` on Arrow columns of text."""

import functools
import unicodedata
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array
from densedemo.data import normalization
from densedemo.data.normalization import LIST_SEPARATOR, Normalization, Rewrite

_UNDISPUTED = f"^([0-9|,;{LIST_SEPARATOR}]*|[A-Za-z_]*[0-9][0-9A-Za-z_]*)$"
_DECIMAL_COMMA = r"^(-?[0-9]+),(0+)$"
_DECIMAL_COMMA_OR_EXPONENT = r"^(-?[0-9]+),(0+|[0-9]+[eE][+-]?[0-9]+)$"


def as_mask(mask: pa.Array) -> Array:
    return np.asarray(mask.to_numpy(zero_copy_only=False), bool)


def select(cells: pa.Array, mask: Array) -> pa.Array:
    return cells.filter(pa.array(mask))


def matches(cells: pa.Array, pattern: str) -> Array:
    return as_mask(pc.match_substring_regex(cells, pattern))


def has_punctuation(cells: pa.Array) -> Array:
    """Returns which cells have more than ASCII letters and digits. Only those can need normalising."""
    return ~as_mask(pc.ascii_is_alnum(cells)) & as_mask(pc.not_equal(cells, ""))


def all_versions_agree(cells: pa.Array) -> bool:
    """Returns whether the cells are plain ids or lists of whole numbers, which all key versions read
    alike.
    """
    return bool(matches(cells, _UNDISPUTED).all())


def rewrite(cells: pa.Array, rewrites: Iterable[Rewrite]) -> pa.Array:
    """Applies the rewrites in turn."""
    for step in rewrites:
        chosen = matches(cells, step.only_if or step.substitutions[0][0])
        if step.unless and chosen.any():
            chosen &= ~matches(cells, step.unless)
        cells = _change(cells, chosen, functools.partial(_substitute, step))
    return cells


def normalize(cells: pa.Array, rules: Normalization, decimal_comma: bool = False) -> pa.Array:
    """Returns the one text that each trimmed value is hashed as."""

    def normalize_all(values: pa.Array) -> pa.Array:
        if decimal_comma:
            pattern = _DECIMAL_COMMA_OR_EXPONENT if rules.canonical else _DECIMAL_COMMA
            values = pc.replace_substring_regex(values, pattern, r"\1.\2")
        values = rewrite(values, rules.values)
        if rules.canonical:
            values = _change(values, matches(values, normalization.EXPONENT_FORM), _write_out)
            values = _change_non_ascii(values, _compose)
        return values

    return _change(cells, has_punctuation(cells), normalize_all)


def split(
    cells: pa.Array,
    rules: Normalization,
    separator: str | None,
    spaced: bool,
    decimal_comma: bool = False,
    as_ids: bool = True,
) -> pa.ListArray:
    """Returns each trimmed cell as a list of items, with a null for each gap. Ids are normalised."""
    literal = as_mask(pc.starts_with(cells, LIST_SEPARATOR))
    opens = literal | as_mask(pc.equal(cells, ""))
    closes = np.zeros(len(cells), bool)
    if not opens.all():  # as they all do in a column of lists
        cells = rewrite(cells, rules.unwrapping)
        opens = matches(cells, normalization.OPENS_WITH_A_BLANK)
        closes = matches(cells, normalization.CLOSES_WITH_A_BLANK)
        literal = matches(cells, normalization.LITERAL_LIST)
        cells = rewrite(cells, rules.splitting(separator, spaced))
    lists = pc.split_pattern(cells, LIST_SEPARATOR)
    items = pc.utf8_trim_whitespace(lists.flatten())
    items = normalize(items, rules, decimal_comma) if as_ids else items
    rows = pc.list_parent_indices(lists).to_numpy()
    present = as_mask(pc.not_equal(items, ""))
    bounds = lists.offsets.to_numpy()
    is_place = np.ones(len(items), bool)
    for edges in (bounds[:-1][opens], bounds[1:][closes] - 1):
        is_place[edges] = present[edges]
    if rules.canonical and not literal.all():
        present &= literal[rows] | ~matches(items, normalization.NULL_ITEM)
    items, present = select(items, is_place), present[is_place]
    items = items if present.all() else pc.if_else(pa.array(present), items, None)
    return _as_lists(items, rows[is_place], len(cells))


def without_gaps(column: pa.Array) -> pa.Array:
    """Returns lists without their nulls. A column of values stays as it is."""
    if not pa.types.is_list(column.type) or not (items := column.flatten()).null_count:
        return column
    rows = pc.list_parent_indices(column).to_numpy()[as_mask(items.is_valid())]
    return _as_lists(items.drop_null(), rows, len(column))


def _as_lists(items: pa.Array, rows: Array, count: int) -> pa.ListArray:
    ends = np.cumsum(np.bincount(rows, minlength=count))
    return pa.ListArray.from_arrays(np.append(0, ends).astype(np.int32), items)


def as_in_version_1(cells: pa.Array, encoding: str) -> pa.Array:
    """Returns the text that key version 1 hashes. It takes any byte that is not UTF-8 for Windows-1252."""
    if encoding.startswith("utf"):
        return cells
    windows = {0xDC00 + b: bytes([b]).decode("cp1252", "ignore") or chr(b) for b in range(128, 256)}

    def garble(text: str) -> str:
        return text.encode(encoding).decode("utf-8", "surrogateescape").translate(windows)

    return _change_non_ascii(cells, garble)


def _change(cells: pa.Array, chosen: Array, function: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Returns the cells with `function` applied to the chosen ones."""
    if chosen.all():
        return function(cells)
    if not chosen.any():
        return cells
    return pc.replace_with_mask(cells, pa.array(chosen), function(select(cells, chosen)))


def _change_non_ascii(cells: pa.Array, function: Callable[[str], str]) -> pa.Array:
    """Returns the cells with `function` applied to those beyond ASCII, once for each distinct one."""

    def apply(chosen: pa.Array) -> pa.Array:
        encoded = chosen.dictionary_encode()
        results = pa.array(map(function, encoded.dictionary.to_pylist()), pa.string())
        return results.take(encoded.indices)

    return _change(cells, ~as_mask(pc.string_is_ascii(cells)), apply)


def _substitute(rule: Rewrite, cells: pa.Array) -> pa.Array:
    for pattern, replacement in rule.substitutions:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _write_out(cells: pa.Array) -> pa.Array:
    """Writes 1e+05 as 100000. Fractions, and numbers that have lost digits, stay as they are."""
    numbers = cells.cast(pa.float64()).to_numpy()
    whole = (
        (numbers % 1 == 0) & (np.abs(numbers) < 2.0**63) & ~matches(cells, normalization.ROUNDED)
    )
    digits = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(pa.string())
    return pc.if_else(pa.array(whole), digits, cells)


def _compose(text: str) -> str:
    """Joins each accent to the character before it. Unlike the whole of NFC, stock TensorFlow can too."""
    if unicodedata.is_normalized("NFC", text):
        return text
    pairs = normalization.compositions()
    characters = [text[0]]
    for character in text[1:]:
        if joined := pairs.get(characters[-1] + character):
            characters[-1] = joined
        else:
            characters.append(character)
    return "".join(characters)
