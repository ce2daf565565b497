"""Turns the chunks of a table into the samples of a schema."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pyarrow as pa

from densedemo.arrays import Array
from densedemo.data.converters import crosses, keys, number_lists
from densedemo.data.converters.findings import Findings
from densedemo.data.converters.history_checks import AlignmentCheck, MeetingCheck
from densedemo.data.converters.hive_arrays import HiveArrays
from densedemo.data.converters.lists import Lists, MarkCheck, read_lists
from densedemo.data.converters.matching import Columns
from densedemo.data.converters.padding import PaddingCheck
from densedemo.data.features import Bucketized, Crossed, Feature, Hashed, Number
from densedemo.data.samples import Bags, Samples
from densedemo.data.schema import Schema
from densedemo.data.sources.chunk import Chunk

RowCheck = Callable[[Chunk, Columns, Mapping[str, Lists]], None]
_BINARY_LABEL = "a label (0 or 1). Declare any other number with --real_label"


@dataclass(frozen=True)
class RowParser:
    """How rows become samples. It is the same for all files of a log.

    Attributes:
        may_be_padded: the names of the lists that are refused if they look padded.
        must_meet: those of the histories that are refused if they never hold a candidate.
        check: rejects further rows.
        only_scored: whether no model learns from the labels, so that even a lone one may be unknown.
    """

    schema: Schema
    may_be_padded: Collection[str] = ()
    must_meet: Collection[str] = ()
    check: RowCheck | None = None
    only_scored: bool = False

    def parse(self, columns: Columns, chunk: Chunk, findings: Findings) -> Samples:
        schema = self.schema
        samples = self._labels_and_numbers(columns, chunk)
        tracker = findings.key_versions if schema.key_versions else None
        in_crosses = {name for feature in schema.crosses for name in feature.crossing.members}
        values: dict[str, pa.DictionaryArray] = {}
        lists: dict[str, Lists] = {}
        bags: dict[str, Bags] = {}
        members: dict[str, Bags] = {}
        for feature in schema.read_features:
            name, column, lengths = (
                feature.name,
                columns[feature.name],
                np.ones(len(chunk), np.int64),
            )
            if isinstance(feature.rule, Bucketized):
                bags[name] = members[name] = Bags(
                    keys.bucket_keys(chunk, column, feature.rule), lengths
                )
                continue
            if feature.is_list:
                lists[name] = self._lists(feature, columns, chunk, findings)
                kept, lengths = _newest(lists[name], feature)
                texts = lists[name].items if kept is None else lists[name].items.take(kept)
                if feature.weights:
                    of_weights = columns[feature.weights.name]
                    weights = number_lists.read_weights(
                        chunk, of_weights, lists[name], schema.list_separator
                    )
                    samples[schema.weights_names[name]] = Bags(
                        weights if kept is None else weights[kept], lengths
                    )
            else:
                texts = values[name] = keys.read_values(
                    chunk, column, feature.hashing.version, tracker
                )
            bags[name] = Bags(keys.hashed_keys(texts, feature.hashing), lengths)
            if name in in_crosses:
                members[name] = Bags(
                    keys.hashed_keys(texts, replace(feature.hashing, buckets=None)), lengths
                )
        for feature in schema.crosses:
            bags[feature.name] = _cross(feature.crossing, members, columns, chunk)

        samples["keys"] = np.empty((len(chunk), schema.slots, 1), np.int64)
        for slot, feature in enumerate(schema.single_features):
            samples["keys"][:, slot, 0] = bags[feature.name].keys
        samples |= {
            name: bags[f.name]
            for name, f in zip(schema.list_names, schema.list_features, strict=True)
        }
        if self.check:
            self.check(chunk, columns, lists)
        self._follow_histories(columns, chunk, values, lists, findings)
        self._count_unknown(samples, chunk, findings)
        return samples

    def _lists(self, feature: Feature, columns: Columns, chunk: Chunk, findings: Findings) -> Lists:
        schema, name = self.schema, self.schema.title_of(feature)
        column = columns[feature.name]
        if chunk.dialect.is_hive:
            arrays = HiveArrays(name, schema.list_separator)
            findings.hive_arrays.setdefault(feature.name, arrays).read(chunk, column)
        lists = read_lists(
            chunk,
            column,
            replace(feature, spaced=column in columns.spaced),
            schema.list_separator,
            findings.marks.setdefault(feature.name, MarkCheck(name)),
            findings.key_versions if schema.key_versions else None,
        )
        if feature.name in self.may_be_padded:
            padding = findings.paddings.setdefault(feature.name, PaddingCheck(name))
            padding.see(lists.items, lists.lengths, chunk.good_rows())
        return lists

    def _labels_and_numbers(self, columns: Columns, chunk: Chunk) -> Samples:
        """Returns all arrays of fixed length that hold no keys: the labels, weights, groups and floats."""
        schema = self.schema
        samples: Samples = {}
        if schema.labels:
            _, shape = schema.columns()["labels"]
            samples["labels"] = self._labels(columns, chunk).reshape(len(chunk), *shape)
        if columns.blank_label is not None:
            chunk.expect_no_labels(columns.blank_label)
        if columns.weight is not None:
            samples["weights"] = chunk.numbers(columns.weight)
            chunk.reject(samples["weights"] < 0, columns.weight, "a weight (0 or more)")
        if columns.group is not None:
            samples["groups"] = keys.hashed_keys(keys.read_values(chunk, columns.group), Hashed(""))
        if schema.numbers:
            floats = [_floats(chunk, columns[number.name], number) for number in schema.numbers]
            samples["floats"] = np.concatenate(floats, axis=1)
        return samples

    def _labels(self, columns: Columns, chunk: Chunk) -> Array:
        """Returns `[rows, labels]`, with NaN for one that is unknown."""
        may_be_blank = self.only_scored or len(self.schema.labels) > 1
        labels = np.empty((len(chunk), len(self.schema.labels)), np.float32)
        for i, label in enumerate(self.schema.labels):
            column = columns[label.name]
            if label.is_real:
                labels[:, i] = chunk.numbers(column, 0 if may_be_blank else None)
            else:
                labels[:, i] = chunk.labels(column, _BINARY_LABEL, may_be_blank)
            if may_be_blank:
                labels[chunk.missing(column), i] = np.nan
        if np.isnan(labels).all(axis=1).any() and not self.only_scored:
            chunk.ignore_blank_rows()  # A row with nothing at all in it is padding.
        return labels

    def _count_unknown(self, samples: Samples, chunk: Chunk, findings: Findings) -> None:
        if self.schema.labels and (unknown := np.isnan(samples["labels"])).any():
            for label, count in zip(
                self.schema.labels, unknown[chunk.good_rows()].sum(0), strict=True
            ):
                if count:
                    findings.unknown[label.name] = findings.unknown.get(label.name, 0) + int(count)

    def _follow_histories(
        self,
        columns: Columns,
        chunk: Chunk,
        values: Mapping[str, pa.DictionaryArray],
        lists: Mapping[str, Lists],
        findings: Findings,
    ) -> None:
        candidates: dict[str, list[str]] = {}
        for feature in self.schema.single_features:
            if isinstance(feature.rule, Hashed):
                candidates.setdefault(feature.table, []).append(feature.name)
        histories = [
            feature for feature in self.schema.list_features if feature.table in candidates
        ]
        for history in histories:
            if history.name in self.must_meet:
                names = candidates[history.table]
                new = MeetingCheck(history.name, names, bool(self.schema.labels))
                meeting = findings.meetings.setdefault(history.name, new)
                meeting.see(chunk, lists[history.name], [values[name] for name in names])
        for first, second in combinations(histories, 2):
            if first.table != second.table:
                pair = first.name, second.name
                alignment = findings.alignments.setdefault(repr(pair), AlignmentCheck(pair))
                alignment.see(chunk, (first, second), columns.by_name, lists)


def _floats(chunk: Chunk, column: int, number: Number) -> Array:
    """Returns a number or a vector as `[rows, width]`."""
    if number.length:
        return number_lists.read_vectors(chunk, column, number.length)
    values = chunk.numbers(column, blank=0, words=True).astype(np.float32)[:, np.newaxis]
    return number.as_stored(values)


def _newest(lists: Lists, feature: Feature) -> tuple[Array | None, Array]:
    """Returns the places of the items that the feature keeps, oldest first, and how many each row keeps.

    The places are None if it keeps all as they are.
    """
    lengths = feature.stored_lengths(lists.lengths)
    if not feature.newest_first and np.array_equal(lengths, lists.lengths):
        return None, lengths
    ends, stored_ends = (np.cumsum(each, dtype=np.int64) for each in (lists.lengths, lengths))
    age = np.repeat(stored_ends, lengths) - 1 - np.arange(lengths.sum())  # 0 for the newest
    if feature.newest_first:
        return np.repeat(ends - lists.lengths, lengths) + age, lengths
    return np.repeat(ends - 1, lengths) - age, lengths


def _cross(rule: Crossed, by_name: Mapping[str, Bags], columns: Columns, chunk: Chunk) -> Bags:
    members = [by_name[name] for name in rule.members]
    sizes = crosses.sizes_of(members)
    if (too_many := sizes > rule.MOST_KEYS).any():
        longest = max(rule.members, key=lambda name: by_name[name].lengths[too_many.argmax()])
        wanted = f"short enough to cross: the limit is {rule.MOST_KEYS:,} combinations. Give a --max_length"
        chunk.reject(too_many, columns[longest], wanted)
    lengths = np.where(too_many, 0, sizes).astype(np.int64)
    return Bags(crosses.crossed_keys(rule, members, lengths), lengths)
