"""Metrics over the samples of all workers. They are exact, so the worker count does not matter."""

from typing import Any

import numpy as np

from densedemo.embedding.context import current
from densedemo.errors import DenseDemoError
from densedemo.runtime.group import ProcessGroup


def _sum_over(comm: ProcessGroup, values: Any) -> np.ndarray:
    rows = np.asarray(values, np.float64)[np.newaxis]
    return np.asarray(np.concatenate(comm.gather_arrays(rows)).sum(axis=0))


class AUC:
    """The area under the ROC curve; ties count half.

    Each process keeps its own scores. Only those of the rarer class are exchanged.

    Example:
        auc = densedemo.AUC()
        for logits, labels, _ in trainer.predict(data.evaluation()):
            auc.update(labels, logits)
        print(auc.result())
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forgets all samples."""
        # By class: rows of (score, weight).
        self._samples = {label: [np.zeros((0, 2), np.float32)] for label in (0, 1)}

    def update(self, labels: Any, scores: Any, weights: Any = None) -> None:
        """Adds this process's samples. Scores may be logits or probabilities."""
        for name, values in (("labels", labels), ("scores", scores), ("weights", weights)):
            if any(size != 1 for size in np.shape(values)[1:]):
                raise DenseDemoError(
                    f"AUC takes one number for each sample, but {name} have shape {np.shape(values)}. "
                    "Use an AUC for each column, or flatten them yourself to rank all together."
                )
        labels, scores = np.ravel(labels), np.ravel(scores)
        weights = np.ones_like(scores) if weights is None else np.ravel(weights)
        if not len(labels) == len(scores) == len(weights) or not np.isin(labels, (0, 1)).all():
            raise DenseDemoError("AUC takes one label (0 or 1), score and weight for each sample.")
        rows = np.stack([scores, weights], axis=1).astype(np.float32)
        for label, kept in self._samples.items():
            kept.append(rows[labels == label])

    def result(self) -> float:
        """Every process calls this, and gets the same. NaN if a class is absent or a score is NaN."""
        comm = current().comm
        local = [np.concatenate(self._samples[label]) for label in (0, 1)]
        rare = int(_sum_over(comm, [len(rows) for rows in local]).argmin())
        everyone = np.concatenate(comm.gather_arrays(local[rare]))
        scores, weights = everyone[np.argsort(everyone[:, 0])].T
        below = np.concatenate([[0], np.cumsum(weights, dtype=np.float64)])
        mine, my_weights = local[1 - rare].T
        beaten = (
            below[np.searchsorted(scores, mine)] + below[np.searchsorted(scores, mine, "right")]
        )
        wins, total, nans = _sum_over(
            comm, [beaten @ my_weights / 2, my_weights.sum(dtype=np.float64), np.isnan(mine).sum()]
        )
        if nans or np.isnan(scores).any() or not total * below[-1]:
            return float("nan")
        share = float(wins / (total * below[-1]))
        return 1 - share if rare else share


class ClickMetrics:
    """AUC, accuracy and log loss, from logits."""

    names = ("auc", "accuracy", "logloss")

    def __init__(self) -> None:
        self._auc, self._sums = AUC(), np.zeros(3)

    def update(self, labels: np.ndarray, logits: np.ndarray, weights: np.ndarray | None) -> None:
        self._auc.update(labels, logits, weights)
        clicked, z = labels.ravel() > 0, logits.ravel().astype(np.float64)
        w = np.ones_like(z) if weights is None else weights.astype(np.float64)
        with np.errstate(invalid="ignore"):
            losses = np.logaddexp(0, np.where(clicked, -z, z))
        self._sums += [w.sum(), w @ ((z > 0) == clicked), w @ losses]

    def result(self, comm: ProcessGroup) -> dict[str, float]:
        total, *sums = _sum_over(comm, self._sums)
        means = [float(value / total) if total else float("nan") for value in sums]
        return dict(zip(self.names, [self._auc.result(), *means], strict=True))


class RankingMetrics:
    """Hit rate and NDCG at 10, for groups of a positive and then its negatives. Ties are lost."""

    names = ("hr_at_10", "ndcg_at_10")

    def __init__(self, group: int) -> None:
        self._group, self._sums = group, np.zeros(3)

    def update(self, labels: np.ndarray, logits: np.ndarray, weights: np.ndarray | None) -> None:
        scores = logits.reshape(-1, self._group)
        beats = scores >= scores[:, :1]
        if weights is not None:  # 0 marks padding, where a user has too few negatives
            beats &= weights.reshape(scores.shape) > 0
        ranks = beats[:, 1:].sum(axis=1)
        hits = ranks[ranks < 10]
        self._sums += [len(ranks), len(hits), (1 / np.log2(hits + 2)).sum()]

    def result(self, comm: ProcessGroup) -> dict[str, float]:
        users, *sums = _sum_over(comm, self._sums)
        return {name: float(total / users) for name, total in zip(self.names, sums, strict=True)}
