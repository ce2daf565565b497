"""The metrics of one label, for which a model gives one number a sample."""

from collections.abc import Sequence

import numpy as np

from densedemo.arrays import Array, Nest
from densedemo.errors import DenseDemoError
from densedemo.training.metrics.auc import auc, group_auc
from densedemo.training.metrics.cells import Cells, Estimate, estimates_of, ratio
from densedemo.training.metrics.columns import sum_over
from densedemo.training.metrics.predictions import Predictions

_OF_PROBABILITIES = ("auc", "gauc", "accuracy", "logloss", "ne", "calibration")
# The default metrics go by what the output is. Of any other kind, only its order and its distance from
# the label mean something.
DEFAULTS = {"logit": _OF_PROBABILITIES, "probability": _OF_PROBABILITIES, "real": ("rmse",)}
NAMES = (*_OF_PROBABILITIES, "rmse")
_CURVE_POINTS, _POINTS_IN_A_BIN = 200, 10
_EPSILON = 1e-7  # Keras's loss keeps a probability so far from 0 and 1.


class LabelMetrics:
    """The named metrics of one label. `kind` is that of its `Term`, and `what` names it in messages."""

    def __init__(self, names: Sequence[str], kind: str | None, what: str) -> None:
        self.names = tuple(names)
        self._kind = kind
        self._what = what
        self._is_binary = bool({"auc", "gauc", "accuracy"} & set(names))
        self._predictions = Predictions(np.uint8 if self._is_binary else np.float32)
        needy = [name for name in names if name in ("accuracy", "logloss", "ne")]
        if needy and kind not in ("logit", "probability"):
            raise DenseDemoError(
                f"{needy[0]} needs to know whether the output for {what} is a logit or a probability. Give "
                "the Trainer a BinaryCrossentropy as its loss."
            )

    def update(self, labels: Nest, outputs: Nest, weights: Array | None) -> None:
        """Adds this process's samples."""
        for name, values in (("the label", labels), ("the model's output", outputs)):
            if not isinstance(values, np.ndarray) or values.size != len(values):
                shape = getattr(values, "shape", type(values).__name__)
                raise DenseDemoError(
                    f"metrics take one number a sample, but for {self._what} {name} is {shape}."
                )
        if self._is_binary and not np.isin(labels, (0, 1)).all():
            raise DenseDemoError(
                f"AUC and accuracy need 0 or 1, and {self._what} has other values."
            )
        self._predictions.append(labels, outputs, weights)

    def estimates(self, cells: Cells) -> dict[str, Estimate]:
        """Returns the metrics of all processes' samples. It is a collective."""
        found = estimates_of(_of_sums, cells.sums(6, self._terms))
        for name, by_order in (("auc", auc), ("gauc", group_auc)):
            if name in self.names:
                found[name] = by_order(self._predictions, cells)
        return {name: found[name] for name in self.names}

    def curves(self, cells: Cells) -> dict[str, list[list[float]]]:
        """A collective that returns points of the curves that suit the label, at quantiles of the scores.

        "roc" has the rates of false and of true positives. "calibration" has the mean prediction and
        the mean label of up to twenty bins.
        """
        scores = self._predictions.scores
        edges = cells.quantiles(scores, _CURVE_POINTS)
        sums = np.zeros((3, len(edges) + 1))
        for rows in cells.blocks():
            bins = np.searchsorted(edges, scores[rows], "right")
            sums += [np.bincount(bins, term, len(edges) + 1) for term in self._terms(rows)[:3]]
        weights, labels, _ = sums = sum_over(cells.comm, sums)
        curves = {}
        above = np.cumsum(np.stack([weights - labels, labels], axis=1)[::-1], axis=0)
        if self._is_binary and above[-1].all():
            curves["roc"] = [[0.0, 0.0], *(above / above[-1]).tolist()]
        if self._kind:
            joined = _POINTS_IN_A_BIN if len(edges) > 2 * _POINTS_IN_A_BIN else 1
            wide = np.add.reduceat(sums, np.arange(0, len(weights), joined), axis=1)
            wide = wide[:, wide[0] > 0]
            curves["calibration"] = (wide[[2, 1]] / wide[0]).T.tolist()
        return curves

    def _terms(self, rows: slice) -> list[Array]:
        """Returns the weighted terms whose sums `_of_sums` takes."""
        kept = self._predictions
        y, out = kept.labels[rows].astype(np.float64), kept.scores[rows].astype(np.float64)
        if self._kind == "logit":
            logits, predicted = out, np.exp(-np.logaddexp(0, -out))
        else:
            clipped = np.clip(out, _EPSILON, 1 - _EPSILON)
            logits, predicted = np.log(clipped / (1 - clipped)), out
        losses, weights = np.logaddexp(0, logits) - y * logits, kept.weights(rows)
        terms = [y, predicted, (logits > 0) == y, losses, np.square(predicted - y)]
        return [weights, *(weights * term for term in terms)]


def _of_sums(sums: Array) -> dict[str, Array]:
    rate, predicted, accuracy, logloss, squared = ratio(sums[1:], sums[0])
    entropy = -rate * np.log(rate) - (1 - rate) * np.log1p(-rate)  # NaN unless 0 < rate < 1
    return {
        "accuracy": accuracy,
        "logloss": logloss,
        "ne": logloss / entropy,
        "calibration": ratio(predicted, rate),
        "rmse": np.sqrt(squared),
    }
