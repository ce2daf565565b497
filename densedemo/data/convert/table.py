"""Any CSV or Parquet table, with its columns named by flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import farmhash
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.data.convert.chunk import MISSING, Chunk, as_mask
from densedemo.data.convert.conversion import Conversion, Options, Source, find_column
from densedemo.data.convert.layout import Hints
from densedemo.data.convert.parquet import LIST_SEPARATOR
from densedemo.data.header import Header
from densedemo.data.samples import Bags, Samples
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError

TRUTH = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
# How a cell of text becomes a list. An exported model uses the same expressions.
MARKS = ("|", ";", ",")
PRINTED = r"(?s)^\[(.*)\]$"  # ['a', 'b'] or [1 2]
STARTS_QUOTED = r"""^\s*['"]"""
QUOTED_ITEM = r"""\s*(?:'([^']*)'|"([^"]*)")\s*,?"""
_WORD = rf"[^\s{LIST_SEPARATOR}]*[0-9][^\s{LIST_SEPARATOR}]*"
SPACED = rf"^\s*{_WORD}(\s+{_WORD})+\s*$"  # every word has a digit: "12 7" but not "New York"


@dataclass(frozen=True)
class _Recipe:
    columns: dict[str, list[int]]  # by role
    labelled: bool
    buckets: int | None
    list_separator: str | None


def convert(
    options: Options,
    columns: Mapping[str, Sequence[str]],
    header: bool | None = None,
    list_separator: str | None = None,
) -> Header:
    """`columns` has the names or numbers of the columns in each role: "label" and "weight" (one or
    none), "categorical", "multi_valued" and "numeric". `header` says whether there is one.
    """
    lower = {role: [name.lower() for name in names] for role, names in columns.items()}
    if not (keyed := ", ".join(lower["categorical"] + lower["multi_valued"])):
        raise DenseDemoError("there is nothing to look up. Give --categorical or --multi_valued.")
    names = tuple(name for names in lower.values() for name in names if not name.isdecimal())
    conversion, buckets = Conversion(options, Hints(1, names, header)), options.buckets
    recipes = [
        _Recipe(*_find_columns(source, columns), buckets, list_separator)
        for source in conversion.sources
    ]
    schema = Schema(
        slots=len(columns["categorical"]),
        nnz=1,
        lists=len(columns["multi_valued"]),
        floats=len(columns["numeric"]),
        labels=conversion.all_labelled([recipe.labelled for recipe in recipes]),
        weights=bool(columns["weight"]),
        source={
            "kind": "table",
            **{role: lower[role] for role in ("categorical", "multi_valued", "numeric")},
            "list_separator": list_separator,
            "buckets_per_slot": buckets,
            # Files that are read together must agree in this text: never reword it.
            "keys": f"hashes of {keyed}" + (f" in {buckets} buckets" if buckets else ""),
        },
    )
    return conversion.write(schema, conversion.rows([partial(_parse, each) for each in recipes]))


def _find_columns(
    source: Source, names: Mapping[str, Sequence[str]]
) -> tuple[dict[str, list[int]], bool]:
    """The columns in each role, and whether that of the label holds any."""
    columns = {role: [find_column(source, role, name) for name in names[role]] for role in names}
    for label, name in zip(columns["label"], names["label"], strict=True):
        if sum(label in numbers for numbers in columns.values()) > 1:
            raise DenseDemoError(f"the label {name!r} is also named as a feature. Drop it there.")
    labels = [row[column].lower() for column in columns["label"] for row in source.sample]
    return columns, any(label not in MISSING for label in labels)


def _parse(recipe: _Recipe, chunk: Chunk) -> Samples:
    columns = recipe.columns
    samples: Samples = {}
    for column in columns["label"]:
        if recipe.labelled:
            samples["labels"] = chunk.labels(column)
        else:
            chunk.expect_no_labels(column)
    for column in columns["weight"]:
        samples["weights"] = chunk.numbers(column)
        chunk.reject(samples["weights"] < 0, column, "a weight (0 or more)")
    if columns["numeric"]:
        samples["floats"] = np.stack([chunk.numbers(c, blank=0) for c in columns["numeric"]], 1)
    slots = len(columns["categorical"])
    samples["keys"] = np.empty((len(chunk), slots, 1), np.int64)
    for slot, column in enumerate(columns["categorical"]):
        lists = pc.starts_with(chunk.text(column), LIST_SEPARATOR)
        chunk.reject(as_mask(lists), column, "one value; name lists with --multi_valued")
        samples["keys"][:, slot, 0] = _hash(chunk.ids(column), slot, recipe.buckets)
    for i, column in enumerate(columns["multi_valued"]):
        items, lengths = _split(chunk.text(column), recipe.list_separator)
        keys = _hash(chunk.plain_ids(items), slots + i, recipe.buckets)
        samples[f"list_{i}"] = Bags(keys, lengths)
    return samples


def _hash(values: pa.Array, slot: int, buckets: int | None) -> np.ndarray:
    """FarmHash's Fingerprint64 of `<slot>:<value>`, which `tf.fingerprint` computes too."""
    encoded = values.dictionary_encode()
    texts = (f"{slot}:{TRUTH.get(value, value)}" for value in encoded.dictionary.to_pylist())
    keys = np.fromiter(map(farmhash.Fingerprint64, texts), np.uint64).view(np.int64)
    return (slot * buckets + keys % buckets if buckets else keys)[encoded.indices.to_numpy()]


def _split(cells: pa.Array, separator: str | None) -> tuple[pa.Array, np.ndarray]:
    """The items of all lists, and how many each has. A cell splits at the first kind of mark it has."""
    printed = pc.match_substring_regex(cells, PRINTED)
    if pc.any(printed).as_py():
        inner = pc.utf8_slice_codeunits(cells, 1, -1)
        quoted = pc.replace_substring_regex(inner, QUOTED_ITEM, LIST_SEPARATOR + r"\1\2")
        items = pc.if_else(pc.match_substring_regex(inner, STARTS_QUOTED), quoted, inner)
        cells = pc.if_else(printed, items, cells)
    for mark in [separator] if separator else MARKS:
        marked = pc.replace_substring(cells, mark, LIST_SEPARATOR)
        cells = pc.if_else(pc.match_substring(cells, LIST_SEPARATOR), cells, marked)
    if not separator and pc.any(spaced := pc.match_substring_regex(cells, SPACED)).as_py():
        cells = pc.if_else(spaced, pc.replace_substring_regex(cells, r"\s+", LIST_SEPARATOR), cells)
    lists = pc.split_pattern(cells, LIST_SEPARATOR)
    items = pc.utf8_trim_whitespace(lists.flatten())
    present = pc.not_equal(items, "")
    rows = pc.list_parent_indices(lists).filter(present).to_numpy()
    return items.filter(present), np.bincount(rows, minlength=len(cells))
