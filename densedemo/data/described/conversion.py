"""Converts a table whose features go by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from densedemo.data.convert.chunk import Chunk, is_missing
from densedemo.data.convert.columns import (
    Source,
    announce,
    check_same_order,
    find_column,
    has_column,
    is_spaced,
)
from densedemo.data.convert.conversion import Conversion, Options
from densedemo.data.convert.keys import KeyMaker, Salt
from densedemo.data.convert.layout import Hints, untyped
from densedemo.data.convert.spelling import NEWEST
from densedemo.data.described.recipe import Recipe
from densedemo.data.header import Header
from densedemo.data.samples import Bags, Samples
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError
from densedemo.features.description import Description, Feature, Label, Number
from densedemo.features.names import key_prefix

Columns = Mapping[str, int]  # of one file, by the name of a feature, number or label
_WEIGHT, _GROUP = "--weight", "--group"  # among them, under names that no column has
RowCheck = Callable[[Chunk, Columns, Samples], None]


def convert(options: Options, recipe: Recipe, hints: Hints | None = None) -> Header:
    """`options` has the files, and the recipe all the rest that it can hold."""
    options = replace(options, id_column=recipe.id_column, where=recipe.where)
    names = [column.lower() for column in recipe.columns() if not column.isdecimal()]
    labels = {column.lower() for column in recipe.label + recipe.real_label}
    hints = replace(hints or Hints(), names=tuple(n for n in names if n not in labels))
    conversion = Conversion(options, hints)
    first = conversion.sources[0]
    description = recipe.describe(partial(_name_of, first))
    return convert_as(conversion, description, recipe.weight, recipe.group)


def convert_as(
    conversion: Conversion,
    description: Description,
    weight: str | None = None,
    group: str | None = None,
    check: RowCheck | None = None,
) -> Header:
    sources, others = conversion.sources, {_WEIGHT: weight, _GROUP: group}
    found = [_find_columns(source, description, others) for source in sources]
    check_same_order(sources, [list(columns.values()) for columns in found])
    announce(sources, [_by_role(description, columns) for columns in found])
    keys = KeyMaker(NEWEST, description.buckets, description.list_separator)

    def as_written_in(source: Source, columns: Columns) -> Description:
        features = [
            replace(f, spaced=f.is_list and is_spaced(source, columns[f.name]))
            for f in description.features
        ]
        return replace(description, features=tuple(features))

    def parse(own: Description, columns: Columns, chunk: Chunk) -> Samples:
        samples = _parse(own, columns, keys, chunk)
        if check:
            check(chunk, columns, samples)
        return samples

    each = list(map(as_written_in, sources, found))
    rows = conversion.rows([partial(parse, *pair) for pair in zip(each, found, strict=True)])
    return conversion.write(schema_for(each[0], weights=bool(weight)), rows)


def schema_for(description: Description, **fields: Any) -> Schema:
    source = {"kind": "described", "key_version": NEWEST}
    return Schema.described(description, source=source, **fields)


def salt_of(feature: Feature) -> Salt:
    return Salt(key_prefix(feature.table))


def newest_items(lists: Bags, feature: Feature) -> Bags:
    """Oldest first, and cut to the feature's longest."""
    lengths = np.minimum(lists.lengths, feature.max_length or np.iinfo(np.int32).max)
    ends, stored_ends = np.cumsum(lists.lengths, dtype=np.int64), np.cumsum(lengths, dtype=np.int64)
    age = np.repeat(stored_ends, lengths) - 1 - np.arange(lengths.sum())  # 0 for the newest
    if feature.newest_first:
        return Bags(lists.keys[np.repeat(ends - lists.lengths, lengths) + age], lengths)
    return Bags(lists.keys[np.repeat(ends - 1, lengths) - age], lengths)


def _name_of(source: Source, column: str) -> str:
    if not column.isdecimal() or has_column(source, column):
        return column
    number = find_column(source, "features", column)
    cell = source.header[number] if source.header else ""
    return cell[: len(untyped(cell))] if cell else f"column_{number + 1}"


def _find_columns(
    source: Source, description: Description, others: Mapping[str, str | None]
) -> Columns:
    def find(flag: str, each: Feature | Number | Label) -> tuple[str, int]:
        return each.name, find_column(source, flag, each.column or each.name)

    found = dict(
        find("multi_valued" if f.is_list else "categorical", f) for f in description.features
    )
    found |= dict(find("numeric", number) for number in description.numbers)
    try:
        found |= dict(find("labels", label) for label in description.labels)
    except DenseDemoError as error:
        message = str(error).replace("--labels", "--label")
        raise DenseDemoError(f"{message} For rows without labels, pass --no_labels.") from error
    return found | {flag: find_column(source, flag[2:], c) for flag, c in others.items() if c}


def _by_role(description: Description, columns: Columns) -> dict[str, list[int]]:
    roles: dict[str, Sequence[Feature | Number | Label]] = {
        "label": description.labels,
        "categorical": description.singles,
        "multi_valued": description.lists,
        "numeric": description.numbers,
    }
    found = {role: [columns[each.name] for each in named] for role, named in roles.items() if named}
    return found | {flag[2:]: [columns[flag]] for flag in (_WEIGHT, _GROUP) if flag in columns}


def _parse(description: Description, columns: Columns, keys: KeyMaker, chunk: Chunk) -> Samples:
    samples: Samples = {"keys": np.empty((len(chunk), len(description.singles), 1), np.int64)}
    if labels := [(label.is_real, columns[label.name]) for label in description.labels]:
        values = [chunk.numbers(i) if is_real else _binary(chunk, i) for is_real, i in labels]
        samples["labels"] = np.stack(values, axis=1)
    if _WEIGHT in columns:
        samples["weights"] = chunk.numbers(columns[_WEIGHT])
        chunk.reject(samples["weights"] < 0, columns[_WEIGHT], "a weight (0 or more)")
    if _GROUP in columns:
        unfolded = KeyMaker(NEWEST, None, None)
        samples["groups"] = unfolded.of_values(chunk, columns[_GROUP], Salt(""))
    if numbers := [_number(chunk, columns[n.name], n.log) for n in description.numbers]:
        samples["floats"] = np.stack(numbers, axis=1)
    for slot, feature in enumerate(description.singles):
        column, edges = columns[feature.name], feature.edges
        samples["keys"][:, slot, 0] = (
            _bucket(chunk, column, edges)
            if edges
            else keys.of_values(chunk, column, salt_of(feature))
        )
    for i, feature in enumerate(description.lists):
        lists = keys.of_lists(chunk, columns[feature.name], salt_of(feature), feature.spaced)
        samples[f"list_{i}"] = newest_items(lists, feature)
    return samples


def _binary(chunk: Chunk, column: int) -> np.ndarray:
    return chunk.labels(column, "a label (0 or 1). Declare any other number with --real_label")


def _number(chunk: Chunk, column: int, log: bool) -> np.ndarray:
    values = chunk.numbers(column, blank=0).astype(np.float32)
    return np.sign(values) * np.log1p(np.abs(values)) if log else values


def _bucket(chunk: Chunk, column: int, edges: Sequence[float]) -> np.ndarray:
    below = np.searchsorted(np.array(edges, np.float32), _number(chunk, column, False), "right")
    return np.where(is_missing(chunk.text(column)), 0, 1 + below)
