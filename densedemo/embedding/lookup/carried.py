"""Carries tensors out of a graph, on the device where they are and with no copy."""

import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.runtime.scopes import outside_scopes


class CarriedTensors:
    """Variables that hold a nest of tensors like `specs`, whose lengths may change from run to run."""

    def __init__(self, specs: Nest, device: str) -> None:
        def create(spec: Tensor | tf.TensorSpec) -> tf.Variable:
            empty = tf.zeros([size or 0 for size in spec.shape], spec.dtype)
            return tf.Variable(empty, trainable=False, shape=spec.shape)

        self._device = device
        self._variables = outside_scopes(lambda: tf.nest.map_structure(create, specs), device)

    @classmethod
    def holding(cls, tensor: Tensor) -> "CarriedTensors":
        """Returns a variable to which each run of the graph that is being traced will write this tensor."""
        carried = cls(tensor, tensor.device)
        carried.write(tensor)
        return carried

    def read(self) -> Nest:
        with tf.device(self._device):
            return tf.nest.map_structure(lambda variable: variable.read_value(), self._variables)

    def write(self, values: Nest) -> None:
        pairs = zip(tf.nest.flatten(self._variables), tf.nest.flatten(values), strict=True)
        for variable, value in pairs:
            variable.assign(value, read_value=False)
