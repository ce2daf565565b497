"""Tells whether the keys of two data sets stand for the same things, and refuses those that do not.

Named features are compared by name, so a file may have further ones. Features that go by place are
compared place by place. Each function takes the names of files or checkpoints, for its messages.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from densedemo.data.features import Bucketized, Feature, Hashed, Hexadecimal, Input
from densedemo.data.names import folded
from densedemo.data.schema import KeyType, Schema
from densedemo.errors import DenseDemoError


def common_schema(schemas: Mapping[str, Schema]) -> Schema:
    """Returns one schema that covers all these files. It refuses files that cannot be read together."""
    (first_name, first), *others = schemas.items()
    for name, schema in others:
        if _layout_of(schema) != _layout_of(first):
            raise DenseDemoError(
                f"{name} has {schema.describe()}, but {first_name} has {first.describe()}. "
                "Files that are read together must have the same columns."
            )
        if first.named:
            check_has_features(schema, name, first, first_name)
    _check_same_headings(schemas)
    _check_same_sources(schemas)
    key_type = cast(KeyType, np.result_type(*{s.key_type for s in schemas.values()}).name)
    known = [schema.key_ranges for schema in schemas.values() if schema.key_ranges]
    by_slot = zip(*known, strict=True)
    ranges = tuple((min(r[0] for r in slot), max(r[1] for r in slot)) for slot in by_slot)
    all_known = len(known) == len(schemas)
    by_label = zip(*(schema.labels for schema in schemas.values()), strict=True)
    labels = tuple(
        replace(each[0], has_unknown=any(y.has_unknown for y in each)) for each in by_label
    )
    common = replace(
        first, labels=labels, key_type=key_type, key_ranges=ranges if all_known else None
    )
    return with_common_key_versions(common, schemas)


def check_same_keys(schema: Schema, name: str, trained: Schema, checkpoint: str) -> None:
    """Refuses data whose keys and floats stand for other things than those that a model was trained on."""
    if schema.named != trained.named:
        ours, theirs = ("by name", "by place") if schema.named else ("by place", "by name")
        hint = "; --by_name or --no_labels can stand in for the labels" if trained.named else ""
        raise DenseDemoError(
            f"the features of {name} go {ours}, and those of {checkpoint} {theirs}, which gives "
            f"other keys. Convert it with the flags of the training data{hint}."
        )
    if trained.named:
        check_same_times(schema, name, trained, checkpoint)
        check_has_features(schema, name, trained, checkpoint)
        return
    with_columns = not _has_numbered_columns(schema.inputs + trained.inputs)
    now, before = _Places.of(schema, with_columns), _Places.of(trained, with_columns)
    if now != before:
        raise DenseDemoError(
            f"{name} has {now}, but {checkpoint} was trained on {before}. "
            "Convert it with the flags of the training data."
        )
    _check_same_headings({checkpoint: trained, name: schema})
    with_common_key_versions(schema, {f"the checkpoint {checkpoint}": trained, name: schema})


def check_has_features(schema: Schema, name: str, wanted: Schema, wanted_by: str) -> None:
    """Refuses a schema that lacks one of the wanted named features, or gives it another meaning."""
    meanings = input_meanings(schema)
    for feature, meaning in input_meanings(wanted).items():
        if meanings.get(feature) != meaning:
            raise DenseDemoError(
                f"{feature!r} is {meaning} in {wanted_by}, but {meanings.get(feature, 'absent')} in "
                f"{name}. Convert both with the same feature config."
            )


def check_same_times(schema: Schema, name: str, trained: Schema, checkpoint: str) -> None:
    """Refuses sequences that lack the times which a model reads, or count them in another unit."""
    if trained.item_times and _times_in_words(schema) != _times_in_words(trained):
        raise DenseDemoError(
            f"{checkpoint} was trained on {_times_in_words(trained)}, and {name} has "
            f"{_times_in_words(schema)}. Convert a log with such times; --time names their column."
        )


def with_common_key_versions(schema: Schema, sources: Mapping[str, Schema]) -> Schema:
    """Returns `schema` with the key versions that all the sources share. Sharing none is an error."""
    versions = {name: s.key_versions for name, s in sources.items() if s.key_versions}
    if not versions:
        return schema
    if not (shared := set.intersection(*versions.values())):
        old = min(versions, key=lambda name: max(versions[name]))
        new = max(versions, key=lambda name: min(versions[name]))
        older, newer = max(versions[old]), min(versions[new])
        raise DenseDemoError(
            f"{old} has keys of version {older} and {new} of version {newer}, which gives some "
            f"values other keys. Convert the data of {new} again with --key_version={older}, or "
            f"make {old} anew from data of --key_version={newer}."
        )
    if not schema.key_versions or shared == schema.key_versions:
        return schema
    return schema.with_key_versions(shared)


def input_meanings(schema: Schema) -> dict[str, str]:
    """Returns, in words, all that decides what a model is given for each named number and feature."""
    meanings = {n.name: "a number's logarithm" if n.log else "a number" for n in schema.numbers}
    meanings |= {n.name: f"a vector of {n.length} numbers" for n in schema.numbers if n.length}
    meanings |= {times.name: _times_in_words(schema) for times in schema.item_times}
    for feature in schema.features:
        weights = f", weighed by {feature.weights.name}" if feature.weights else ""
        meanings[feature.name] = (
            _shape_in_words(feature) + _meaning_of_named(feature, schema) + weights
        )
    return meanings


@dataclass(frozen=True)
class KeySpace:
    """What the keys of one feature stand for.

    Attributes:
        column: what to call the feature in a message.
        salt: features with different salts have no key in common. None if the ids are not salted.
        meaning: it is equal in two files if the keys of this salt stand for the same things.
    """

    column: str
    salt: str | None
    meaning: str


def key_spaces(
    schema: Schema, ids_digest: str | None = None, compared_with: Schema | None = None
) -> list[KeySpace]:
    """Returns the key space of each feature. `ids_digest` stands for the ids that were renumbered.

    If this schema or the one that it is `compared_with` picked a column by number, the names of their
    columns cannot be compared, and are left out.
    """
    if schema.named:
        numbered = f" numbered as {ids_digest}" if ids_digest else ""
        return [
            KeySpace(f.name, folded(f.table), _meaning_of_named(f, schema) + numbered)
            for f in schema.features
        ]
    by_number = compared_with and _has_numbered_columns(schema.features + compared_with.features)
    spaces = []
    for i, feature in enumerate(schema.features):
        if isinstance(feature.rule, Hashed | Hexadecimal):
            column = f"C{i + 1}" if by_number else schema.title_of(feature)
            meaning = f"ids of {column} in place {i}{_in_buckets(schema.buckets)}"
            spaces.append(KeySpace(column, f"place {i}", meaning))
        else:
            meaning = f"ids numbered as {ids_digest}" if ids_digest else "ids as they are"
            spaces.append(KeySpace(f"slot {i}", None, meaning))
    return spaces


class _Places(NamedTuple):
    """All that decides what a key or a float stands for, where they go by place."""

    shape: tuple[int, int, int, int]
    converter: str | None
    columns: list[str]
    buckets: int | None

    @classmethod
    def of(cls, schema: Schema, with_columns: bool) -> "_Places":
        shape = schema.slots, schema.nnz, schema.lists, schema.floats
        converter = schema.kind if "keys" in schema.source else None
        picked = schema.inputs if with_columns and converter == "table" else ()
        return cls(shape, converter, list(map(schema.title_of, picked)), schema.buckets or None)

    def __str__(self) -> str:
        text = "{} slots of {}, {} lists and {} floats".format(*self.shape)
        text += f" from `convert {self.converter}`" if self.converter else ""
        text += f" of {', '.join(self.columns)}" if self.columns else ""
        return text + _in_buckets(self.buckets)


def _layout_of(schema: Schema) -> object:
    """Returns a value that is equal for files with the same arrays under the same names."""
    inputs = schema.slots, schema.nnz, schema.lists, [item.name for item in schema.inputs]
    labels = [(label.name, label.is_real) for label in schema.labels]
    return schema.named, inputs, labels, schema.weights, schema.group and folded(schema.group)


def _check_same_headings(schemas: Mapping[str, Schema]) -> None:
    """Refuses files for which the same column numbers have picked columns in another order."""
    known = {name: s.source["headings"] for name, s in schemas.items() if "headings" in s.source}
    for name, headings in known.items():
        first_name, first = next(iter(known.items()))
        pairs = zip(first, headings, strict=False)
        if any(a != b and (a in headings or b in first) for a, b in pairs):
            raise DenseDemoError(
                f"{name} has the columns {', '.join(headings)}, where {first_name} has "
                f"{', '.join(first)}. Convert it with the numbers that give the same order."
            )


def _check_same_sources(schemas: Mapping[str, Schema]) -> None:
    """Refuses files whose converters have noted different meanings for their keys or floats."""
    meanings = {
        name: ", ".join([s.source["keys"], *(f"float {n}" for n in s.source.get("numeric", []))])
        for name, s in schemas.items()
        if "keys" in s.source
    }
    for name, meaning in meanings.items():
        first = next(iter(meanings))
        if meaning != meanings[first]:
            raise DenseDemoError(
                f"the columns of {name} ({meaning}) do not mean the same as those of {first} "
                f"({meanings[first]}). Make both files with the same flags."
            )


def _times_in_words(schema: Schema) -> str:
    unit = f"{schema.time_unit} since 1970" if schema.time_unit else "a unit of the log's own"
    return f"times in {unit}" if schema.item_times else "no times"


def _shape_in_words(feature: Feature) -> str:
    cut = f"up to {feature.max_length} " if feature.max_length else ""
    return f"a list of {cut}" if feature.is_list else ""


def _meaning_of_named(feature: Feature, schema: Schema) -> str:
    if feature.is_cross:
        by_name = {member.name: member for member in schema.read_features}
        members = (by_name[name] for name in feature.crossing.members)
        parts = (_shape_in_words(member) + _meaning_of_named(member, schema) for member in members)
        return f"combinations of {' and '.join(parts)}"
    if isinstance(feature.rule, Bucketized):
        return f"buckets of {folded(feature.table)} at {', '.join(map(str, feature.rule.edges))}"
    return f"ids of {folded(feature.table)}{_in_buckets(schema.buckets)}"


def _in_buckets(buckets: int | None) -> str:
    return f" in {buckets} buckets" if buckets else ""


def _has_numbered_columns(inputs: Sequence[Input]) -> bool:
    return any(item.column and item.column.isdecimal() for item in inputs)
