"""Metrics of where a user's own item ranks among others. Ties are lost."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from densedemo.arrays import Array
from densedemo.data.samples import slices
from densedemo.runtime import watchdog
from densedemo.training.metrics.cells import Cells, Estimate, estimates_of, ratio
from densedemo.training.metrics.columns import Column

RECALL = re.compile(r"recall_at_([1-9][0-9]*)")
DEFAULT_RECALLS = ("recall_at_10", "recall_at_100")
_SCORES_AT_ONCE = 1 << 24


class RankingMetrics:
    """Hit rate and NDCG at 10, for groups of a positive and then its negatives."""

    names = ("hr_at_10", "ndcg_at_10")

    def __init__(self, group: int) -> None:
        self._group = group
        self._ranks = Column(np.uint32)  # Of each group, from 0.

    def update(self, labels: Array, logits: Array, weights: Array | None) -> None:
        """Adds this process's samples, which must be whole groups."""
        scores = logits.reshape(-1, self._group)
        beats = scores >= scores[:, :1]
        if weights is not None:  # A weight of 0 pads a user who has too few negatives.
            beats &= weights.reshape(scores.shape) > 0
        self._ranks.append(beats[:, 1:].sum(axis=1))

    def estimates(self, cells: Cells) -> dict[str, Estimate]:
        """Returns the metrics of all processes' groups, which are the cells' samples. It is a collective."""

        def terms(rows: slice) -> list[Array]:
            ranks = self._ranks[rows]
            return [np.ones(len(ranks)), ranks < 10, (ranks < 10) / np.log2(ranks + 2.0)]

        return means(self.names, cells.sums(3, terms))


class Recall:
    """The share of the positive samples whose item is among their query's best k.

    The candidates are all items of the evaluation data, each with the mean of its vectors there.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._items: list[Array] = []
        # These are their queries, and the keys of their items.
        self._positives: list[tuple[Array, Array]] = []
        self._weights = Column(np.float32)  # Of all samples. Only a positive has any.

    def update(
        self,
        labels: Array,
        outputs: Mapping[str, Array],
        weights: Array | None,
    ) -> None:
        """Adds this process's items, and the queries of its positive samples."""
        keys, vectors = outputs["item_key"].ravel(), outputs["item"]
        fields = np.dtype([("key", "i8"), ("count", "f8"), ("sum", "f8", vectors.shape[1:])])
        items = np.zeros(len(keys), fields)
        items["key"], items["count"], items["sum"] = keys, 1, vectors
        self._items.append(items)
        if sum(map(len, self._items[1:])) > len(self._items[0]):
            self._items = [_by_key(self._items)]
        weights = labels.ravel() * (1 if weights is None else weights.ravel())
        self._weights.append(weights)
        self._positives.append((outputs["query"][weights > 0], keys[weights > 0]))

    def estimates(self, cells: Cells) -> dict[str, Estimate]:
        """Returns the metrics of all processes' samples. It is a collective."""
        items = _by_key(cells.comm.gather_arrays(_by_key(self._items)))
        vectors = (items["sum"] / items["count"][:, np.newaxis]).astype(np.float32)
        queries, keys = map(np.concatenate, zip(*self._positives, strict=True))
        places = np.searchsorted(items["key"], keys)[:, np.newaxis]
        ranks = np.zeros(len(keys))
        for rows in slices(0, len(keys), max(_SCORES_AT_ONCE // max(len(items), 1), 1)):
            scores = queries[rows] @ vectors.T
            ranks[rows] = (scores >= np.take_along_axis(scores, places[rows], axis=1)).sum(axis=1)
            watchdog.progressed()
        limits, done = [int(name.rpartition("_")[2]) for name in self.names], 0

        def terms(rows: slice) -> list[Array]:
            nonlocal done
            weights = np.maximum(self._weights[rows], 0)
            own, positives = np.zeros(len(weights)), np.count_nonzero(weights)
            own[weights > 0], done = ranks[done : done + positives], done + int(positives)
            return [weights, *(weights * (own <= limit) for limit in limits)]

        return means(self.names, cells.sums(1 + len(limits), terms))


def means(names: Sequence[str], sums: Array) -> dict[str, Estimate]:
    """Returns the metrics whose sums follow that of the weights."""
    return estimates_of(lambda s: dict(zip(names, ratio(s[1:], s[0]), strict=True)), sums)


def _by_key(parts: Sequence[Array]) -> Array:
    """Returns one record for each item, in the order of their keys."""
    items = np.concatenate(parts)
    if not len(items):
        return items
    items = items[np.argsort(items["key"], kind="stable")]
    starts = np.unique(items["key"], return_index=True)[1]
    merged = items[starts]
    for field in ("count", "sum"):
        merged[field] = np.add.reduceat(items[field], starts)
    return merged
