"""Turns the values of a log into keys, by each feature's key rule.

`serving/preprocessing.py` does the same in TensorFlow's ops, and the two must agree.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array
from densedemo.data.converters import fingerprint
from densedemo.data.features import Bucketized, Hashed, Hexadecimal, Renumbered
from densedemo.data.normalization import (
    LIST_SEPARATOR,
    NEWEST_KEY_VERSION,
    NORMALIZATIONS,
    ROUNDED,
    TRUTH,
    Normalization,
)
from densedemo.data.sources import typed_cells, values
from densedemo.data.sources.chunk import Chunk, is_missing, one_item_as_value, quoted

_UNROUNDED = "an id in full: its last digits are lost. Save the column as text"
_NOT_HEX = 255
_HEX_VALUES = np.full(256, _NOT_HEX, np.uint8)
_HEX_VALUES[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


def hashed_keys(texts: pa.Array, rule: Hashed) -> Array:
    """Returns the keys of normalised values. `tf.fingerprint` computes the same hash."""
    encoded = texts.dictionary_encode()
    distinct = encoded.dictionary
    if (spellings := pc.index_in(distinct, pa.array(list(TRUTH)))).null_count < len(distinct):
        distinct = pc.coalesce(pa.array(list(TRUTH.values())).take(spellings), distinct)
    hashes = fingerprint.of_texts(pc.binary_join_element_wise(rule.salt, distinct, ""))
    return pa.array(rule.fold(hashes)).take(encoded.indices).to_numpy()


def hexadecimal_keys(chunk: Chunk, column: int, rule: Hexadecimal) -> Array:
    """Returns the keys of a column of hexadecimal ids. Its table of digits beats Arrow's cast."""
    cells = chunk.ids(column, version=1)  # an exponent form is a spreadsheet's damage here
    lengths = pc.binary_length(cells).to_numpy()
    blank, too_long = lengths == 0, lengths > rule.DIGITS
    if too_long.any():
        cells = pc.if_else(pa.array(too_long), "?", cells)
    padded = pc.ascii_lpad(cells, rule.DIGITS, "0").buffers()[2]
    digits = _HEX_VALUES[np.frombuffer(padded, np.uint8, len(chunk) * rule.DIGITS)]
    if digits.max() == _NOT_HEX:
        blank |= is_missing(cells)
        bad = (digits == _NOT_HEX).reshape(-1, rule.DIGITS).any(axis=1) & ~blank
        chunk.reject(bad, column, f"an id of up to {rule.DIGITS} hexadecimal digits")
    ids = (digits[0::2] << 4 | digits[1::2]).view(">u4").astype(np.int64)
    keys = np.where(blank, 0, ids + 1)
    return rule.slot * rule.stride + (keys % rule.buckets if rule.buckets else keys)


def bucket_keys(chunk: Chunk, column: int, rule: Bucketized) -> Array:
    """Returns each number's bucket. They are compared in float32, in which a served model gets them."""
    numbers = chunk.numbers(column, blank=0, words=True).astype(np.float32)
    below = np.searchsorted(np.array(rule.edges, np.float32), numbers, "right")
    return np.where(chunk.missing(column), 0, 1 + below)


def keys_of_ids(rule: Hashed, ids: pa.Array) -> tuple[Array, Array]:
    """Returns the keys of ids of any type, and for each id whether it has one, as all do."""
    texts = pc.utf8_trim_whitespace(ids.cast(pa.string()))
    keys = hashed_keys(values.normalize(texts, NORMALIZATIONS[rule.version]), rule)
    return keys, np.ones(len(ids), bool)


def places_of_ids(rule: Renumbered, known: Array, ids: pa.Array) -> tuple[Array, Array]:
    """Returns the keys of ids that were renumbered as `known`, and for each id whether it has one."""
    ids = pa.array(keys_of_ids(rule.hashing, ids)[0]) if rule.hashing else ids
    places = pc.index_in(ids.cast(pa.string()), pa.array(known).cast(pa.string()))
    return places.fill_null(0).to_numpy().astype(np.int64), values.as_mask(places.is_valid())


@dataclass
class KeyVersionTracker:
    """Finds out which other key versions would give the very same keys, so that files can be mixed."""

    # By each version that gives other keys, and by column: the first cell that shows it.
    differences: dict[int, dict[str, str]] = field(default_factory=dict)

    def compare(
        self, name: str, wanted: Array, read: pa.Array, read_by: Callable[[int], pa.Array], own: int
    ) -> None:
        """Notes the versions by which the `wanted` cells are not what version `own` has `read`."""
        for version in NORMALIZATIONS.keys() - {own}:
            if name in self.differences.get(version, ()):
                continue
            if (other := values.without_gaps(read_by(version))).equals(read):
                continue
            ours, theirs = _as_text(read), _as_text(other)
            rows = np.flatnonzero(values.as_mask(pc.not_equal(ours, theirs)) & wanted)
            if len(rows):
                here, there = quoted(ours[rows[0]].as_py()), quoted(theirs[rows[0]].as_py())
                example = f"{there} in {name}, where this file has {here}"
                self.differences.setdefault(version, {})[name] = example

    def merge(self, later: "KeyVersionTracker") -> None:
        for version, examples in later.differences.items():
            for name, example in examples.items():
                self.differences.setdefault(version, {}).setdefault(name, example)

    def versions(self) -> list[int]:
        """Returns the versions that give all keys made so far."""
        return [version for version in NORMALIZATIONS if version not in self.differences]

    def notes(self) -> list[str]:
        """Returns a line for the user about each version that does not."""
        return [
            f"Key version {version} reads {', and '.join(examples.values())}. To use these rows "
            f"with files or checkpoints of that version, pass --key_version={version}."
            for version, examples in self.differences.items()
        ]


def read_values(
    chunk: Chunk,
    column: int,
    version: int = NEWEST_KEY_VERSION,
    tracker: KeyVersionTracker | None = None,
) -> pa.DictionaryArray:
    """Returns the normalised values of a column, as they are hashed. Each distinct cell is read once."""
    cells = chunk.distinct(column)
    if typed_cells.is_whole(chunk.stored(column).type):
        return cells
    codes = cells.indices.to_numpy()
    lists = pc.starts_with(
        one_item_as_value(pc.utf8_trim_whitespace(cells.dictionary)), LIST_SEPARATOR
    )
    chunk.reject(values.as_mask(lists)[codes], column, "one value; name lists with --multi_valued")

    def normalize(texts: pa.Array, rules: Normalization) -> pa.Array:
        return values.normalize(one_item_as_value(texts), rules, chunk.dialect.decimal_comma)

    return _recoded(
        cells, _read(chunk, column, cells.dictionary, codes, normalize, version, tracker)
    )


def read_items(
    chunk: Chunk,
    column: int,
    version: int,
    separator: str | None,
    spaced: bool,
    tracker: KeyVersionTracker | None = None,
) -> tuple[pa.DictionaryArray, Array]:
    """Returns the normalised items of a column's lists, with a blank for each gap, and their lengths."""
    if typed_cells.is_list(kind := chunk.stored(column).type):
        items, lengths, *_ = chunk.items(column)
        assert lengths is not None
        if typed_cells.is_whole(kind.value_type):
            return items, lengths
        # Where the versions differ, the tracker must see whole rows.
        if not tracker or values.all_versions_agree(items.dictionary):
            rules = NORMALIZATIONS[version]
            texts = values.normalize(pc.utf8_trim_whitespace(items.dictionary), rules)
            if rules.canonical:
                chunk.expect_exact_ids(column)
                rounded = _has_rounded_id(texts)[items.indices.to_numpy()]
                chunk.reject(typed_cells.rows_with(rounded, lengths), column, _UNROUNDED)
            return _recoded(items, texts), lengths

    def split(texts: pa.Array, rules: Normalization) -> pa.Array:
        return values.split(texts, rules, separator, spaced, chunk.dialect.decimal_comma)

    rows = np.arange(len(chunk))
    lists = _read(chunk, column, chunk.as_written(column), rows, split, version, tracker)
    return lists.flatten().fill_null("").dictionary_encode(), typed_cells.list_lengths(lists)


def _read(
    chunk: Chunk,
    column: int,
    cells: pa.Array,
    codes: Array,
    parse: Callable[[pa.Array, Normalization], pa.Array],
    version: int,
    tracker: KeyVersionTracker | None,
) -> pa.Array:
    """Returns cells as values or lists by one key version, and rejects ids that have lost digits.

    `codes` says which of the cells each row of the chunk has.
    """

    def read_by(version: int) -> pa.Array:
        rules = NORMALIZATIONS[version]
        texts = cells if rules.canonical else values.as_in_version_1(cells, chunk.dialect.encoding)
        return parse(pc.utf8_trim_whitespace(texts), rules)

    is_canonical = NORMALIZATIONS[version].canonical
    if is_canonical:
        chunk.expect_exact_ids(column)
    if values.all_versions_agree(cells):
        return read_by(1)  # it has the fewest rules, and so is the fastest
    result = read_by(version)
    present = values.without_gaps(result)
    if is_canonical:
        chunk.reject(_has_rounded_id(present)[codes], column, _UNROUNDED)
    if tracker:
        wanted = np.bincount(codes[chunk.good_rows()], minlength=len(cells)) > 0
        tracker.compare(chunk.name(column), wanted, present, read_by, version)
    return result


def _recoded(cells: pa.DictionaryArray, texts: pa.Array) -> pa.DictionaryArray:
    """Returns the cells with a new text for each distinct one. Those that have become equal get one code."""
    if texts.equals(cells.dictionary):
        return cells
    return texts.dictionary_encode().take(cells.indices)


def _as_text(column: pa.Array) -> pa.Array:
    if not pa.types.is_list(column.type):
        return column
    return pc.binary_join_element_wise("", pc.binary_join(column, LIST_SEPARATOR), LIST_SEPARATOR)


def _has_rounded_id(column: pa.Array) -> Array:
    if not pa.types.is_list(column.type):
        rounded = values.has_punctuation(column)
        rounded[rounded] = values.matches(values.select(column, rounded), ROUNDED)
        return rounded
    rows = pc.list_parent_indices(column).to_numpy()[_has_rounded_id(column.flatten())]
    return np.bincount(rows, minlength=len(column)) > 0
