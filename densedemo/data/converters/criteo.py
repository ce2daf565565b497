"""Converts Criteo click logs, whose rows have a label, 13 counts and 26 hexadecimal ids."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from densedemo.data.converters.conversion import Conversion, Options, all_labelled
from densedemo.data.converters.findings import Findings
from densedemo.data.converters.keys import hexadecimal_keys
from densedemo.data.converters.pieces import Parser
from densedemo.data.features import Hexadecimal
from densedemo.data.format.header import Header
from densedemo.data.samples import Samples
from densedemo.data.schema import positional_schema
from densedemo.data.sources.chunk import LABEL_WORDS, NUMBER, Chunk
from densedemo.data.sources.layout import Hints, without_type
from densedemo.data.sources.source import Source, announce
from densedemo.errors import DenseDemoError

FLOATS, SLOTS = 13, 26
_FEATURES = FLOATS + SLOTS
_LABEL_NAME = re.compile(r"labels?|(is_?)?click(ed)?|target|y")
_ID_NAME = re.compile(r"|(.*[ _])?(id|idx|index)|row.*|unnamed.*|#|no\.?")
_FLOAT_NAME = re.compile(r"(?:i|int\w*?|dense\w*?|num\w*?)[ _]?([0-9]+)")
_SLOT_NAME = re.compile(r"(?:c|cat\w*?|sparse\w*?)[ _]?([0-9]+)")


@dataclass(frozen=True)
class _Columns:
    label: list[int]  # one column, or none
    floats: list[int]
    ids: list[int]
    blank_label: int | None = None  # a column for labels that has none


def convert(options: Options, labels: bool | None, stated: Mapping[str, Sequence[str]]) -> Header:
    """Converts the logs, and returns the new file's header.

    `labels` says whether the column before the features is the label, and None finds that out.
    `stated` has the names or numbers of the "label_column", "numeric" or "categorical" columns.
    """
    buckets = options.buckets
    numbers = tuple(name for names in stated.values() for name in names if name.isdecimal())
    conversion = Conversion(options, Hints(_FEATURES, numbers=numbers))
    sources = conversion.sources
    columns = [_find_columns(source, labels, stated) for source in sources]
    announce(sources, [{"label": c.label, "counts": c.floats, "ids": c.ids} for c in columns])
    labelled = all_labelled(sources, [bool(c.label) for c in columns])
    # Files that are read together must agree in this text, so it is a format: never reword it.
    keys = f"Criteo ids in {buckets} buckets" if buckets else "raw Criteo ids"
    source = {"kind": "criteo", "buckets_per_slot": buckets, "keys": keys}
    schema = positional_schema(SLOTS, 1, floats=FLOATS, labels=labelled, source=source)
    rules = [f.rule for f in schema.features if isinstance(f.rule, Hexadecimal)]
    return conversion.convert(schema, [_parser(matched, rules) for matched in columns])


def _parser(columns: _Columns, rules: Sequence[Hexadecimal]) -> Parser:
    used = [*columns.label, columns.blank_label, *columns.floats, *columns.ids]
    return Parser(partial(_parse, columns, rules), used)


def _parse(columns: _Columns, rules: Sequence[Hexadecimal], chunk: Chunk, _: Findings) -> Samples:
    samples = {"labels": chunk.labels(columns.label[0])} if columns.label else {}
    if columns.blank_label is not None:
        chunk.expect_no_labels(columns.blank_label)
    floats = np.stack([chunk.numbers(column, 0, counts=True) for column in columns.floats], axis=1)
    keys = [hexadecimal_keys(chunk, *pair) for pair in zip(columns.ids, rules, strict=True)]
    return samples | {"floats": floats, "keys": np.stack(keys, axis=1)[:, :, None]}


def _find_columns(
    source: Source, labels: bool | None, stated: Mapping[str, Sequence[str]]
) -> _Columns:
    """Returns the columns of one log: as the user has stated them, or else as its header and cells show."""
    given = {flag: [source.find_column(flag, n) for n in stated[flag]] for flag in stated}
    names = [without_type(name) for name in source.header or []]
    named_labels = [i for i, name in enumerate(names) if _LABEL_NAME.fullmatch(name)]
    chosen = given.get("label_column") or named_labels
    floats, ids = _features(source, names, given, not_features=[*named_labels, *chosen])
    if set(chosen) & {*floats, *ids} or len({*floats, *ids}) < _FEATURES:
        raise DenseDemoError(f"a column of {source.path} is named twice. Give each one role.")
    before = [i for i in range(min(floats + ids)) if not (names and _ID_NAME.fullmatch(names[i]))]
    fits = chosen or [i for i in before if _may_hold_labels(source, i)] or before[-1:]
    if len(fits) > 1 and labels is not False:
        raise source.ambiguous("label", "label_column", fits)
    if not fits and labels:
        raise DenseDemoError(f"{source.path} has no column for a label. Leave out --labels=yes.")
    if fits and not labels:
        cells = [cell.lower() for cell in source.first_cells(fits[-1])]
        if cells and not source.first_values(fits[-1]):
            return _Columns([], floats, ids, blank_label=fits[-1])
        if labels is False or not (chosen or _holds_labels(source, fits[-1], cells)):
            return _Columns([], floats, ids)
    return _Columns(fits[-1:], floats, ids)


def _features(
    source: Source, names: list[str], given: Mapping[str, list[int]], not_features: list[int]
) -> tuple[list[int], list[int]]:
    """Returns the columns of the counts and of the ids: as given, by name, or else by place."""
    for flag, count in (("numeric", FLOATS), ("categorical", SLOTS)):
        if given.get(flag) and len(given[flag]) != count:
            raise DenseDemoError(f"--{flag} names {len(given[flag])} columns. Name {count}.")
    floats = given.get("numeric") or _numbered(names, _FLOAT_NAME)
    ids = given.get("categorical") or _numbered(names, _SLOT_NAME)
    if (len(floats), len(ids)) == (FLOATS, SLOTS):
        return floats, ids
    cure = "name the counts with --numeric and the ids with --categorical"
    for row in source.title:
        if _numbered([without_type(name) for name in row], _SLOT_NAME)[1:]:
            raise source.misfit_header(row, cure)
    features = _features_by_position(source, not_features)
    for named, placed in ((floats, features[:FLOATS]), (ids, features[FLOATS:])):
        if named != [i for i in placed if i in named]:
            raise DenseDemoError(
                f"the names in {source.path} are not those of {FLOATS} counts and then {SLOTS} "
                f"ids: {source.describe(named)}. Mend the header, or {cure}."
            )
    return features[:FLOATS], features[FLOATS:]


def _may_hold_labels(source: Source, column: int) -> bool:
    """Returns whether a named column holds only 0 and 1. Without names, the label goes by its place."""
    cells = {_as_digit(cell.lower()) for cell in source.first_cells(column)}
    return bool(source.header and cells) and cells <= {"0", "1"}


def _as_digit(cell: str) -> str:
    return re.sub(r"[.,]0*$", "", LABEL_WORDS.get(cell, cell))


def _numbered(names: list[str], pattern: re.Pattern[str]) -> list[int]:
    """Returns the columns whose names match, in the order of the numbers in their names."""
    numbers = {i: int(match[1]) for i, n in enumerate(names) if (match := pattern.fullmatch(n))}
    return sorted(numbers, key=numbers.__getitem__)


def _features_by_position(source: Source, labels: list[int]) -> list[int]:
    """Returns the last 39 columns, not counting a named label or a delimiter that ends each line."""
    columns = [i for i in range(source.width) if i not in labels]
    if not _FEATURES <= len(columns) <= _FEATURES + 3:
        raise DenseDemoError(
            f"{source.path} has {source.width} columns; a Criteo log has a label, {FLOATS} counts "
            f"and {SLOTS} ids. Name them with --numeric and --categorical, or for other files use "
            "`densedemo convert table`."
        )

    def holds_ids(column: int) -> bool:
        cells = source.first_values(column)
        ids = [c for c in cells if len(c) == Hexadecimal.DIGITS and not re.match(NUMBER, c)]
        return 2 * len(ids) > len(cells)

    def holds_counts(column: int) -> bool:
        cells = [cell for cell in source.first_cells(column) if cell]
        return bool(cells) and all(re.fullmatch(r"-?[0-9]{1,6}([.,]0)?", cell) for cell in cells)

    ends_in_delimiter = not any(source.first_cells(columns[-1]))
    if len(columns) > _FEATURES and ends_in_delimiter and holds_ids(columns[-SLOTS - 1]):
        columns.pop()
    last_count, first_id, second_id = columns[-SLOTS - 1 : -SLOTS + 2]
    if holds_ids(last_count) or (holds_counts(first_id) and holds_ids(second_id)):
        raise DenseDemoError(
            f"the ids in {source.path} do not start in column {first_id + 1}, {SLOTS} from the end: "
            "a column is missing or added. Mend it, or name the columns with --numeric and "
            "--categorical."
        )
    return columns[-_FEATURES:]


def _holds_labels(source: Source, column: int, cells: list[str]) -> bool:
    """Returns whether an unnamed column holds labels, and not the rows' ids."""
    values = list(map(_as_digit, cells))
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
