"""The schema of a data set: its features, numbers and labels, and how their arrays are laid out."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, get_args

import numpy as np

from densedemo.arrays import Array
from densedemo.data.features import (
    DEFAULT_LABEL,
    NEXT_ITEM,
    Bucketized,
    Crossed,
    Feature,
    Hashed,
    Hexadecimal,
    Input,
    ItemTimes,
    ItemWeights,
    KeyRule,
    Label,
    Number,
    Renumbered,
)
from densedemo.data.names import GROUP, folded, key_prefix
from densedemo.data.normalization import NEWEST_KEY_VERSION
from densedemo.data.samples import Bags, Samples

KeyType = Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64"]
ArrayType = KeyType | Literal["float32"]
ArrayTypes = dict[str, tuple[ArrayType, tuple[int, ...]]]  # each one's type, and shape of a row
# The JSON that says how data was made. `format/stored_schema.py` lists the entries that are relied on.
Provenance = Mapping[str, Any]

_NAMED_LOG = "described"  # the `kind` that files store if their named features were converted
HISTORY, TIMES = "history", "times"  # the inputs of a file of sequences
# By unit, the times that count it since 1970, from 1990 to 2100.
TIME_UNITS = {
    unit: range(631_152_000 * 1000**i, 4_102_444_800 * 1000**i)
    for i, unit in enumerate(("seconds", "milliseconds", "microseconds", "nanoseconds"))
}
ITEM_IDS = Renumbered("item_ids", Hashed(key_prefix("item")))  # the rule of its keys


@dataclass(frozen=True, kw_only=True)
class Schema:
    """What each sample of a data set holds. `named_schema` and `positional_schema` make one.

    Attributes:
        features: those with single keys, and then the lists.
        named: whether the names are the user's. Otherwise the features go by place, and their names
            are generated. Such data is stored in format version 1, reaches a model as the packed
            arrays "keys" and "floats", and is compared with other data place by place.
        crossed_only: the ids that a cross combines, and that are no features themselves.
        nnz: how many keys a sample has for each feature that is no list.
        group: the column that per-user metrics go by.
        weights: whether the samples have weights.
        id_column: the name of a text that each sample carries for `predict`.
        buckets, list_separator: as the converter was given them.
        key_ranges: `(low, high)`, with high excluded, for each feature; None if any is unknown.
        source: how the data was made. Its entry "kind" names the tool.
    """

    features: tuple[Feature, ...]
    numbers: tuple[Number, ...]
    labels: tuple[Label, ...]
    named: bool
    crossed_only: tuple[Feature, ...] = ()
    nnz: int = 1
    group: str | None = None
    weights: bool = False
    id_column: str | None = None
    buckets: int | None = None
    list_separator: str | None = None
    key_type: KeyType = "int64"
    key_ranges: tuple[tuple[int, int], ...] | None = None
    source: Provenance = field(default_factory=dict)

    @cached_property
    def single_features(self) -> tuple[Feature, ...]:
        return tuple(feature for feature in self.features if not feature.is_list)

    @cached_property
    def list_features(self) -> tuple[Feature, ...]:
        return tuple(feature for feature in self.features if feature.is_list)

    @cached_property
    def crosses(self) -> tuple[Feature, ...]:
        return tuple(feature for feature in self.features if feature.is_cross)

    @cached_property
    def read_features(self) -> tuple[Feature, ...]:
        """The features that are read from a log's columns, with the ids that only a cross needs."""
        return *(feature for feature in self.features if not feature.is_cross), *self.crossed_only

    @cached_property
    def item_weights(self) -> tuple[ItemWeights, ...]:
        return tuple(feature.weights for feature in self.features if feature.weights)

    @property
    def item_times(self) -> tuple[ItemTimes, ...]:
        """The times of a sequence's items, if it has any."""
        return (ItemTimes(TIMES),) if self.holds_sequences and self.source.get("times") else ()

    @property
    def inputs(self) -> tuple[Input, ...]:
        """What a batch has: the features, the numbers, and the weights or times of lists."""
        return *self.features, *self.numbers, *self.item_weights, *self.item_times

    @property
    def read_inputs(self) -> tuple[Input, ...]:
        """What a log or a request must have, so that the `inputs` can be made."""
        return *self.read_features, *self.numbers, *self.item_weights, *self.item_times

    @property
    def slots(self) -> int:
        return len(self.single_features)

    @property
    def lists(self) -> int:
        return len(self.list_features)

    @cached_property
    def floats(self) -> int:
        return sum(number.width for number in self.numbers)

    @cached_property
    def float_places(self) -> dict[str, slice]:
        """Where each number and vector lies among the floats, by name."""
        ends = accumulate(number.width for number in self.numbers)
        return {
            n.name: slice(end - n.width, end) for n, end in zip(self.numbers, ends, strict=True)
        }

    @property
    def list_names(self) -> list[str]:
        """The names of the lists' arrays in a file and in `Samples`."""
        return [f"list_{i}" for i in range(self.lists)]

    @cached_property
    def weights_names(self) -> dict[str, str]:
        """The names of the arrays of the lists' weights, by the name of each list that has some."""
        return {f.name: f"weights_{i}" for i, f in enumerate(self.list_features) if f.weights}

    @property
    def kind(self) -> str | None:
        return self.source.get("kind")

    @property
    def weight_column(self) -> str | None:
        """The log's column of the samples' weights. Only named features note it, and older files do not."""
        return self.source.get("weight")

    @property
    def is_generated(self) -> bool:
        """Whether `gen-data` made the samples."""
        return self.kind == "synthetic"

    @property
    def is_converted(self) -> bool:
        """Whether a converter made the keys from a log's values. Other data came with its keys."""
        return any(feature.rule for feature in self.features)

    @property
    def holds_interactions(self) -> bool:
        """Whether the samples are pairs of a user and an item, for which negatives are drawn."""
        return self.kind == "movielens"

    @property
    def holds_sequences(self) -> bool:
        """Whether each sample is one user's items in order, of which the last are held out.

        Its `kind` is "sequences" if they were converted, and else "synthetic".
        """
        return "held_out" in self.source

    @property
    def time_unit(self) -> str | None:
        """Which of `TIME_UNITS` a sequence's times count since 1970, if they all look like such."""
        return self.source.get("time_unit")

    @property
    def max_length(self) -> int:
        """The number of a sequence's newest items that a model reads."""
        return self.features[0].max_length or 0

    @property
    def key_versions(self) -> set[int]:
        """The key versions that give these very keys. Only tables that go by place have a choice."""
        return _key_versions(self.source)

    def title_of(self, item: Input) -> str:
        """Returns what users call an input. They know its column better than a generated name."""
        return item.name if self.named else item.column or item.name

    def with_ranges(self, ranges: Sequence[tuple[int, int]]) -> "Schema":
        """Returns this schema with known key ranges, and the narrowest key type for them."""
        key_type = narrowest_type(min(r[0] for r in ranges), max(r[1] for r in ranges) - 1)
        return replace(self, key_ranges=tuple(ranges), key_type=key_type)

    def with_key_versions(self, versions: Collection[int]) -> "Schema":
        """Returns this schema with other key versions. Its features hash by the newest of them."""
        features = (
            replace(f, rule=replace(f.hashing, version=max(versions))) for f in self.features
        )
        source = {**self.source, "key_versions": sorted(versions)}
        return replace(self, features=tuple(features), source=source)

    def only(self, names: Collection[str]) -> "Schema":
        """Returns the schema of these features and numbers, without labels."""
        features = tuple(feature for feature in self.features if feature.name in names)
        members = {name for f in features if f.is_cross for name in f.crossing.members}
        needed = (f for f in self.read_features if f.name in members and f not in features)
        return replace(
            self,
            features=features,
            crossed_only=tuple(replace(feature, weights=None) for feature in needed),
            numbers=tuple(number for number in self.numbers if number.name in names),
            labels=(),
            group=None,
            key_ranges=None,
        )

    def columns(self) -> ArrayTypes:
        """Returns the type and per-sample shape of each array of fixed length, in file order."""
        columns: ArrayTypes = {"keys": (self.key_type, (self.slots, self.nnz))}
        if self.numbers:
            columns["floats"] = ("float32", (self.floats,))
        if self.labels:
            columns["labels"] = ("float32", (len(self.labels),)) if self.named else ("uint8", ())
            if self.labels[0].is_key:
                columns["labels"] = ("int64", (1,))
        if self.weights:
            columns["weights"] = ("float32", ())
        if self.group:
            columns["groups"] = ("int64", ())
        return columns

    def ragged_columns(self) -> dict[str, tuple[str, ArrayType]]:
        """Returns the name and type of the array of items, for each column of variable length."""
        ragged: dict[str, tuple[str, ArrayType]] = {}
        ragged |= {name: (f"{name}/keys", self.key_type) for name in self.list_names}
        ragged |= {name: (f"{name}/values", "float32") for name in self.weights_names.values()}
        ragged |= {times.name: (f"{times.name}/values", "int64") for times in self.item_times}
        return ragged | ({"ids": ("ids/text", "uint8")} if self.id_column else {})

    def arrays(self) -> ArrayTypes:
        """Returns the type and shape of a row of each array that stores the samples, in file order."""
        arrays = self.columns()
        for name, (items, dtype) in self.ragged_columns().items():
            arrays |= {f"{name}/ends": ("int64", ()), items: (dtype, ())}
        return arrays

    def no_samples(self) -> Samples:
        empty: Samples = {n: np.zeros((0, *shape), t) for n, (t, shape) in self.columns().items()}
        for name, (_, dtype) in self.ragged_columns().items():
            if name != "ids":
                empty[name] = Bags(np.zeros(0, dtype), np.zeros(0, np.int64))
        return empty

    def samples_per_chunk(self) -> int:
        """Returns how many samples a streaming tool should hold at once."""
        values = self.slots * self.nnz + self.floats + 256 * len(self.ragged_columns()) + 1
        return max(1, 2**20 // values)

    def model_inputs(self, samples: Samples) -> Samples:
        """Returns the entries of a batch's `x`.

        Named features get one each: keys `[samples]`, lists and their weights as Bags, and numbers
        `[samples, width]`.
        """
        if not self.named:
            return {name: samples[name] for name in samples if name not in ("labels", "weights")}
        x = {f.name: samples["keys"][:, i, 0] for i, f in enumerate(self.single_features)}
        x |= {f.name: samples[f"list_{i}"] for i, f in enumerate(self.list_features)}
        x |= {name: samples["floats"][:, place] for name, place in self.float_places.items()}
        x |= {
            f.weights.name: samples[self.weights_names[f.name]] for f in self.features if f.weights
        }
        x |= {times.name: samples[times.name] for times in self.item_times}
        return x | ({GROUP: samples["groups"]} if self.group else {})

    def label_columns(self, samples: Samples) -> dict[str, Array]:
        """Returns the values of each label as `[samples, 1]`, in float32 unless they are keys."""
        if "labels" not in samples:
            return {}
        dtype = np.int64 if self.labels[0].is_key else np.float32
        values = samples["labels"].astype(dtype, copy=False).reshape(-1, len(self.labels))
        return {label.name: values[:, i : i + 1] for i, label in enumerate(self.labels)}

    def describe(self) -> str:
        """Returns the columns in a few words, for messages."""
        weights = ["sample weights"] if self.weights else []
        if self.holds_sequences:
            times = "with" if self.item_times else "without"
            return f"users' sequences {times} times, read up to {self.max_length:,} items"
        if not self.named:
            parts = [f"{self.slots} slots of {self.nnz} {'key' if self.nnz == 1 else 'keys'}"]
            parts += [f"{self.lists} of variable length"] if self.lists else []
            parts += [f"{self.floats} floats"] if self.floats else []
            return ", ".join([*parts, "labels" if self.labels else "no labels", *weights])
        kinds = {
            "features": [feature.name for feature in self.single_features],
            "lists": [feature.name for feature in self.list_features],
            "weights of lists": [weights.name for weights in self.item_weights],
            "numbers": [number.name for number in self.numbers if not number.length],
            "vectors": [f"{n.name} ({n.length})" for n in self.numbers if n.length],
            "labels": [f"{y.name} (real)" if y.is_real else y.name for y in self.labels],
            "grouped by": [self.group] if self.group else [],
        }
        parts = [f"{kind} {', '.join(names)}" for kind, names in kinds.items() if names]
        parts += [] if self.labels else ["no labels"]
        return "; ".join(parts + weights)


def named_schema(
    features: Iterable[Feature],
    numbers: Iterable[Number] = (),
    labels: Iterable[Label] = (),
    *,
    crossed_only: Iterable[Feature] = (),
    group: str | None = None,
    weight: str | None = None,
    buckets: int | None = None,
    list_separator: str | None = None,
    source: Provenance | None = None,
) -> Schema:
    """Returns the schema of named features, by default those of a log that is being converted.

    A converted feature is hashed with its table's name as the salt, unless it is a number's bucket.
    """
    source = {"kind": _NAMED_LOG, "key_version": NEWEST_KEY_VERSION} if source is None else source
    source = {**source, "weight": weight} if weight else source

    def with_rule(feature: Feature) -> Feature:
        salt = key_prefix(feature.table)
        if source.get("kind") == "sequences":
            return replace(feature, rule=ITEM_IDS)
        if isinstance(feature.rule, Crossed):
            return replace(feature, rule=replace(feature.rule, salt=salt, buckets=buckets))
        if isinstance(feature.rule, Bucketized) or source.get("kind") != _NAMED_LOG:
            return feature
        return replace(feature, rule=Hashed(salt, buckets=buckets))

    return Schema(
        features=tuple(map(with_rule, features)),
        crossed_only=tuple(map(with_rule, crossed_only)),
        numbers=tuple(numbers),
        labels=tuple(NEXT_ITEM if "held_out" in source else label for label in labels),
        named=True,
        group=group,
        buckets=buckets,
        list_separator=list_separator,
        source=source,
    )


def positional_schema(
    slots: int,
    nnz: int,
    lists: int = 0,
    floats: int = 0,
    *,
    labels: bool = True,
    source: Provenance | None = None,
) -> Schema:
    """Returns the schema of data that goes by place, with generated names.

    The names are `slot_<i>`, `list_<i>`, `float_<i>` and `label`. The key rules, and the columns of the
    log, follow from what the converter has noted in `source`. Raises ValueError if that does not fit.
    """
    source = source or {}
    names = [f"slot_{i}" for i in range(slots)] + [f"list_{i}" for i in range(lists)]
    rules, columns = _rules_and_columns(source, len(names), floats)
    if (len(rules), len(columns)) != (len(names), len(names) + floats):
        raise ValueError("its source is of other columns")
    features = [Feature(n, n, i >= slots, rules[i], columns[i]) for i, n in enumerate(names)]
    spaced, fillers = source.get("spaced_lists", ()), dict(enumerate(source.get("padding", ())))
    for i, feature in enumerate(features[slots:]):
        features[slots + i] = replace(feature, spaced=i in spaced, padding=fillers.get(i))
    return Schema(
        features=tuple(features),
        numbers=tuple(Number(f"float_{i}", column=columns[len(names) + i]) for i in range(floats)),
        labels=(DEFAULT_LABEL,) if labels else (),
        named=False,
        nnz=nnz,
        buckets=source.get("buckets_per_slot"),
        list_separator=source.get("list_separator"),
        source=source,
    )


def history_schema(
    max_length: int | None,
    buckets: int | None = None,
    categories: bool = True,
    source: Provenance | None = None,
) -> Schema:
    """Returns the schema of DIN's paper: a user, an item and its category, and the last two's histories."""
    tables = ["item", "category"] if categories else ["item"]
    features = [Feature(name, name) for name in ("user", *tables)]
    features += [Feature(f"{name}_history", name, True, max_length=max_length) for name in tables]
    return named_schema(
        in_name_order(features),
        labels=[DEFAULT_LABEL],
        group="user",
        buckets=buckets,
        source=source,
    )


def sequence_schema(
    items: int, max_length: int, has_times: bool, held_out: int, kind: str = "sequences"
) -> Schema:
    """Returns the schema of users' sequences of so many distinct items, whose last `held_out` are hidden."""
    source = {"kind": kind, "held_out": held_out, "times": has_times}
    history = Feature(HISTORY, "item", True, column="", max_length=max_length)
    return named_schema([history], source=source).with_ranges([(0, items)])


def in_name_order(features: Iterable[Feature]) -> list[Feature]:
    """Sorts features by name, single keys first, so that the order in which a user lists them is moot."""
    return sorted(features, key=lambda feature: (feature.is_list, folded(feature.name)))


def narrowest_type(low: int, high: int) -> KeyType:
    """Returns the smallest integer type that holds `low` to `high` inclusive."""
    return next(t for t in get_args(KeyType) if np.iinfo(t).min <= low and high <= np.iinfo(t).max)


def _key_versions(source: Provenance) -> set[int]:
    return set(source.get("key_versions", [1])) if source.get("kind") == "table" else set()


def _rules_and_columns(
    source: Provenance, features: int, floats: int
) -> tuple[Sequence[KeyRule | None], Sequence[str | None]]:
    """Returns each feature's key rule, and the log's column for each feature and then each float."""
    kind, buckets, slots = source.get("kind"), source.get("buckets_per_slot"), range(features)
    if kind == "table":
        version = max(_key_versions(source))
        roles = ("categorical", "multi_valued", "numeric")
        columns = [column for role in roles for column in source.get(role, ())]
        return [Hashed(f"{slot}:", version, buckets, slot) for slot in slots], columns
    if kind == "criteo":
        columns = [f"C{slot + 1}" for slot in slots] + [f"I{i + 1}" for i in range(floats)]
        return [Hexadecimal(slot, buckets) for slot in slots], columns
    if kind == "movielens":
        return [Renumbered("user_ids"), Renumbered("item_ids")], ["user", "item"]
    return [None] * features, [None] * (features + floats)
