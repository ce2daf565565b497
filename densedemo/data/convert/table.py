"""Any CSV or Parquet table, with its columns named by flags."""

import argparse
import re
from dataclasses import dataclass
from functools import partial

import farmhash
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.data.convert.chunk import MISSING, Chunk, flags
from densedemo.data.convert.conversion import (
    Conversion,
    Source,
    add_key_flags,
    find_column,
    with_buckets,
)
from densedemo.data.convert.layout import Expectation
from densedemo.data.convert.parquet import LIST_SEPARATOR
from densedemo.data.samples import Bags, Samples
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError

_ROLES = ("label", "weight", "categorical", "multi_valued", "numeric")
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    many = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLS"}
    parser.epilog = "COLS is names in any letter case, or numbers from 1 such as 2,5-9."
    add("--label", metavar="COL", help="0 or 1, true or false; leave it out for unlabelled rows")
    add("--categorical", help="one id or string each", **many)  # type: ignore[arg-type]
    add("--numeric", help="numbers; a blank counts as 0", **many)  # type: ignore[arg-type]
    add("--multi_valued", help="lists of ids or strings", **many)  # type: ignore[arg-type]
    add("--weight", metavar="COL", help="sample weights")
    add("--list_separator", metavar="TEXT", help="between a list's ids (default: | or ; or ,)")
    add(
        "--header", choices=["auto", "yes", "no"], default="auto", help="where columns go by number"
    )
    add_key_flags(parser)


def run(args: argparse.Namespace) -> None:
    wanted = {role: _column_names(getattr(args, role)) for role in _ROLES}
    keyed = [name.lower() for name in wanted["categorical"] + wanted["multi_valued"]]
    if not keyed:
        raise DenseDemoError("there is nothing to look up. Give --categorical or --multi_valued.")
    names = tuple(n.lower() for names in wanted.values() for n in names if not n.isdecimal())
    header = {"auto": None, "yes": True, "no": False}[args.header]
    conversion, buckets = Conversion(args, Expectation(1, names, header)), args.buckets_per_slot
    recipes = [_recipe(source, wanted, args) for source in conversion.sources]
    schema = Schema(
        len(wanted["categorical"]),
        1,
        lists=len(wanted["multi_valued"]),
        floats=len(wanted["numeric"]),
        labels=conversion.all_labelled([recipe.labelled for recipe in recipes]),
        weights=bool(wanted["weight"]),
        source={
            "kind": "table",
            **{role: [name.lower() for name in wanted[role]] for role in _ROLES[2:]},
            "list_separator": args.list_separator,
            "buckets_per_slot": buckets,
            "keys": f"hashes of {', '.join(keyed)}" + (f" in {buckets} buckets" if buckets else ""),
        },
    )
    conversion.write(
        with_buckets(schema, buckets),
        conversion.rows([partial(_parse, recipe) for recipe in recipes]),
    )


def _column_names(given: str | list[str] | None) -> list[str]:
    if not isinstance(given, list):
        return [given.strip()] if given else []
    names: list[str] = []
    for name in filter(None, (part.strip() for text in given for part in text.split(","))):
        span = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", name)
        names += (span and list(map(str, range(int(span[1]), int(span[2]) + 1)))) or [name]
    return names


def _recipe(source: Source, wanted: dict[str, list[str]], args: argparse.Namespace) -> _Recipe:
    columns = {
        role: [find_column(source, role, name) for name in names] for role, names in wanted.items()
    }
    labelled = False
    for label in columns["label"]:
        if sum(label in numbers for numbers in columns.values()) > 1:
            raise DenseDemoError(
                f"the label {args.label!r} is also named as a feature. Drop it there."
            )
        labelled = any(row[label].lower() not in MISSING for row in source.sample)
    return _Recipe(columns, labelled, args.buckets_per_slot, args.list_separator)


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
        samples["floats"] = np.stack(
            [chunk.numbers(c, blank=0) for c in columns["numeric"]], axis=1
        )
    slots = len(columns["categorical"])
    samples["keys"] = np.empty((len(chunk), slots, 1), np.int64)
    for slot, column in enumerate(columns["categorical"]):
        lists = pc.starts_with(chunk.text(column), LIST_SEPARATOR)
        chunk.reject(flags(lists), column, "one value; name lists with --multi_valued")
        samples["keys"][:, slot, 0] = _hash(chunk.ids(column), slot, recipe.buckets)
    for i, column in enumerate(columns["multi_valued"]):
        items, lengths = _split(chunk.text(column), recipe.list_separator)
        samples[f"list_{i}"] = Bags(
            _hash(chunk.plain_ids(items), slots + i, recipe.buckets), lengths
        )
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
    if not separator:
        spaced = pc.match_substring_regex(cells, SPACED)
        if pc.any(spaced).as_py():
            cells = pc.if_else(
                spaced, pc.replace_substring_regex(cells, r"\s+", LIST_SEPARATOR), cells
            )
    lists = pc.split_pattern(cells, LIST_SEPARATOR)
    items = pc.utf8_trim_whitespace(lists.flatten())
    present = pc.not_equal(items, "")
    rows = pc.list_parent_indices(lists).filter(present).to_numpy()
    return items.filter(present), np.bincount(rows, minlength=len(cells))
