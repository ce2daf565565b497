"""What the samples of a data file look like."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal, TypedDict, cast, get_args

import numpy as np

from densedemo import limits
from densedemo.data.description import Description
from densedemo.data.names import folded
from densedemo.data.samples import Bags, Samples
from densedemo.errors import DenseDemoError

KeyType = Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64"]
ArrayType = KeyType | Literal["float32"]
ArrayTypes = dict[str, tuple[ArrayType, tuple[int, ...]]]  # each one's type, and shape of a row
_shape_of = attrgetter("slots", "nnz", "lists", "floats", "labels", "weights")


class _Source(TypedDict, total=False):
    """The entries of `Schema.source` that the code relies on. There may be others."""

    kind: str
    keys: str
    categorical: list[str]
    multi_valued: list[str]
    numeric: list[str]
    list_separator: str | None
    spaced_lists: list[int]
    buckets_per_slot: int | None
    key_versions: list[int]
    global_batch_size: int


def narrowest_type(low: int, high: int) -> KeyType:
    """The smallest integer type that holds `low` to `high` inclusive."""
    return next(t for t in get_args(KeyType) if np.iinfo(t).min <= low and high <= np.iinfo(t).max)


@dataclass(frozen=True)
class Schema:
    """The columns of a data file. Files and checkpoints store these fields by name.

    Attributes:
        slots, nnz: each sample has `slots × nnz` keys.
        lists: the number of further slots, of variable length.
        floats: the number of float features.
        key_ranges: `(low, high)`, high excluded, for each slot and then each list; None if unknown.
        source: how the file was made; `kind` names the tool.
        id_column: the name of a text that each sample carries for `predict`, if any.
        description: the names of its features and labels, if they have any.
    """

    slots: int
    nnz: int
    lists: int = 0
    floats: int = 0
    labels: bool = True
    weights: bool = False
    key_type: KeyType = "int64"
    key_ranges: tuple[tuple[int, int], ...] | None = None
    source: Mapping[str, Any] = field(default_factory=dict)
    id_column: str | None = None
    description: Description | None = None

    @classmethod
    def described(cls, description: Description, **fields: Any) -> "Schema":
        d = description
        shape = len(d.singles), 1, len(d.lists), len(d.numbers), bool(d.labels)
        schema = cls(*shape, description=d, **fields)
        return schema.with_ranges(ranges) if (ranges := d.key_ranges()) else schema

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Schema":
        """Raises TypeError or ValueError if the fields are not those of a schema."""
        import msgspec  # here, as `make gpu-check` uses this module where only NumPy is installed

        limits.check_nesting(fields)
        # The constructor refuses unknown fields, which msgspec would ignore in a dataclass.
        schema = msgspec.convert(vars(cls(**fields)), cls, strict=False)
        known = schema.source.keys() & _Source.__optional_keys__  # other names may not be Unicode
        msgspec.convert({name: schema.source[name] for name in known}, _Source)
        if not all(0 <= n < 2**24 for n in (schema.slots, schema.nnz, schema.lists, schema.floats)):
            raise ValueError("impossible shape")
        if schema.key_ranges is not None and len(schema.key_ranges) != schema.slots + schema.lists:
            raise ValueError("not one key range per slot")
        if (
            schema.description
            and _shape_of(schema)[:5] != _shape_of(cls.described(schema.description))[:5]
        ):
            raise ValueError("its description is of other columns")
        return schema

    def with_ranges(self, ranges: list[tuple[int, int]]) -> "Schema":
        """This schema with known key ranges, and the narrowest key type for them."""
        key_type = narrowest_type(min(r[0] for r in ranges), max(r[1] for r in ranges) - 1)
        return replace(self, key_ranges=tuple(ranges), key_type=key_type)

    @property
    def list_names(self) -> list[str]:
        return [f"list_{i}" for i in range(self.lists)]

    @property
    def is_generated(self) -> bool:
        """Whether `gen-data` made the samples."""
        return self.source.get("kind") == "synthetic"

    @property
    def key_versions(self) -> set[int]:
        """The versions of `convert table`'s rules that give these very keys. Other files have none."""
        is_table = self.source.get("kind") == "table"
        return set(self.source.get("key_versions", [1])) if is_table else set()

    def columns(self) -> ArrayTypes:
        """The type and per-sample shape of each column of fixed length, in file order."""
        columns: ArrayTypes = {"keys": (self.key_type, (self.slots, self.nnz))}
        if self.floats:
            columns["floats"] = ("float32", (self.floats,))
        if self.labels:
            named = self.description
            columns["labels"] = ("float32", (len(named.labels),)) if named else ("uint8", ())
        if self.weights:
            columns["weights"] = ("float32", ())
        if self.description and self.description.group:
            columns["groups"] = ("int64", ())
        return columns

    def ragged_columns(self) -> dict[str, tuple[str, KeyType]]:
        """For each column of variable length, the name and type of the array of its items."""
        lists = {name: (f"{name}/keys", self.key_type) for name in self.list_names}
        return lists | ({"ids": ("ids/text", "uint8")} if self.id_column else {})

    def no_samples(self) -> Samples:
        empty: Samples = {n: np.zeros((0, *shape), t) for n, (t, shape) in self.columns().items()}
        no_bags = Bags(np.zeros(0, self.key_type), np.zeros(0, np.int64))
        return empty | dict.fromkeys(self.list_names, no_bags)

    def samples_per_chunk(self) -> int:
        """How many samples a streaming tool should hold at once."""
        values = self.slots * self.nnz + self.floats + 256 * len(self.ragged_columns()) + 1
        return max(1, 2**20 // values)

    def describe(self) -> str:
        if self.description:
            return str(self.description) + "; sample weights" * self.weights
        parts = [f"{self.slots} slots of {self.nnz} key{'s' * (self.nnz != 1)}"]
        parts += [f"{self.lists} of variable length"] if self.lists else []
        parts += [f"{self.floats} floats"] if self.floats else []
        parts += ["labels" if self.labels else "no labels"]
        return ", ".join(parts + ["sample weights"] * self.weights)


def common_schema(schemas: Mapping[str, Schema]) -> Schema:
    """One schema that covers all these files (by name), or an error if they do not go together."""
    (first_name, first), *others = schemas.items()
    for name, schema in others:
        if _shape_of(schema) != _shape_of(first) or _names_in(schema) != _names_in(first):
            raise DenseDemoError(
                f"{name} has {schema.describe()}, but {first_name} has {first.describe()}. "
                "Files that are read together must have the same columns."
            )
        if schema.description and first.description:
            check_has_features(schema.description, name, first.description, first_name)
    check_same_headings(schemas)
    meanings = {
        name: ", ".join([s.source["keys"], *(f"float {n}" for n in s.source.get("numeric", []))])
        for name, s in schemas.items()
        if "keys" in s.source
    }
    for name, meaning in meanings.items():
        other = next(iter(meanings))
        if meaning != meanings[other]:
            raise DenseDemoError(
                f"the columns of {name} ({meaning}) do not mean the same as those of {other} "
                f"({meanings[other]}). Make both files with the same flags."
            )
    key_type = cast(KeyType, np.result_type(*{s.key_type for s in schemas.values()}).name)
    known = [schema.key_ranges for schema in schemas.values() if schema.key_ranges]
    by_slot = zip(*known, strict=True)
    ranges = tuple((min(r[0] for r in slot), max(r[1] for r in slot)) for slot in by_slot)
    all_known = len(known) == len(schemas)
    common = replace(first, key_type=key_type, key_ranges=ranges if all_known else None)
    return with_common_key_versions(common, schemas)


def check_same_headings(schemas: Mapping[str, Schema]) -> None:
    """The same numbers pick other features from a log whose columns lie in another order."""
    known = {name: s.source["headings"] for name, s in schemas.items() if "headings" in s.source}
    for name, own in known.items():
        first_name, first = next(iter(known.items()))
        if any(a != b and (a in own or b in first) for a, b in zip(first, own, strict=False)):
            raise DenseDemoError(
                f"{name} has the columns {', '.join(own)}, where {first_name} has "
                f"{', '.join(first)}. Convert it with the numbers that give the same order."
            )


def _names_in(schema: Schema) -> object:
    if not (named := schema.description):
        return None
    labels = [(label.name, label.is_real) for label in named.labels]
    return list(named.meanings()), labels, named.group and folded(named.group)


def check_has_features(own: Description, name: str, wanted: Description, wanted_by: str) -> None:
    """Each of the wanted features must be there, and mean the same."""
    meanings = own.meanings()
    for feature, meaning in wanted.meanings().items():
        if meanings.get(feature) != meaning:
            raise DenseDemoError(
                f"{feature!r} is {meaning} in {wanted_by}, but {meanings.get(feature, 'absent')} in "
                f"{name}. Convert both with the same description."
            )


def with_common_key_versions(schema: Schema, sources: Mapping[str, Schema]) -> Schema:
    """`schema` with the key versions that all these files or checkpoints (by name) share."""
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
    return replace(schema, source={**schema.source, "key_versions": sorted(shared)})
