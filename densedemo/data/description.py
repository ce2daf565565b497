"""Named features and labels. Files and checkpoints store these fields by name."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from densedemo.data.names import folded


@dataclass(frozen=True)
class Feature:
    """A column of keys.

    Attributes:
        table: salts its keys, so that features of one table give one id the same key.
        max_length, newest_first: a list is stored oldest first, and cut to its newest items.
        spaced: whether the list's header says that spaces part its items.
        edges: make it a number's bucket. The key is 0 for a blank, or 1 + the edges at or below it.
        column: the name or number that it had in the log, if that is not its name; "" if it was in none.
        padding: the item that fills up the log's lists, and is left out before they are cut.
    """

    name: str
    table: str
    is_list: bool = False
    max_length: int | None = None
    newest_first: bool = False
    spaced: bool = False
    edges: tuple[float, ...] | None = None
    column: str | None = None
    padding: str | None = None

    def stored_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """What is left of lists with so many items."""
        return np.minimum(lengths.astype(np.int64), self.max_length) if self.max_length else lengths


@dataclass(frozen=True)
class Number:
    name: str
    log: bool = False  # whether x is stored as sign(x) × log(1 + |x|)
    column: str | None = None


@dataclass(frozen=True)
class Label:
    name: str
    is_real: bool = False  # or else 0 or 1
    column: str | None = None


@dataclass(frozen=True)
class Description:
    """Features are sorted by name, single keys before lists, and so are numbers.

    So the order in which a user lists them changes nothing. That of the labels is the user's.

    Attributes:
        group: the column that per-user metrics go by.
        buckets: into so many keys each table's ids are folded.
    """

    features: tuple[Feature, ...]
    numbers: tuple[Number, ...] = ()
    labels: tuple[Label, ...] = ()
    group: str | None = None
    buckets: int | None = None
    list_separator: str | None = None

    def in_order(self) -> "Description":
        features = sorted(self.features, key=lambda f: (f.is_list, folded(f.name)))
        numbers = sorted(self.numbers, key=lambda number: folded(number.name))
        return replace(self, features=tuple(features), numbers=tuple(numbers))

    @property
    def singles(self) -> list[Feature]:
        return [feature for feature in self.features if not feature.is_list]

    @property
    def lists(self) -> list[Feature]:
        return [feature for feature in self.features if feature.is_list]

    def only(self, names: Collection[str]) -> "Description":
        """These features and numbers, and no labels."""
        features = tuple(feature for feature in self.features if feature.name in names)
        numbers = tuple(number for number in self.numbers if number.name in names)
        return replace(self, features=features, numbers=numbers, labels=(), group=None)

    def key_ranges(self) -> list[tuple[int, int]] | None:
        """For each feature, if all are known."""
        sizes = [len(f.edges) + 2 if f.edges else self.buckets or 0 for f in self.features]
        return [(0, size) for size in sizes] if all(sizes) else None

    def meaning_of_keys(self, feature: Feature) -> str:
        """Equal for two features, also of different files, if a key stands for the same in both."""
        if feature.edges:
            return f"buckets of {folded(feature.table)} at {', '.join(map(str, feature.edges))}"
        return f"ids of {folded(feature.table)}" + (
            f" in {self.buckets} buckets" if self.buckets else ""
        )

    def meanings(self) -> dict[str, str]:
        """By name, all that decides what a model is given for each feature and number."""
        found = {n.name: "a number's logarithm" if n.log else "a number" for n in self.numbers}
        for feature in self.features:
            cut = f"up to {feature.max_length} " if feature.max_length else ""
            found[feature.name] = (
                "a list of " * feature.is_list + cut + self.meaning_of_keys(feature)
            )
        return found

    def __str__(self) -> str:
        kinds = {
            "features": [each.name for each in self.singles],
            "lists": [each.name for each in self.lists],
            "numbers": [each.name for each in self.numbers],
            "labels": [each.name + " (real)" * each.is_real for each in self.labels],
            "grouped by": [self.group] if self.group else [],
        }
        parts = [f"{kind} {', '.join(names)}" for kind, names in kinds.items() if names]
        return "; ".join(parts + ["no labels"] * (not self.labels))


def history_samples(
    max_length: int | None, buckets: int | None, categories: bool = True
) -> Description:
    """The samples of DIN's paper."""
    tables = ["item", "category"][: 1 + categories]
    features = [Feature(name, name) for name in ("user", *tables)]
    features += [Feature(f"{name}_history", name, True, max_length) for name in tables]
    return Description(tuple(features), (), (Label("label"),), "user", buckets).in_order()
