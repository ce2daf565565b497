"""Criteo click logs: a label, 13 counts and 26 hexadecimal ids a row."""

import re
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.data.convert.chunk import LABEL_WORDS, MISSING, NUMBER, Chunk, is_missing
from densedemo.data.convert.conversion import Conversion, Options, Source
from densedemo.data.convert.layout import Hints
from densedemo.data.header import Header
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError

FLOATS, SLOTS = 13, 26
SLOT_SHIFT = 40  # key = slot << 40 | (id + 1); a blank id counts as -1
_FEATURES = FLOATS + SLOTS
ID_DIGITS = 8
_NOT_HEX = 255
_HEX_VALUES = np.full(256, _NOT_HEX, np.uint8)
_HEX_VALUES[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
_LABEL_NAME = re.compile(r"labels?|(is_?)?click(ed)?|target|y")
_ID_NAME = re.compile(r"|(.*[ _])?(id|idx|index)|row.*|unnamed.*|#|no\.?")
_FLOAT_NAME = re.compile(r"(?:i|int\w*?|dense\w*?|num\w*?)[ _]?([0-9]+)")
_SLOT_NAME = re.compile(r"(?:c|cat\w*?|sparse\w*?)[ _]?([0-9]+)")


@dataclass(frozen=True)
class _Columns:
    label: int | None
    floats: list[int]
    ids: list[int]
    blank_label: int | None = None  # a column for labels that has none


def convert(options: Options, labels: bool | None = None) -> Header:
    """`labels` says whether the column before the features is the label; None finds out."""
    conversion, buckets = Conversion(options, Hints(min_columns=_FEATURES)), options.buckets
    columns = [_find_columns(source, labels) for source in conversion.sources]
    labelled = conversion.all_labelled([each.label is not None for each in columns])
    # Files that are read together must agree in this text, so it is a format: never reword it.
    keys = f"Criteo ids in {buckets} buckets" if buckets else "raw Criteo ids"
    source = {"kind": "criteo", "buckets_per_slot": buckets, "keys": keys}
    schema = Schema(SLOTS, 1, floats=FLOATS, labels=labelled, source=source)
    return conversion.write(schema, conversion.rows([partial(_parse, c, buckets) for c in columns]))


def _parse(columns: _Columns, buckets: int | None, chunk: Chunk) -> Samples:
    samples = {} if columns.label is None else {"labels": chunk.labels(columns.label)}
    if columns.blank_label is not None:
        chunk.expect_no_labels(columns.blank_label)
    floats = np.stack([chunk.numbers(column, 0, counts=True) for column in columns.floats], axis=1)
    ids = np.stack([_read_ids(chunk, column) for column in columns.ids], axis=1) + 1
    slots = np.arange(SLOTS)
    keys = slots * buckets + ids % buckets if buckets else slots << SLOT_SHIFT | ids
    return samples | {"floats": floats, "keys": keys[:, :, None]}


def _read_ids(chunk: Chunk, column: int) -> np.ndarray:
    """The values of hexadecimal ids, and -1 for a blank. It is faster than Arrow's cast."""
    cells = chunk.ids(column)
    lengths = pc.binary_length(cells).to_numpy()
    blank, too_long = lengths == 0, lengths > ID_DIGITS
    if too_long.any():
        cells = pc.if_else(pa.array(too_long), "?", cells)
    padded = pc.ascii_lpad(cells, ID_DIGITS, "0").buffers()[2]
    digits = _HEX_VALUES[np.frombuffer(padded, np.uint8, len(chunk) * ID_DIGITS)]
    if digits.max() == _NOT_HEX:
        blank |= is_missing(cells)
        bad = (digits == _NOT_HEX).reshape(-1, ID_DIGITS).any(axis=1) & ~blank
        chunk.reject(bad, column, "an id of up to 8 hexadecimal digits")
    ids = (digits[0::2] << 4 | digits[1::2]).view(">u4").astype(np.int64)
    return np.where(blank, -1, ids)


def _find_columns(source: Source, labels: bool | None) -> _Columns:
    names = [name.lower() for name in source.header or []]
    floats, ids = _numbered(names, _FLOAT_NAME), _numbered(names, _SLOT_NAME)
    named_labels = [i for i, name in enumerate(names) if _LABEL_NAME.fullmatch(name)]
    if (len(floats), len(ids)) != (FLOATS, SLOTS):
        features = _features_by_position(source, named_labels)
        floats, ids = features[:FLOATS], features[FLOATS:]
    before = [i for i in range(min(floats + ids)) if not (names and _ID_NAME.fullmatch(names[i]))]
    label = next(iter(named_labels or before[-1:]), None)
    if label is None and labels:
        raise DenseDemoError(f"{source.path} has no column for a label. Leave out --labels=yes.")
    if label is not None and not labels:
        cells = [row[label].lower() for row in source.sample]
        if cells and all(cell in MISSING for cell in cells):
            return _Columns(None, floats, ids, blank_label=label)
        if labels is False or not (named_labels or _holds_labels(source, label, cells)):
            label = None
    return _Columns(label, floats, ids)


def _numbered(names: list[str], pattern: re.Pattern[str]) -> list[int]:
    """The columns whose names match, in the order of the numbers in their names."""
    numbers = {i: int(match[1]) for i, n in enumerate(names) if (match := pattern.fullmatch(n))}
    return sorted(numbers, key=numbers.__getitem__)


def _features_by_position(source: Source, labels: list[int]) -> list[int]:
    """The last 39 columns, not counting a named label or a delimiter that ends each line."""
    columns = [i for i in range(source.width) if i not in labels]
    if not _FEATURES <= len(columns) <= _FEATURES + 3:
        raise DenseDemoError(
            f"{source.path} has {source.width} columns; a Criteo log has a label, {FLOATS} counts "
            f"and {SLOTS} ids. For other files use `densedemo convert table`."
        )

    def holds_ids(column: int) -> bool:
        cells = [row[column] for row in source.sample if row[column].lower() not in MISSING]
        ids = [cell for cell in cells if len(cell) == ID_DIGITS and not re.match(NUMBER, cell)]
        return 2 * len(ids) > len(cells)

    def holds_counts(column: int) -> bool:
        cells = [row[column] for row in source.sample if row[column]]
        return bool(cells) and all(re.fullmatch(r"-?[0-9]{1,6}([.,]0)?", cell) for cell in cells)

    ends_in_delimiter = not any(row[columns[-1]] for row in source.sample)
    if len(columns) > _FEATURES and ends_in_delimiter and holds_ids(columns[-SLOTS - 1]):
        columns.pop()
    last_count, first_id, second_id = columns[-SLOTS - 1 : -SLOTS + 2]
    if holds_ids(last_count) or (holds_counts(first_id) and holds_ids(second_id)):
        raise DenseDemoError(
            f"the ids in {source.path} do not start in column {first_id + 1}, {SLOTS} from the end: "
            "a column is missing or added. Mend it, or add a header (label, I1 to I13, C1 to C26)."
        )
    return columns[-_FEATURES:]


def _holds_labels(source: Source, column: int, cells: list[str]) -> bool:
    """Tells an unnamed column of labels from one of row ids."""
    values = [re.sub(r"[.,]0*$", "", LABEL_WORDS.get(cell, cell)) for cell in cells]
    if len(set(values)) < len(values):
        return True  # ids do not repeat; any cell that is no label is reported as a bad row
    if not set(values) <= {"0", "1"}:
        return False
    as_published = source.delimiter == "\t" and source.header is None
    if values in (["0"], ["1"], ["0", "1"]) and column == 0 and not as_published:
        raise DenseDemoError(
            f"{source.path} is too short to tell whether its first column holds labels or row "
            "numbers. Pass --labels=yes or --labels=no."
        )
    return True
