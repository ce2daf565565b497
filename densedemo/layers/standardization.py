"""Scales a named number by the statistics of its data file."""

from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="densedemo")
class Standardization(keras.layers.Layer):
    """`(x - mean) / deviation`. The two are weights, so a restored model keeps those that it learnt with."""

    def __init__(self, mean: float = 0.0, deviation: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.mean, self.deviation = (
            self.add_weight((), keras.initializers.Constant(value), trainable=False, name=name)
            for name, value in (("mean", mean), ("deviation", deviation))
        )

    def call(self, numbers: tf.Tensor) -> tf.Tensor:
        return (numbers - self.mean) / self.deviation
