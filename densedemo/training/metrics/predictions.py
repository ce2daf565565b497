"""One label's samples of an evaluation, with the model's output for each."""

import numpy as np
from numpy.typing import DTypeLike

from densedemo.arrays import Array
from densedemo.data.samples import slices
from densedemo.training.metrics.columns import BLOCK, Column


class Predictions:
    """This process's labels, scores and weights. Weights take no room while all are 1."""

    def __init__(self, label_type: DTypeLike) -> None:
        self.labels, self.scores = Column(label_type), Column(np.float32)
        self._weights: Column | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def append(self, labels: Array, scores: Array, weights: Array | None) -> None:
        if self._weights is None and weights is not None and (weights != 1).any():
            self._weights = Column(np.float32)
            for rows in slices(0, len(self), BLOCK):
                self._weights.append(np.ones(rows.stop - rows.start))
        if self._weights is not None:
            self._weights.append(np.ones(len(labels)) if weights is None else weights)
        self.labels.append(labels)
        self.scores.append(scores)

    @property
    def has_weights(self) -> bool:
        return self._weights is not None

    def weights(self, rows: slice) -> Array:
        if self._weights is None:
            return np.ones(rows.stop - rows.start)
        return self._weights[rows].astype(np.float64)
