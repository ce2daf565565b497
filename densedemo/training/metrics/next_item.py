"""Metrics of where each held-out item ranks among a whole table. Ties are lost."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Nest, Tensor
from densedemo.embedding.engine import Engine
from densedemo.embedding.top_k import ranked
from densedemo.errors import DenseDemoError
from densedemo.layers.sampled_softmax import SampledSoftmax
from densedemo.training.metrics.cells import Cells, Estimate
from densedemo.training.metrics.columns import Column
from densedemo.training.metrics.ranking import means

DEFAULTS = tuple(f"{metric}_at_{k}" for k in (10, 50, 200) for metric in ("hr", "ndcg"))
_NAME = re.compile(r"(hr|ndcg)_at_([1-9][0-9]*)")
_UNRANKED = 2**32 - 1


def depth_for(names: Sequence[str]) -> int:
    """Returns how many of a query's best items these metrics need. The last shows if there is a tie."""
    return 1 + max(
        int(match[2]) for name in (*names, *DEFAULTS[:1]) if (match := _NAME.fullmatch(name))
    )


def with_best_items(
    engine: Engine, layer: SampledSoftmax, x: Nest, outputs: Mapping[str, Tensor], depth: int
) -> dict[str, Tensor]:
    """A collective that adds each query's best keys to a batch's outputs, and their ranks from 0."""
    queries = np.nan_to_num(outputs["query"], posinf=0, neginf=0)  # The evaluation reports those.
    keys, scores = ranked(engine, layer.table, queries, depth, layer.seen_in(x), layer.cosine)
    # An item has the rank of the last one with its score.
    ends_tie = np.append(scores[:, :-1] > scores[:, 1:], np.ones((len(keys), 1), bool), axis=1)
    ends = np.where(ends_tie, np.arange(depth), depth)
    ranks = np.where(scores > -np.inf, np.minimum.accumulate(ends[:, ::-1], 1)[:, ::-1], _UNRANKED)
    return {**outputs, "best_keys": tf.constant(keys), "ranks": tf.constant(ranks)}


class NextItemMetrics:
    """Hit rates and NDCGs, for outputs from `with_best_items` and labels that are keys."""

    def __init__(self, names: Sequence[str]) -> None:
        if wrong := [name for name in names if not _NAME.fullmatch(name)]:
            raise DenseDemoError(
                f"a next-item model's metrics are hr_at_K and ndcg_at_K, not {wrong[0]!r}."
            )
        self.names = tuple(names)
        self._ranks, self._weights = Column(np.uint32), Column(np.float32)

    def update(self, labels: Array, outputs: Mapping[str, Array], weights: Array | None) -> None:
        if labels.dtype.kind not in "iu" or labels.size != len(labels):
            raise DenseDemoError(
                "a next-item model is evaluated on one held-out key for each sample, as an integer, "
                f"and the labels are {labels.dtype} {list(labels.shape)}."
            )
        is_own = outputs["best_keys"] == labels.reshape(-1, 1)
        self._ranks.append(np.where(is_own, outputs["ranks"], _UNRANKED).min(axis=1))
        self._weights.append(np.ones(len(labels)) if weights is None else weights.ravel())

    def estimates(self, cells: Cells) -> dict[str, Estimate]:
        """Returns the metrics of all processes' samples. It is a collective."""

        def terms(rows: slice) -> list[Array]:
            ranks, weights = self._ranks[rows], self._weights[rows]
            gains = {"hr": weights, "ndcg": weights / np.log2(ranks + 2.0)}
            parts = (name.split("_at_") for name in self.names)
            return [weights, *(gains[metric] * (ranks < int(k)) for metric, k in parts)]

        return means(self.names, cells.sums(1 + len(self.names), terms))
