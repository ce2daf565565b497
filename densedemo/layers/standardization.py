"""Scales a named number by the statistics of its data file."""

import keras

from densedemo.arrays import Tensor


@keras.saving.register_keras_serializable(package="densedemo")
class Standardization(keras.layers.Layer):
    """Gives `(x - mean) / deviation`. Both are weights, so a restored model keeps those of its training."""

    def __init__(self, mean: float = 0.0, deviation: float = 1.0, **kwargs: object) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        constant = keras.initializers.Constant
        self.mean = self.add_weight((), constant(mean), trainable=False, name="mean")
        self.deviation = self.add_weight((), constant(deviation), trainable=False, name="deviation")

    def call(self, numbers: Tensor) -> Tensor:
        return (numbers - self.mean) / self.deviation
