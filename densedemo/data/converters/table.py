"""The table converter: turns the columns of any log into the samples of a schema."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import pyarrow as pa

from densedemo import console
from densedemo.arrays import Array
from densedemo.data.converters import keys, matching
from densedemo.data.converters.config_schema import schema_by_name, schema_by_place
from densedemo.data.converters.conversion import Conversion, Options
from densedemo.data.converters.feature_config import FeatureConfig
from densedemo.data.converters.history_checks import AlignmentCheck, MeetingCheck
from densedemo.data.converters.lists import NO_PADDING, ListReader, Lists
from densedemo.data.converters.matching import Columns
from densedemo.data.features import Bucketized, Feature, Hashed, Number
from densedemo.data.format.header import Header
from densedemo.data.normalization import NEWEST_KEY_VERSION
from densedemo.data.samples import Bags, Samples
from densedemo.data.schema import Schema, named_schema
from densedemo.data.sources.chunk import Chunk
from densedemo.data.sources.layout import Hints, column_number
from densedemo.data.sources.source import Source, announce, check_same_order
from densedemo.errors import DenseDemoError

RowCheck = Callable[[Chunk, Columns, Mapping[str, Lists]], None]
_BINARY_LABEL = "a label (0 or 1). Declare any other number with --real_label"


def convert(
    options: Options,
    config: FeatureConfig,
    hints: Hints | None = None,
    named: bool = True,
    key_version: int = NEWEST_KEY_VERSION,
) -> Header:
    """Converts the logs of `options` as a feature config says, and returns the new file's header.

    Unless they are `named`, the features go by place, and may be hashed by an older `key_version`.
    """
    if not (config.categorical or config.multi_valued or config.edges):
        raise DenseDemoError("there is nothing to look up. Give --categorical or --multi_valued.")
    encoding, hints = config.text_encoding(), hints or Hints()
    options = replace(options, id_column=config.id_column, where=config.where, encoding=encoding)
    labels = config.label + config.real_label
    # The header is found without named labels, so that one which lacks them gets the right advice.
    picked = [c for c in config.columns() if not named or c.isdecimal() or c not in labels]
    conversion = Conversion(options, hints.picking(picked))
    if named:
        schema = schema_by_name(config, conversion.sources[0])
    else:
        schema = schema_by_place(config, conversion.sources, key_version)
    columns = [matching.match_config(source, schema, config) for source in conversion.sources]
    if not labels:
        for source in conversion.sources:
            source.check_header_is_clear()

    def lists_except(flag: str, exempt: Collection[str]) -> set[str]:
        skipped = {conversion.sources[0].find_column(flag, column) for column in exempt}
        return {f.name for f in schema.list_features if columns[0][f.name] not in skipped}

    unpadded = [column for column, value in config.padding.items() if value == NO_PADDING]
    parser = Parser(
        schema, lists_except("padding", unpadded), lists_except("disjoint", config.disjoint)
    )
    return parser.convert(conversion, columns)


def convert_like(options: Options, trained: Schema) -> Header:
    """Converts logs as a model's named features were. It keeps the labels if the logs have them all."""
    widest = max(column_number(item.column or "") for item in trained.inputs)
    headings = [
        item.column if item.column and not column_number(item.column) else item.name
        for item in trained.inputs
    ]
    conversion = Conversion(options, Hints(max(widest, 1), Hints().picking(headings).names))
    schema = named_schema(
        trained.features,
        trained.numbers,
        trained.labels,
        buckets=trained.buckets,
        list_separator=trained.list_separator,
    )
    try:
        columns = [matching.match_schema(source, schema) for source in conversion.sources]
    except DenseDemoError:
        schema = replace(schema, labels=())
        columns = [matching.match_schema(source, schema) for source in conversion.sources]
    return Parser(schema).convert(conversion, columns)


class Parser:
    """Turns the chunks of all sources into samples, and follows their lists from one to the next.

    Args:
        may_be_padded: the names of the lists that are refused if they look padded.
        must_meet: those of the histories that are refused if they never hold a candidate.
        check: rejects further rows.
    """

    def __init__(
        self,
        schema: Schema,
        may_be_padded: Collection[str] = (),
        must_meet: Collection[str] = (),
        check: RowCheck | None = None,
    ) -> None:
        self._schema, self._check = schema, check
        self._tracker = None
        if schema.key_versions:
            self._tracker = keys.KeyVersionTracker(schema.features[0].hashing.version)
        self._readers = {
            f.name: ListReader(f, schema, f.name in may_be_padded, self._tracker)
            for f in schema.list_features
        }
        candidates: dict[str, list[Feature]] = {}
        for feature in schema.single_features:
            if isinstance(feature.rule, Hashed):
                candidates.setdefault(feature.table, []).append(feature)
        histories = [feature for feature in schema.list_features if feature.table in candidates]
        self._meetings = [
            MeetingCheck(history, candidates[history.table], bool(schema.labels))
            for history in histories
            if history.name in must_meet
        ]
        self._alignments = [
            AlignmentCheck(a, b) for a, b in combinations(histories, 2) if a.table != b.table
        ]

    def convert(self, conversion: Conversion, columns: Sequence[Columns]) -> Header:
        """Reads all sources, each with its own `columns`, and writes the output."""
        sources, first, tracker = conversion.sources, columns[0], self._tracker
        used = [matched.used() for matched in columns]
        check_same_order(sources, used)
        announce(sources, [matched.by_role(self._schema) for matched in columns])
        features = tuple(
            replace(f, spaced=f.is_list and sources[0].is_spaced(first[f.name]))
            for f in self._schema.features
        )
        schema = replace(self._schema, features=features, weights=first.weight is not None)
        parsers = [partial(self._parse, *pair) for pair in zip(sources, columns, strict=True)]
        rows = self._checked(conversion.rows(parsers, used))
        header = conversion.write(schema, rows, key_versions=tracker.versions if tracker else None)
        if tracker:
            for note in tracker.notes():
                console.info(note)
        return header

    def _parse(self, source: Source, columns: Columns, chunk: Chunk) -> Samples:
        samples = self._labels_and_numbers(columns, chunk)
        samples["keys"] = np.empty((len(chunk), self._schema.slots, 1), np.int64)
        values: dict[str, pa.Array] = {}
        for slot, feature in enumerate(self._schema.single_features):
            column = columns[feature.name]
            if isinstance(feature.rule, Bucketized):
                samples["keys"][:, slot, 0] = keys.bucket_keys(chunk, column, feature.rule)
            else:
                rule = feature.hashing
                values[feature.name] = keys.read_values(chunk, column, rule.version, self._tracker)
                samples["keys"][:, slot, 0] = keys.hashed_keys(values[feature.name], rule)
        lists: dict[str, Lists] = {}
        for name, feature in zip(self._schema.list_names, self._schema.list_features, strict=True):
            column, reader = columns[feature.name], self._readers[feature.name]
            lists[feature.name] = reader.read(chunk, column, source.is_spaced(column))
            samples[name] = _newest_keys(lists[feature.name], feature)
        if self._check:
            self._check(chunk, columns, lists)
        for meeting in self._meetings:
            meeting.see(chunk, lists, values)
        for alignment in self._alignments:
            alignment.see(chunk, columns.by_name, lists)
        return samples

    def _labels_and_numbers(self, columns: Columns, chunk: Chunk) -> Samples:
        """Returns all arrays that hold no keys: the labels, weights, groups and floats."""
        schema = self._schema
        samples: Samples = {}
        if schema.labels:
            labels = [
                chunk.numbers(columns[label.name])
                if label.is_real
                else chunk.labels(columns[label.name], _BINARY_LABEL)
                for label in schema.labels
            ]
            _, shape = schema.columns()["labels"]
            samples["labels"] = np.stack(labels, axis=1).reshape(len(chunk), *shape)
        if columns.blank_label is not None:
            chunk.expect_no_labels(columns.blank_label)
        if columns.weight is not None:
            samples["weights"] = chunk.numbers(columns.weight)
            chunk.reject(samples["weights"] < 0, columns.weight, "a weight (0 or more)")
        if columns.group is not None:
            samples["groups"] = keys.hashed_keys(keys.read_values(chunk, columns.group), Hashed(""))
        if schema.numbers:
            floats = [_floats(chunk, columns[number.name], number) for number in schema.numbers]
            samples["floats"] = np.stack(floats, axis=1)
        return samples

    def _checked(self, rows: Iterator[Samples]) -> Iterator[Samples]:
        """Yields the rows, and then makes the checks that need the whole log, before the output appears."""
        yield from rows
        for reader in self._readers.values():
            reader.finish()
        for check in self._meetings + self._alignments:
            check.finish()


def _floats(chunk: Chunk, column: int, number: Number) -> Array:
    values = chunk.numbers(column, blank=0).astype(np.float32)
    return np.sign(values) * np.log1p(np.abs(values)) if number.log else values


def _newest_keys(lists: Lists, feature: Feature) -> Bags:
    """Returns the keys of the items that the feature keeps, oldest first."""
    items, kept = lists.items, feature.stored_lengths(lists.lengths)
    if feature.max_length or feature.newest_first:
        ends = np.cumsum(lists.lengths, dtype=np.int64)
        stored_ends = np.cumsum(kept, dtype=np.int64)
        age = np.repeat(stored_ends, kept) - 1 - np.arange(kept.sum())  # 0 for the newest
        if feature.newest_first:
            items = items.take(np.repeat(ends - lists.lengths, kept) + age)
        else:
            items = items.take(np.repeat(ends - 1, kept) - age)
    return Bags(keys.hashed_keys(items, feature.hashing), kept)
