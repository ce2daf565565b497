"""What the samples of a data file look like."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from densedemo.data.samples import Bags, Samples
from densedemo.errors import DenseDemoError

KEY_TYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "int64")


def narrowest_type(low: int, high: int) -> str:
    """The smallest integer type that holds `low` to `high` inclusive."""
    return next(t for t in KEY_TYPES if np.iinfo(t).min <= low and high <= np.iinfo(t).max)


@dataclass(frozen=True)
class Schema:
    """The columns of a data file.

    Attributes:
        slots, nnz: each sample has `slots × nnz` keys.
        lists: the number of further slots, of variable length.
        floats: the number of float features.
        key_ranges: `(low, high)`, high excluded, for each slot and then each list; None if unknown.
        source: how the file was made; `kind` names the tool.
        id_column: the name of a text that each sample carries for `predict`, if any.
    """

    slots: int
    nnz: int
    lists: int = 0
    floats: int = 0
    labels: bool = True
    weights: bool = False
    key_type: str = "int64"
    key_ranges: tuple[tuple[int, int], ...] | None = None
    source: Mapping[str, Any] = field(default_factory=dict)
    id_column: str | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Schema":
        """Raises TypeError or ValueError if the fields are not those of a schema."""
        schema = cls(**fields)
        counts = (schema.slots, schema.nnz, schema.lists, schema.floats)
        if not all(type(count) is int and 0 <= count < 2**24 for count in counts):
            raise ValueError("impossible shape")
        if schema.key_type not in KEY_TYPES or not isinstance(schema.source, dict):
            raise ValueError("unknown key type or source")
        if not isinstance(schema.id_column, str | None):
            raise ValueError("the id column has no name")
        if schema.key_ranges is None:
            return schema
        if len(schema.key_ranges) != schema.slots + schema.lists:
            raise ValueError("not one key range per slot")
        return replace(schema, key_ranges=tuple((int(a), int(b)) for a, b in schema.key_ranges))

    def with_ranges(self, ranges: list[tuple[int, int]]) -> "Schema":
        """This schema with known key ranges, and the narrowest key type for them."""
        key_type = narrowest_type(min(r[0] for r in ranges), max(r[1] for r in ranges) - 1)
        return replace(self, key_ranges=tuple(ranges), key_type=key_type)

    @property
    def list_names(self) -> list[str]:
        return [f"list_{i}" for i in range(self.lists)]

    def columns(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The type and per-sample shape of each column of fixed length, in file order."""
        columns: dict[str, tuple[str, tuple[int, ...]]] = {
            "keys": (self.key_type, (self.slots, self.nnz))
        }
        if self.floats:
            columns["floats"] = ("float32", (self.floats,))
        if self.labels:
            columns["labels"] = ("uint8", ())
        if self.weights:
            columns["weights"] = ("float32", ())
        return columns

    def runs(self) -> dict[str, tuple[str, str]]:
        """For each column of variable length, the name and type of the array of its items."""
        runs = {name: (f"{name}/keys", self.key_type) for name in self.list_names}
        return runs | ({"ids": ("ids/text", "uint8")} if self.id_column else {})

    def no_samples(self) -> Samples:
        empty: Samples = {n: np.zeros((0, *shape), t) for n, (t, shape) in self.columns().items()}
        no_bags = Bags(np.zeros(0, self.key_type), np.zeros(0, np.int64))
        return empty | dict.fromkeys(self.list_names, no_bags)

    def samples_per_chunk(self) -> int:
        """How many samples a streaming tool should hold at once."""
        return max(1, 2**20 // (self.slots * self.nnz + self.floats + 256 * len(self.runs()) + 1))

    def describe(self) -> str:
        parts = [f"{self.slots} slots of {self.nnz} key{'s' * (self.nnz != 1)}"]
        parts += [f"{self.lists} of variable length"] if self.lists else []
        parts += [f"{self.floats} floats"] if self.floats else []
        parts += ["labels" if self.labels else "no labels"]
        return ", ".join(parts + ["sample weights"] * self.weights)


def common_schema(schemas: Mapping[str, Schema]) -> Schema:
    """One schema that covers all these files (by name), or an error if they do not go together."""
    (first_name, first), *others = schemas.items()
    for name, schema in others:
        if schema.describe() != first.describe():
            raise DenseDemoError(
                f"{name} has {schema.describe()}, but {first_name} has {first.describe()}. "
                "Files that are read together must have the same columns."
            )
    recipes = {
        name: ", ".join([s.source["keys"], *(f"float {n}" for n in s.source.get("numeric", []))])
        for name, s in schemas.items()
        if "keys" in s.source
    }
    for name, recipe in recipes.items():
        other = next(iter(recipes))
        if recipe != recipes[other]:
            raise DenseDemoError(
                f"the columns of {name} ({recipe}) do not mean the same as those of {other} "
                f"({recipes[other]}). Make both files with the same flags."
            )
    key_type = np.result_type(*{schema.key_type for schema in schemas.values()}).name
    known = [schema.key_ranges for schema in schemas.values() if schema.key_ranges]
    if len(known) < len(schemas):
        return replace(first, key_type=key_type, key_ranges=None)
    by_slot = zip(*known, strict=True)
    ranges = tuple((min(r[0] for r in slot), max(r[1] for r in slot)) for slot in by_slot)
    return replace(first, key_type=key_type, key_ranges=ranges)
