"""Samples in memory: named columns, each with one entry per sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from densedemo.arrays import Array


@dataclass(frozen=True)
class Bags:
    """Lists of keys: the next `lengths[i]` of the `keys` belong to sample i."""

    keys: Array
    lengths: Array

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, keep: Array) -> "Bags":
        """Returns the bags where the boolean mask `keep` is set."""
        return Bags(self.keys[np.repeat(keep, self.lengths)], self.lengths[keep])

    def take(self, rows: Array, axis: Literal[0] = 0) -> "Bags":
        """Returns the bags with these numbers, as an array's `take` does."""
        lengths = self.lengths[rows]
        return Bags(self.keys[ranges(self._starts[rows], lengths)], lengths)

    def newest(self, most: int | None, skipped: int = 0) -> "Bags":
        """Returns up to so many of each bag's last keys, from before its last `skipped`."""
        lengths = np.clip(self.lengths - skipped, 0, most)
        return Bags(
            self.keys[ranges(np.cumsum(self.lengths) - skipped - lengths, lengths)], lengths
        )

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum(self.lengths) - self.lengths


# The arrays of a data file, by name: "keys" always, and where the schema has them "floats", "labels",
# "weights", "groups", and the Bags "list_<i>" with their "weights_<i>" or "times". The text of an id column
# is "ids", as Bags of UTF-8 bytes.
Samples = dict[str, Any]


def slices(start: int, stop: int, size: int) -> Iterator[slice]:
    """Cuts a range of samples into slices of `size`. The last may be shorter."""
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def ranges(starts: Array, lengths: Array) -> Array:
    """Returns the numbers in several ranges, one range after another."""
    return np.repeat(starts + lengths - np.cumsum(lengths), lengths) + np.arange(lengths.sum())


def concatenate(parts: Sequence[Samples]) -> Samples:
    """Returns the samples of all the parts, in order."""
    if len(parts) == 1:
        return parts[0]
    joined: Samples = {}
    for name, first in parts[0].items():
        columns = [part[name] for part in parts]
        if isinstance(first, Bags):
            keys = np.concatenate([bags.keys for bags in columns])
            joined[name] = Bags(keys, np.concatenate([bags.lengths for bags in columns]))
        else:
            joined[name] = np.concatenate(columns)
    return joined
