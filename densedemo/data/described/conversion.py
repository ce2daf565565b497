"""Converts a table whose features go by name."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from densedemo.data.convert.chunk import Chunk, is_missing
from densedemo.data.convert.columns import (
    Source,
    announce,
    check_header_is_clear,
    check_same_order,
    is_spaced,
)
from densedemo.data.convert.conversion import Conversion, Options
from densedemo.data.convert.keys import KeyMaker, Salt
from densedemo.data.convert.layout import Hints, position_in
from densedemo.data.convert.lists import NO_PADDING, ListReader, Lists, padding_item
from densedemo.data.convert.spelling import NEWEST, SPELLINGS
from densedemo.data.described import matching
from densedemo.data.described.history_checks import AlignmentCheck, MeetingCheck
from densedemo.data.described.matching import GROUP_FLAG, WEIGHT_FLAG, Columns
from densedemo.data.described.recipe import Recipe
from densedemo.data.description import Description, Feature, Label, Number
from densedemo.data.header import Header
from densedemo.data.names import folded, key_prefix
from densedemo.data.samples import Bags, Samples
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError

RowCheck = Callable[[Chunk, Columns, Mapping[str, Lists]], None]


def convert(options: Options, recipe: Recipe, hints: Hints | None = None) -> Header:
    """`options` has the files, and the recipe all the rest that it can hold."""
    options = replace(
        options, id_column=recipe.id_column, where=recipe.where, encoding=recipe.text_encoding()
    )
    # A header is known without its labels, so that one which lacks them gets the right advice.
    labels = set(recipe.label + recipe.real_label)
    picked = [column for column in recipe.columns() if column.isdecimal() or column not in labels]
    conversion = Conversion(options, (hints or Hints()).picking(picked))
    name_of = partial(matching.name_of, conversion.sources[0])
    description = recipe.describe(name_of, lambda text: padding_item(text, SPELLINGS[NEWEST]))
    found = [matching.as_picked(source, description, recipe) for source in conversion.sources]
    matching.check_names_differ(conversion.sources[0], recipe)
    for source in () if labels else conversion.sources:
        check_header_is_clear(source)

    def lists_but(columns: Collection[str]) -> set[str]:
        exempt = {folded(name_of(column)) for column in columns}
        return {each.name for each in description.lists if folded(each.name) not in exempt}

    unpadded = [column for column, value in recipe.padding.items() if value == NO_PADDING]
    parser = Parser(description, lists_but(unpadded), lists_but(recipe.disjoint))
    return convert_as(conversion, parser, found)


def convert_like(options: Options, description: Description) -> Header:
    """Converts logs as a model's training data was. Labels are kept if the logs have them all."""
    inputs: list[Feature | Number] = [*description.features, *description.numbers]
    widest = max(position_in(each.column or "") for each in inputs)
    headings = [e.name if position_in(e.column or "") else e.column or e.name for e in inputs]
    conversion = Conversion(options, Hints(max(widest, 1), Hints().picking(headings).names))
    sources, kept = conversion.sources, replace(description, labels=(), group=None)
    found = [matching.as_stored(source, kept) for source in sources]
    with suppress(DenseDemoError):
        found = [matching.as_stored(source, description) for source in sources]
        kept = replace(description, group=None)
    return convert_as(conversion, Parser(kept), found)


def convert_as(conversion: Conversion, parser: "Parser", found: Sequence[Columns]) -> Header:
    """`found` has the columns of each source."""
    sources, description = conversion.sources, parser.description
    used = [list(columns.values()) for columns in found]
    check_same_order(sources, used)
    announce(sources, [_by_role(description, columns) for columns in found])
    features = [
        replace(f, spaced=f.is_list and is_spaced(sources[0], found[0][f.name]))
        for f in description.features
    ]
    stored = replace(description, features=tuple(features))
    parsers = [partial(parser.parse, *pair) for pair in zip(sources, found, strict=True)]
    rows = conversion.rows(parsers, used, [parser.finish])
    return conversion.write(schema_for(stored, weights=WEIGHT_FLAG in found[0]), rows)


class Parser:
    """Turns the chunks of all sources into samples, and follows their lists from one to the next.

    Args:
        may_be_padded: the lists that are refused if they look padded.
        must_meet: those that are refused if they never hold a candidate of their table.
        check: notes further bad rows.
    """

    def __init__(
        self,
        description: Description,
        may_be_padded: Collection[str] = (),
        must_meet: Collection[str] = (),
        check: RowCheck | None = None,
    ) -> None:
        self.description, self._check = description, check
        self._keys = keys = KeyMaker(NEWEST, description.buckets, description.list_separator)
        self._readers = {
            f.name: ListReader(keys, f.name, f.padding, f.name in may_be_padded)
            for f in description.lists
        }
        candidates: dict[str, list[Feature]] = {}
        for feature in (f for f in description.singles if not f.edges):
            candidates.setdefault(feature.table, []).append(feature)
        histories = [feature for feature in description.lists if feature.table in candidates]
        self._meetings = [
            MeetingCheck(f, candidates[f.table], bool(description.labels))
            for f in histories
            if f.name in must_meet
        ]
        self._alignments = [
            AlignmentCheck(a, b) for a, b in combinations(histories, 2) if a.table != b.table
        ]

    def parse(self, source: Source, columns: Columns, chunk: Chunk) -> Samples:
        description, keys = self.description, self._keys
        samples, values = _numbers_and_groups(description, columns, chunk), {}
        samples["keys"] = np.empty((len(chunk), len(description.singles), 1), np.int64)
        for slot, feature in enumerate(description.singles):
            if feature.edges:
                samples["keys"][:, slot, 0] = _bucket(chunk, columns[feature.name], feature.edges)
            else:
                values[feature.name] = keys.values_in(chunk, columns[feature.name])
                samples["keys"][:, slot, 0] = keys.hash(values[feature.name], salt_of(feature))
        lists = {
            name: reader.read(chunk, columns[name], is_spaced(source, columns[name]))
            for name, reader in self._readers.items()
        }
        for i, feature in enumerate(description.lists):
            own = lists[feature.name]
            places, lengths = _newest_items(own.lengths, feature)
            samples[f"list_{i}"] = Bags(
                keys.hash(own.items.take(places), salt_of(feature)), lengths
            )
        if self._check:
            self._check(chunk, columns, lists)
        for meeting in self._meetings:
            meeting.see(
                chunk, lists[meeting.history.name], [values[f.name] for f in meeting.candidates]
            )
        for alignment in self._alignments:
            names = [feature.name for feature in alignment.features]
            alignment.see(chunk, [columns[name] for name in names], [lists[name] for name in names])
        return samples

    def finish(self) -> None:
        """Raises what only the whole log shows."""
        for reader in self._readers.values():
            reader.finish()
        for meeting in self._meetings:
            meeting.finish()
        for alignment in self._alignments:
            alignment.finish()


def schema_for(description: Description, **fields: Any) -> Schema:
    source = {"kind": "described", "key_version": NEWEST}
    return Schema.described(description, source=source, **fields)


def salt_of(feature: Feature) -> Salt:
    return Salt(key_prefix(feature.table))


def _newest_items(lengths: np.ndarray, feature: Feature) -> tuple[np.ndarray, np.ndarray]:
    """The places of the items that are kept, oldest first, and how many each list keeps."""
    kept = feature.stored_lengths(lengths)
    ends, stored_ends = np.cumsum(lengths, dtype=np.int64), np.cumsum(kept, dtype=np.int64)
    age = np.repeat(stored_ends, kept) - 1 - np.arange(kept.sum())  # 0 for the newest
    if feature.newest_first:
        return np.repeat(ends - lengths, kept) + age, kept
    return np.repeat(ends - 1, kept) - age, kept


def _by_role(description: Description, columns: Columns) -> dict[str, list[int]]:
    roles: dict[str, Sequence[Feature | Number | Label]] = {
        "label": description.labels,
        "categorical": description.singles,
        "multi_valued": description.lists,
        "numeric": description.numbers,
    }
    found = {role: [columns[each.name] for each in named] for role, named in roles.items() if named}
    return found | {f[2:]: [columns[f]] for f in (WEIGHT_FLAG, GROUP_FLAG) if f in columns}


def _numbers_and_groups(description: Description, columns: Columns, chunk: Chunk) -> Samples:
    samples: Samples = {}
    if labels := [(label.is_real, columns[label.name]) for label in description.labels]:
        values = [chunk.numbers(i) if is_real else _binary(chunk, i) for is_real, i in labels]
        samples["labels"] = np.stack(values, axis=1)
    if WEIGHT_FLAG in columns:
        samples["weights"] = chunk.numbers(columns[WEIGHT_FLAG])
        chunk.reject(samples["weights"] < 0, columns[WEIGHT_FLAG], "a weight (0 or more)")
    if GROUP_FLAG in columns:
        unfolded = KeyMaker(NEWEST, None, None)
        samples["groups"] = unfolded.of_values(chunk, columns[GROUP_FLAG], Salt(""))
    if numbers := [_number(chunk, columns[n.name], n.log) for n in description.numbers]:
        samples["floats"] = np.stack(numbers, axis=1)
    return samples


def _binary(chunk: Chunk, column: int) -> np.ndarray:
    return chunk.labels(column, "a label (0 or 1). Declare any other number with --real_label")


def _number(chunk: Chunk, column: int, log: bool) -> np.ndarray:
    values = chunk.numbers(column, blank=0).astype(np.float32)
    return np.sign(values) * np.log1p(np.abs(values)) if log else values


def _bucket(chunk: Chunk, column: int, edges: Sequence[float]) -> np.ndarray:
    below = np.searchsorted(np.array(edges, np.float32), _number(chunk, column, False), "right")
    return np.where(is_missing(chunk.text(column)), 0, 1 + below)
