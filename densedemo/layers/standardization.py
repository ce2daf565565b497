"""Scales a named number by the statistics of its data file."""

from collections.abc import Sequence

import keras
import numpy as np

from densedemo.arrays import Tensor


@keras.saving.register_keras_serializable(package="densedemo")
class Standardization(keras.layers.Layer):
    """Gives `(x - mean) / deviation`, of a number or of each number of a vector.

    Both are weights, so a restored model keeps those of its training.
    """

    def __init__(
        self,
        mean: float | Sequence[float] = 0.0,
        deviation: float | Sequence[float] = 1.0,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.mean, self.deviation = (
            self._constant("mean", mean),
            self._constant("deviation", deviation),
        )

    def _constant(self, name: str, values: float | Sequence[float]) -> keras.Variable:
        start = keras.initializers.Constant(values)
        return self.add_weight(np.shape(values), start, trainable=False, name=name)

    def call(self, numbers: Tensor) -> Tensor:
        return (numbers - self.mean) / self.deviation
