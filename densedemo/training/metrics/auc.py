"""The area under the ROC curve: of all samples, and of each user's."""

import numpy as np
from numpy.typing import ArrayLike

from densedemo.arrays import Array
from densedemo.embedding.context import current
from densedemo.errors import DenseDemoError
from densedemo.hashing import mix
from densedemo.runtime.group import ProcessGroup

_GROUPED = np.dtype([("group", "i8"), ("score", "f4"), ("label", "u1"), ("weight", "f4")])


def sum_over(comm: ProcessGroup, values: ArrayLike) -> Array:
    """Returns the sum of all processes' values, in float64. It is a collective."""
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
        # Each class has rows of a score and a weight.
        self._samples = {label: [np.zeros((0, 2), np.float32)] for label in (0, 1)}

    def update(
        self, labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        """Adds this process's samples. Scores may be logits or probabilities."""
        for name, values in (("labels", labels), ("scores", scores), ("weights", weights)):
            if values is not None and any(size != 1 for size in np.shape(values)[1:]):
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
        """Returns the AUC of all processes' samples, or NaN if a class is absent or a score is NaN.

        Every process must call it, and gets the same result.
        """
        comm = current().comm
        local = [np.concatenate(self._samples[label]) for label in (0, 1)]
        rare = int(sum_over(comm, [len(rows) for rows in local]).argmin())
        everyone = np.concatenate(comm.gather_arrays(local[rare]))
        scores, weights = everyone[np.argsort(everyone[:, 0])].T
        below = np.concatenate([[0], np.cumsum(weights, dtype=np.float64)])
        common, common_weights = local[1 - rare].T
        beaten = (
            below[np.searchsorted(scores, common)] + below[np.searchsorted(scores, common, "right")]
        )
        wins, total, nans = sum_over(
            comm,
            [
                beaten @ common_weights / 2,
                common_weights.sum(dtype=np.float64),
                np.isnan(common).sum(),
            ],
        )
        if nans or np.isnan(scores).any() or not total * below[-1]:
            return float("nan")
        share = float(wins / (total * below[-1]))
        return 1 - share if rare else share


class GroupAUC:
    """The mean of each user's own AUC, weighed by that user's samples. Users of one class are left out."""

    def __init__(self) -> None:
        self._samples = [np.zeros(0, _GROUPED)]

    def update(self, labels: Array, scores: Array, weights: Array, groups: Array) -> None:
        """Adds this process's samples, with the user of each."""
        self._samples.append(np.rec.fromarrays([groups, scores, labels, weights], dtype=_GROUPED))

    def result(self, comm: ProcessGroup) -> float:
        """Returns the metric of all processes' samples. Each process works out a share of the users."""
        local = np.concatenate(self._samples)
        owners = mix(local["group"].astype(np.uint64)) % np.uint64(comm.process_count)
        for owner in range(comm.process_count):
            parts = comm.gather_arrays(local[owners == owner])
            if owner == comm.process_index:
                share = np.concatenate(parts)
        weighted, total = sum_over(comm, _sums_of_users(share))
        return float(weighted / total) if total else float("nan")


def _sums_of_users(samples: Array) -> tuple[float, float]:
    """Returns the sum of the users' AUCs times their weights, and the sum of those weights."""
    if not len(samples):
        return 0, 0
    samples = samples[np.lexsort((samples["score"], samples["group"]))]
    new_user, new_score = (
        np.append(True, samples[n][1:] != samples[n][:-1]) for n in ("group", "score")
    )
    ties = np.flatnonzero(new_user | new_score)
    users, weights = np.cumsum(new_user)[ties] - 1, samples["weight"].astype(np.float64)
    hits, misses = (np.add.reduceat(weights * (samples["label"] == n), ties) for n in (1, 0))
    below = np.cumsum(misses) - misses
    below -= below[new_user[ties]][users]
    wins, positive, negative = (
        np.bincount(users, w) for w in (hits * (below + misses / 2), hits, misses)
    )
    both = positive * negative > 0
    total = (positive + negative)[both]
    return total @ (wins[both] / (positive * negative)[both]), total.sum()
