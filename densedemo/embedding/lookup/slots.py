"""Carries tensors out of a graph, on the device where they are and with no copy."""

from typing import Any

import tensorflow as tf

from densedemo.runtime.scopes import outside_scopes


class Slots:
    """Variables for a nest of tensors like `specs`, whose lengths may change."""

    def __init__(self, specs: Any, device: str) -> None:
        def create(spec: Any) -> tf.Variable:
            empty = tf.zeros([size or 0 for size in spec.shape], spec.dtype)
            return tf.Variable(empty, trainable=False, shape=spec.shape)

        self._device = device
        self._variables = outside_scopes(lambda: tf.nest.map_structure(create, specs), device)

    @classmethod
    def holding(cls, tensor: tf.Tensor) -> "Slots":
        """Each run of the graph that is being traced will write this tensor."""
        slots = cls(tensor, tensor.device)
        slots.write(tensor)
        return slots

    def read(self) -> Any:
        with tf.device(self._device):
            return tf.nest.map_structure(lambda variable: variable.read_value(), self._variables)

    def write(self, values: Any) -> None:
        pairs = zip(tf.nest.flatten(self._variables), tf.nest.flatten(values), strict=True)
        for variable, value in pairs:
            variable.assign(value, read_value=False)
