"""Sums up one feature's values exactly. Its memory goes by the distinct keys alone."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from densedemo.arrays import Array
from densedemo.data.statistics.values import Values

MOST_FREQUENT = 10
_LEAST_TO_MERGE = 1 << 14


class Tally:
    """The figures of a feature so far. It also counts the stored numbers at or below each of the `edges`."""

    def __init__(self, edges: Sequence[float] = ()) -> None:
        self.samples = 0
        self.blanks: int | None = None
        self.lengths = Counter[int]()
        self.numbers, self.lowest, self.highest, self.total = 0, math.inf, -math.inf, 0.0
        self.stored, self.zeros, self.stored_total = 0, 0, 0.0
        self.at_or_below = np.zeros(len(edges), np.int64)
        self._edges = np.array(edges, np.float32)
        # Pairs of keys and their counts, of which the first has been merged.
        self._counts = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]
        self._unmerged = 0
        self._pending_names: list[Callable[[Array], list[str]] | None] = []
        self._names: dict[int, str] = {}  # Of the most frequent keys.
        self.has_keys = False

    def add(self, values: Values, samples: int) -> None:
        self.samples += samples
        if values.is_blank is not None:
            self.blanks = (self.blanks or 0) + int(values.is_blank.sum())
        if values.lengths is not None:
            lengths, counts = np.unique(values.lengths, return_counts=True)
            self.lengths.update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
        if (numbers := values.numbers) is not None and len(numbers):
            self.numbers, self.total = (
                self.numbers + len(numbers),
                self.total + numbers.sum(dtype=float),
            )
            self.lowest, self.highest = (
                min(self.lowest, float(numbers.min())),
                max(self.highest, float(numbers.max())),
            )
        if (stored := values.stored) is not None:
            self.stored, self.zeros = (
                self.stored + len(stored),
                self.zeros + int((stored == 0).sum()),
            )
            self.stored_total += stored.sum(dtype=float)
            self.at_or_below += np.array([(stored <= edge).sum() for edge in self._edges], np.int64)
        if values.keys is not None:
            self.has_keys = True
            self._counts.append(np.unique(values.keys, return_counts=True))
            self._pending_names.append(values.names)
            self._unmerged += len(values.keys) if values.names else len(self._counts[-1][0])
            if self._unmerged > max(len(self._counts[0][0]), _LEAST_TO_MERGE):
                self.counts()

    def counts(self) -> tuple[Array, Array]:
        """Returns the distinct keys, ascending, and how often each has come."""
        if pending := self._counts[1:]:
            self._counts, self._unmerged = [merged_counts(self._counts)], 0
            # A key that has joined the most frequent since the last merge is among the pending ones.
            top = self._most_frequent()[0]
            self._names = {key: self._names[key] for key in top.tolist() if key in self._names}
            for (keys, _), names in zip(pending, self._pending_names, strict=True):
                wanted = top[np.isin(top, list(self._names), invert=True)]
                if names and len(found := np.intersect1d(wanted, keys, assume_unique=True)):
                    self._names |= zip(found.tolist(), names(found), strict=True)
            self._pending_names.clear()
        return self._counts[0]

    def summary(self) -> dict[str, object]:
        """Returns the figures that this feature has, as `inspect --stats --json` prints them."""
        figures: dict[str, object] = {}
        if self.blanks is not None:
            figures["blank_share"] = self.blanks / max(self.samples, 1)
        else:
            figures["blank_or_zero_share"] = self.zeros / max(self.stored, 1)
        if self.has_keys:
            keys, counts = self.counts()
            total, top = (
                counts.sum(),
                zip(*(each.tolist() for each in self._most_frequent()), strict=True),
            )
            figures["distinct"] = len(keys)
            figures["most_frequent"] = [
                ({"value": self._names[key]} if key in self._names else {"key": key})
                | {"share": float(count / total)}
                for key, count in top
            ]
        if self.lengths:
            lengths, counts = np.array(sorted(self.lengths.items())).T
            median, p99 = lengths[
                np.searchsorted(np.cumsum(counts), np.array([0.5, 0.99]) * counts.sum())
            ].tolist()
            mean = float(lengths @ counts / counts.sum())
            figures["lengths"] = {
                "min": int(lengths[0]),
                "median": median,
                "mean": mean,
                "p99": p99,
                "max": int(lengths[-1]),
            }
        if self.numbers:
            figures["range"] = {
                "min": self.lowest,
                "mean": float(self.total / self.numbers),
                "max": self.highest,
            }
        return figures

    def _most_frequent(self) -> tuple[Array, Array]:
        keys, counts = self._counts[0]
        least = (
            np.partition(counts, -MOST_FREQUENT)[-MOST_FREQUENT] if len(keys) > MOST_FREQUENT else 0
        )
        above = np.flatnonzero(counts > least)
        chosen = np.append(
            above[np.argsort(-counts[above], kind="stable")],
            np.flatnonzero(counts == least)[:MOST_FREQUENT],
        )
        return keys[chosen[:MOST_FREQUENT]], counts[chosen[:MOST_FREQUENT]]


def merged_counts(parts: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Returns the distinct keys of several parts, ascending, with the sums of their counts."""
    keys, counts = map(np.concatenate, zip(*parts, strict=True))
    if not len(keys):
        return keys, counts
    order = np.argsort(keys, kind="stable")  # It merges sorted runs in linear time.
    keys = keys[order]
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    return keys[starts], np.add.reduceat(counts[order], starts)
