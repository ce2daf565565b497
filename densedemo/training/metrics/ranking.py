"""Metrics of where a user's own item ranks among others. Ties are lost."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from densedemo.arrays import Array
from densedemo.data.samples import slices
from densedemo.runtime import watchdog
from densedemo.runtime.group import ProcessGroup
from densedemo.training.metrics.auc import sum_over

RECALL = re.compile(r"recall_at_([1-9][0-9]*)")
DEFAULT_RECALLS = ("recall_at_10", "recall_at_100")
_SCORES_AT_ONCE = 1 << 24


class RankingMetrics:
    """Hit rate and NDCG at 10, for groups of a positive and then its negatives."""

    names = ("hr_at_10", "ndcg_at_10")

    def __init__(self, group: int) -> None:
        self._group = group
        self._sums = np.zeros(3)

    def update(
        self, labels: Array, logits: Array, weights: Array | None, groups: Array | None = None
    ) -> None:
        """Adds this process's samples, which must be whole groups."""
        scores = logits.reshape(-1, self._group)
        beats = scores >= scores[:, :1]
        if weights is not None:  # A weight of 0 pads a user who has too few negatives.
            beats &= weights.reshape(scores.shape) > 0
        ranks = beats[:, 1:].sum(axis=1)
        hits = ranks[ranks < 10]
        self._sums += [len(ranks), len(hits), (1 / np.log2(hits + 2)).sum()]

    def result(self, comm: ProcessGroup) -> dict[str, float]:
        """Returns the metrics of all processes' samples. It is a collective."""
        users, *sums = sum_over(comm, self._sums)
        return {name: float(total / users) for name, total in zip(self.names, sums, strict=True)}


class Recall:
    """The share of the positive samples whose item is among their query's best k.

    The candidates are all items of the evaluation data, each with the mean of its vectors there.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._items: list[Array] = []
        self._positives: list[tuple[Array, Array, Array]] = []

    def update(
        self,
        labels: Array,
        outputs: Mapping[str, Array],
        weights: Array | None,
        groups: Array | None,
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
        self._positives.append(
            (outputs["query"][weights > 0], keys[weights > 0], weights[weights > 0])
        )

    def result(self, comm: ProcessGroup) -> dict[str, float]:
        """Returns the metrics of all processes' samples. It is a collective."""
        items = _by_key(comm.gather_arrays(_by_key(self._items)))
        vectors = (items["sum"] / items["count"][:, np.newaxis]).astype(np.float32)
        queries, keys, weights = map(np.concatenate, zip(*self._positives, strict=True))
        places = np.searchsorted(items["key"], keys)[:, np.newaxis]
        ranks = np.zeros(len(keys))
        for rows in slices(0, len(keys), max(_SCORES_AT_ONCE // max(len(items), 1), 1)):
            scores = queries[rows] @ vectors.T
            ranks[rows] = (scores >= np.take_along_axis(scores, places[rows], axis=1)).sum(axis=1)
            watchdog.progressed()
        limits = [math.inf, *(int(name.rpartition("_")[2]) for name in self.names)]
        total, *hits = sum_over(
            comm, [weights[ranks <= k].sum(dtype=float) for k in limits]
        ).tolist()
        return {
            name: n / total if total else math.nan for name, n in zip(self.names, hits, strict=True)
        }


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
