"""A schema as the JSON that data files and checkpoints store. The names and order of fields are a format.

Data that goes by place stores its shape and its `source`, from which the features are generated as it is
opened. Named features also store a `description`.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, TypedDict

import msgspec

from densedemo import limits
from densedemo.data.features import Bucketized, Feature, Label, Number
from densedemo.data.schema import KeyType, Provenance, Schema, named_schema, positional_schema

MOST_COLUMNS_OF_A_KIND = 2**18  # each gets an object, so a forged count must not pass
_Count = Annotated[int, msgspec.Meta(ge=0, le=MOST_COLUMNS_OF_A_KIND)]
_STORED_AS_THEY_ARE = ("weights", "key_type", "key_ranges", "source", "id_column")


class _Source(TypedDict, total=False):
    """The entries of `Schema.source` that the code relies on. There may be others."""

    kind: str
    keys: str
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

    def to_feature(self) -> Feature:
        fields = msgspec.structs.asdict(self)
        edges = fields.pop("edges")
        return Feature(**fields, rule=Bucketized(edges) if edges else None)


class _Description(msgspec.Struct):
    features: tuple[_Feature, ...]
    numbers: tuple[Number, ...] = ()
    labels: tuple[Label, ...] = ()
    group: str | None = None
    buckets: int | None = None
    list_separator: str | None = None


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


def schema_to_json(schema: Schema) -> dict[str, Any]:
    """Returns the fields to store."""
    shape = _shape_of(schema)
    stored = _Schema(*shape, **{name: getattr(schema, name) for name in _STORED_AS_THEY_ARE})
    if schema.named:  # the description has some of the schema's fields, under the same names
        fields = {name: getattr(schema, name) for name in _Description.__struct_fields__}
        fields["features"] = tuple(map(_stored_feature, schema.features))
        stored.description = _Description(**fields)
    return msgspec.to_builtins(stored)


def _stored_feature(feature: Feature) -> _Feature:
    fields = {name: value for name, value in vars(feature).items() if name != "rule"}
    edges = feature.rule.edges if isinstance(feature.rule, Bucketized) else None
    return _Feature(**fields, edges=edges)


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
        fields = msgspec.structs.asdict(stored.description)
        fields["features"] = map(_Feature.to_feature, stored.description.features)
        schema = named_schema(**fields, source=stored.source)
    else:
        schema = positional_schema(*shape, labels=stored.labels, source=stored.source)
    if _shape_of(schema) != (*shape, stored.labels):
        raise ValueError("its description is of other columns")
    return replace(schema, **{name: getattr(stored, name) for name in _STORED_AS_THEY_ARE})


def _shape_of(schema: Schema) -> tuple[int, int, int, int, bool]:
    return schema.slots, schema.nnz, schema.lists, schema.floats, bool(schema.labels)
