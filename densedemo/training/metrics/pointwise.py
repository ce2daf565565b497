"""The metrics of one label, for which a model gives one number a sample."""

import math
from collections.abc import Sequence

import numpy as np

from densedemo.arrays import Array, Nest
from densedemo.errors import DenseDemoError
from densedemo.runtime.group import ProcessGroup
from densedemo.training.metrics.auc import AUC, GroupAUC, sum_over

_OF_PROBABILITIES = ("auc", "gauc", "accuracy", "logloss", "ne", "calibration")
# The default metrics go by what the output is. Of any other kind, only its order and its distance from
# the label mean something.
DEFAULTS = {"logit": _OF_PROBABILITIES, "probability": _OF_PROBABILITIES, "real": ("rmse",)}
NAMES = (*_OF_PROBABILITIES, "rmse")
_EPSILON = 1e-7  # Keras's loss keeps a probability so far from 0 and 1.


class LabelMetrics:
    """The named metrics of one label. `kind` is that of its `Term`, and `what` names it in messages."""

    def __init__(self, names: Sequence[str], kind: str | None, what: str) -> None:
        self.names = tuple(names)
        self._kind = kind
        self._what = what
        self._auc = AUC()
        self._gauc = GroupAUC()
        self._sums = np.zeros(6)
        needy = [name for name in names if name in ("accuracy", "logloss", "ne")]
        if needy and kind not in ("logit", "probability"):
            raise DenseDemoError(
                f"{needy[0]} needs to know whether the output for {what} is a logit or a probability. Give "
                "the Trainer a BinaryCrossentropy as its loss."
            )

    def update(
        self, labels: Nest, outputs: Nest, weights: Array | None, groups: Array | None
    ) -> None:
        """Adds this process's samples."""
        for name, values in (("the label", labels), ("the model's output", outputs)):
            if not isinstance(values, np.ndarray) or values.size != len(values):
                shape = getattr(values, "shape", type(values).__name__)
                raise DenseDemoError(
                    f"metrics take one number a sample, but for {self._what} {name} is {shape}."
                )
        y, out = labels.ravel().astype(np.float64), outputs.ravel().astype(np.float64)
        w = np.ones_like(y) if weights is None else weights.ravel().astype(np.float64)
        if {"auc", "gauc", "accuracy"} & set(self.names) and not np.isin(y, (0, 1)).all():
            raise DenseDemoError(
                f"AUC and accuracy need 0 or 1, and {self._what} has other values."
            )
        if "auc" in self.names:
            self._auc.update(y, out, w)
        if "gauc" in self.names and groups is not None:
            self._gauc.update(y, out, w, groups)
        with np.errstate(invalid="ignore"):
            if self._kind == "logit":
                logits, predicted = out, np.exp(-np.logaddexp(0, -out))
            else:
                clipped = np.clip(out, _EPSILON, 1 - _EPSILON)
                logits, predicted = np.log(clipped / (1 - clipped)), out
            losses = np.logaddexp(0, logits) - y * logits
        terms = [np.ones_like(y), y, predicted, (logits > 0) == y, losses, np.square(predicted - y)]
        self._sums += np.array(terms) @ w

    def result(self, comm: ProcessGroup) -> dict[str, float]:
        """Returns the metrics of all processes' samples. It is a collective."""
        total, *sums = sum_over(comm, self._sums).tolist()
        rate, predicted, accuracy, logloss, squared = (
            s / total if total else math.nan for s in sums
        )
        entropy = (
            -rate * math.log(rate) - (1 - rate) * math.log1p(-rate) if 0 < rate < 1 else math.nan
        )
        results = {
            "auc": self._auc.result() if "auc" in self.names else math.nan,
            "gauc": self._gauc.result(comm) if "gauc" in self.names else math.nan,
            "accuracy": accuracy,
            "logloss": logloss,
            "ne": logloss / entropy,
            "calibration": predicted / rate if rate else math.nan,
            "rmse": math.sqrt(squared),
        }
        return {name: results[name] for name in self.names}
