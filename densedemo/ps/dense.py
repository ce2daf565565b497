"""The dense weights as one vector, of which each server holds a slice."""

import math
import warnings
from collections.abc import Sequence

import keras
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.embedding.anchor import tables_of, without_anchors
from densedemo.errors import DenseDemoError
from densedemo.ps.messages import ModelSignature

# These step each number by its own gradient and state alone, so that slices can be stepped apart.
_ELEMENTWISE = ("SGD", "Adagrad", "Adam", "AdamW", "Adamax", "Adadelta", "RMSprop", "Ftrl", "Lion")
_WHOLE_WEIGHT_OPTIONS = ("clipnorm", "global_clipnorm", "use_ema")


class DenseLayout:
    """Sorts a model's dense weights into three kinds, and slices the trained ones.

    Attributes:
        weights: those that are trained.
        statistics: those that the forward pass may change, such as moving means.
        constants: all others.
        servers: so many of the first servers get a slice. Each slice has at least `min_slice_bytes`.
    """

    def __init__(self, model: keras.Model, servers: int = 1, min_slice_bytes: int = 0) -> None:
        self.weights = without_anchors(model.trainable_weights)
        self.statistics: list[keras.Variable] = []
        self.constants: list[keras.Variable] = []
        for weight in without_anchors(model.non_trainable_weights):
            may_change = "float" in weight.dtype and weight.ndim < 2
            (self.statistics if may_change else self.constants).append(weight)
        self._size = sum(math.prod(weight.shape) for weight in self.weights)
        self.servers = min(servers, max(1, 4 * self._size // (min_slice_bytes or 1)))

    def slice_of(self, flat: Array, server: int) -> Array:
        """Returns a server's part of a vector that has a number for each trained one."""
        return flat[self._size * server // self.servers : self._size * (server + 1) // self.servers]


def signature_of(model: keras.Model) -> ModelSignature:
    layout = DenseLayout(model)
    kinds = layout.weights, layout.statistics, layout.constants
    return ModelSignature(
        {table.name: table.width for table in tables_of(model.weights)},
        sorted(table.name for table in tables_of(model.trainable_weights)),
        [[list(weight.shape) for weight in weights] for weights in kinds],
    )


def flatten(tensors: Sequence[Tensor | keras.Variable]) -> Tensor:
    """Returns one float32 vector with the numbers of all tensors, of which there may be none."""
    vectors = [tf.reshape(tf.cast(tensor, tf.float32), [-1]) for tensor in tensors]
    return tf.concat([tf.zeros([0]), *vectors], 0)


def assign(variables: Sequence[keras.Variable], flat: Tensor | Array) -> None:
    """Gives the variables the numbers of a vector in turn. It is the reverse of `flatten`."""
    if not variables:
        return
    pieces = tf.split(flat, [math.prod(variable.shape) for variable in variables])
    for variable, piece in zip(variables, pieces, strict=True):
        value = tf.cast(tf.reshape(piece, variable.shape), variable.value.dtype)
        variable.value.assign(value, read_value=False)


def config_for_servers(
    optimizer: keras.optimizers.Optimizer, weights: Sequence[keras.Variable]
) -> dict[str, object]:
    """Returns the config from which a server rebuilds the optimizer, or refuses one that cannot slice."""
    if obstacle := _obstacle_to_slicing(optimizer, weights):
        raise DenseDemoError(
            f"parameter servers step slices of the dense weights, which rules out {obstacle}. They take "
            f"{', '.join(_ELEMENTWISE)}, and the global_clipnorm of densedemo.Optimizer."
        )
    with warnings.catch_warnings(action="ignore"):  # Keras warns of the rate, which is not sent.
        config = keras.optimizers.serialize(optimizer)
    config["config"] |= {"learning_rate": 0.0, "name": "dense"}
    return {key: config[key] for key in ("module", "class_name", "config")}


def _obstacle_to_slicing(
    optimizer: keras.optimizers.Optimizer, weights: Sequence[keras.Variable]
) -> str | None:
    name = type(optimizer).__name__
    if name not in _ELEMENTWISE or getattr(keras.optimizers, name) is not type(optimizer):
        return name
    for option in _WHOLE_WEIGHT_OPTIONS:
        if getattr(optimizer, option):
            return option
    if any(value for key, value in vars(optimizer).items() if key.startswith("_exclude_from")):
        return "exclude_from_weight_decay"
    return "a constraint on a weight" if any(weight.constraint for weight in weights) else None
