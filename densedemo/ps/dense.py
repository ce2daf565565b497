"""The dense weights as one vector, of which each server holds a slice."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from densedemo.embedding.anchor import without_anchors
from densedemo.errors import DenseDemoError

# Those that step each number by its own gradient and state alone, so that slices can be stepped apart.
_ELEMENTWISE = ("SGD", "Adagrad", "Adam", "AdamW", "Adamax", "Adadelta", "RMSprop", "Ftrl", "Lion")
_NOT_BY_ELEMENT = ("clipnorm", "global_clipnorm", "use_ema")


class DenseLayout:
    def __init__(self, model: keras.Model, servers: int) -> None:
        """Only the first so many `servers` get a part."""
        self.weights = without_anchors(model.trainable_weights)
        others = without_anchors(model.non_trainable_weights)
        self.statistics = [
            weight for weight in others if "float" in weight.dtype and weight.ndim < 2
        ]
        self.constants = [
            weight for weight in others if not any(weight is own for own in self.statistics)
        ]
        self.size = sum(math.prod(weight.shape) for weight in self.weights)
        self._cuts = [self.size * i // servers for i in range(servers + 1)]

    def shapes(self) -> list[list[list[int]]]:
        return [
            [list(w.shape) for w in own] for own in (self.weights, self.statistics, self.constants)
        ]

    def slice_of(self, flat: Any, server: int) -> Any:
        start, stop = (self._cuts[min(i, len(self._cuts) - 1)] for i in (server, server + 1))
        return flat[start:stop]


def flatten(tensors: Sequence[Any]) -> tf.Tensor:
    return tf.concat(
        [tf.zeros([0]), *(tf.reshape(tf.cast(t, tf.float32), [-1]) for t in tensors)], 0
    )


def assign(variables: Sequence[Any], flat: tf.Tensor | np.ndarray) -> None:
    sizes = [math.prod(variable.shape) for variable in variables]
    for variable, piece in zip(variables, tf.split(flat, sizes) if sizes else [], strict=True):
        variable.value.assign(
            tf.cast(tf.reshape(piece, variable.shape), variable.value.dtype), read_value=False
        )


def config_for_servers(optimizer: Any, weights: Sequence[Any]) -> Any:
    """Refuses what a server cannot do to a slice."""
    name = type(optimizer).__name__
    reasons = [
        name
        if getattr(keras.optimizers, name, None) is not type(optimizer) or name not in _ELEMENTWISE
        else None,
        *(option for option in _NOT_BY_ELEMENT if getattr(optimizer, option)),
        any(value for key, value in vars(optimizer).items() if key.startswith("_exclude_from"))
        and "exclude_from_weight_decay",
        any(weight.constraint for weight in weights) and "a constraint on a weight",
    ]
    for reason in filter(None, reasons):
        raise DenseDemoError(
            f"parameter servers step slices of the dense weights, which rules out {reason}. They take "
            f"{', '.join(_ELEMENTWISE)}, and the global_clipnorm of densedemo.Optimizer."
        )
    with warnings.catch_warnings(action="ignore"):  # of its rate, a function, which is not sent
        config = keras.optimizers.serialize(optimizer)
    config["config"] |= {"learning_rate": 0.0, "name": "dense"}
    return {key: config[key] for key in ("module", "class_name", "config")}
