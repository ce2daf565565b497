"""A schema as the JSON that data files and checkpoints store. The names and order of fields are a format.

Data that goes by place stores its shape and its `source`, from which the features are generated as it is
opened. Named features also store a `description`.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import UNSET, UnsetType

from densedemo import limits
from densedemo.data.features import Bucketized, Crossed, Feature, ItemWeights, Label, Number
from densedemo.data.schema import KeyType, Provenance, Schema, named_schema, positional_schema

MOST_COLUMNS_OF_A_KIND = 2**18  # each gets an object, so a forged count must not pass
_Count = Annotated[int, msgspec.Meta(ge=0, le=MOST_COLUMNS_OF_A_KIND)]
_STORED_AS_THEY_ARE = ("weights", "key_type", "key_ranges", "source", "id_column")


class _Source(TypedDict, total=False):
    """The entries of `Schema.source` that the code relies on. There may be others."""

    kind: str
    keys: str
    weight: str
    categorical: list[str]
    multi_valued: list[str]
    numeric: list[str]
    headings: list[str]
    list_separator: str | None
    spaced_lists: list[int]
    padding: list[str | None]
    buckets_per_slot: int | None
    key_versions: list[int]
    global_batch_size: int
    held_out: Literal[1, 2]
    times: bool
    time_unit: Literal["seconds", "milliseconds", "microseconds", "nanoseconds"]


# The fields that version 3 has added are left out where they are not needed, and so default to UNSET.
class _Feature(msgspec.Struct):
    name: str
    table: str
    is_list: bool = False
    max_length: int | None = None
    newest_first: bool = False
    spaced: bool = False
    edges: tuple[float, ...] | None = None
    column: str | None = None
    padding: str | None = None
    weights: ItemWeights | UnsetType = UNSET
    cross: tuple[str, ...] | UnsetType = UNSET

    @classmethod
    def of(cls, feature: Feature) -> "_Feature":
        fields = {
            name: value for name, value in vars(feature).items() if name not in ("rule", "weights")
        }
        edges = feature.rule.edges if isinstance(feature.rule, Bucketized) else None
        cross = feature.crossing.members if feature.is_cross else UNSET
        return cls(**fields, edges=edges, weights=feature.weights or UNSET, cross=cross)

    def to_feature(self) -> Feature:
        fields = msgspec.structs.asdict(self)
        fields["weights"] = self.weights or None
        edges, cross = fields.pop("edges"), fields.pop("cross")
        return Feature(
            **fields, rule=Bucketized(edges) if edges else Crossed(cross) if cross else None
        )


class _Number(msgspec.Struct):
    name: str
    log: bool = False
    column: str | None = None
    length: Annotated[int, msgspec.Meta(gt=0)] | UnsetType = UNSET


class _Label(msgspec.Struct):
    name: str
    is_real: bool = False
    column: str | None = None
    has_unknown: bool | UnsetType = UNSET


class _Description(msgspec.Struct):
    features: tuple[_Feature, ...]
    numbers: tuple[_Number, ...] = ()
    labels: tuple[_Label, ...] = ()
    group: str | None = None
    buckets: int | None = None
    list_separator: str | None = None
    crossed_only: tuple[_Feature, ...] | UnsetType = UNSET

    @classmethod
    def of(cls, schema: Schema) -> "_Description":
        return cls(
            tuple(map(_Feature.of, schema.features)),
            tuple(_Number(n.name, n.log, n.column, n.length or UNSET) for n in schema.numbers),
            tuple(
                _Label(y.name, y.is_real, y.column, y.has_unknown or UNSET) for y in schema.labels
            ),
            schema.group,
            schema.buckets,
            schema.list_separator,
            tuple(map(_Feature.of, schema.crossed_only)) or UNSET,
        )

    def to_schema(self, source: Provenance) -> Schema:
        schema = named_schema(
            map(_Feature.to_feature, self.features),
            (Number(n.name, n.log, n.column, n.length or None) for n in self.numbers),
            (Label(y.name, y.is_real, y.column, bool(y.has_unknown)) for y in self.labels),
            crossed_only=map(_Feature.to_feature, self.crossed_only or ()),
            group=self.group,
            buckets=self.buckets,
            list_separator=self.list_separator,
            source=source,
        )
        members = {name for feature in schema.crosses for name in feature.crossing.members}
        if not members <= {feature.name for feature in schema.read_features}:
            raise ValueError("a cross has a member that is not described")
        return schema


class _Schema(msgspec.Struct, forbid_unknown_fields=True):
    slots: _Count
    nnz: Annotated[int, msgspec.Meta(ge=0, lt=2**24)]
    lists: _Count = 0
    floats: _Count = 0
    labels: bool = True
    weights: bool = False
    key_type: KeyType = "int64"
    key_ranges: tuple[tuple[int, int], ...] | None = None
    source: Provenance = {}
    id_column: str | None = None
    description: _Description | None = None
    version: Literal[3] | UnsetType = (
        UNSET  # It makes earlier releases refuse a checkpoint's schema.
    )


def version_of(schema: Schema) -> int:
    """Returns the oldest version of the format that can hold a schema, so that earlier releases open it."""
    is_new = any(n.length for n in schema.numbers) or any(y.has_unknown for y in schema.labels)
    is_new |= schema.holds_sequences
    return 3 if is_new or schema.crosses or schema.item_weights else 2 if schema.named else 1


def schema_to_json(schema: Schema) -> dict[str, Any]:
    """Returns the fields to store."""
    shape = _shape_of(schema)
    stored = _Schema(*shape, **{name: getattr(schema, name) for name in _STORED_AS_THEY_ARE})
    stored.description = _Description.of(schema) if schema.named else None
    stored.version = 3 if version_of(schema) == 3 else UNSET
    return msgspec.to_builtins(stored)


def schema_from_json(fields: Mapping[str, object]) -> Schema:
    """Returns the schema that was stored. Raises ValueError if the fields are not those of a schema."""
    limits.check_nesting(fields)
    try:
        return _parse(json.dumps(fields))
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error


@functools.lru_cache(maxsize=16)  # so that thousands of shards share one schema
def _parse(text: str) -> Schema:
    stored = msgspec.convert(json.loads(text), _Schema, strict=False)
    known = stored.source.keys() & _Source.__optional_keys__  # other names may not be Unicode
    msgspec.convert({name: stored.source[name] for name in known}, _Source)
    shape = stored.slots, stored.nnz, stored.lists, stored.floats
    if stored.key_ranges is not None and len(stored.key_ranges) != stored.slots + stored.lists:
        raise ValueError("not one key range per slot")
    if stored.description:
        schema = stored.description.to_schema(stored.source)
    else:
        schema = positional_schema(*shape, labels=stored.labels, source=stored.source)
    if _shape_of(schema) != (*shape, stored.labels):
        raise ValueError("its description is of other columns")
    return replace(schema, **{name: getattr(stored, name) for name in _STORED_AS_THEY_ARE})


def _shape_of(schema: Schema) -> tuple[int, int, int, int, bool]:
    return schema.slots, schema.nnz, schema.lists, schema.floats, bool(schema.labels)
