"""What a forward pass changes in a model: moving statistics, and the seeds of dropout and its like."""

from typing import Any

import keras
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.layers.seeds import seeds_of

_AVERAGED = ("moving_", "renorm_")  # how the names of batch normalisation's weights begin


def is_averaged(weight: Any) -> bool:
    return bool(weight.name.startswith(_AVERAGED))


class Statistics:
    """Keeps a step's changes if it succeeds, and averages moving statistics over the workers.

    `late` says that the forward pass has begun already.
    """

    def __init__(self, comm: Communicator, model: keras.Model, late: bool = False) -> None:
        self._comm = comm
        floats = [w for w in model.non_trainable_weights if "float" in w.dtype and w.ndim < 2]
        self.variables = [*floats, *seeds_of(model)]
        self._averaged = [w for w in floats if comm.size > 1 and is_averaged(w)]
        read = _first_read if late else lambda copy: copy.read_value()
        self._before = {id(v): list(map(read, comm.copies(v))) for v in self.variables}
        self._knows_start = not (late and tf.executing_eagerly())

    def changes(self, samples: tf.Tensor) -> dict[str, tf.Tensor]:
        """The calling worker's part of the average. An empty batch, which makes NaN, has none."""
        i, changes = (
            self._comm.local_index(),
            {"statistics/samples": samples} if self._averaged else {},
        )
        for number, weight in enumerate(self._averaged):
            change = self._comm.copies(weight)[i].read_value() - self._origin(weight, i)
            changes[f"statistics/{number}"] = tf.math.multiply_no_nan(
                tf.cast(change, tf.float32), samples
            )
        return changes

    def settle(self, summed: dict[str, tf.Tensor], keep: tf.Tensor) -> None:
        """Takes `changes`, summed over the workers."""
        samples = summed.get("statistics/samples")
        means = {id(w): summed[f"statistics/{n}"] / samples for n, w in enumerate(self._averaged)}
        for variable in self.variables:
            for i, copy in enumerate(self._comm.copies(variable)):
                value = copy.read_value()
                if id(variable) in means:
                    value = self._origin(variable, i) + tf.cast(means[id(variable)], value.dtype)
                sound = keep & tf.math.is_finite(value) if value.dtype.is_floating else keep
                copy.assign(tf.where(sound, value, self._before[id(variable)][i]))

    def _origin(self, weight: Any, i: int) -> tf.Tensor:
        """Averaging changes, where they are known, leaves a frozen layer's statistics exact."""
        before = self._before[id(weight)][i]
        return before if self._knows_start else tf.zeros_like(before)


def _first_read(variable: tf.Variable) -> tf.Tensor:
    """In a graph, the value that the variable had before any layer of this step changed it."""
    value = variable.read_value()
    if tf.executing_eagerly():
        return value
    handle = tf.convert_to_tensor(variable.handle)
    reads = {op for op in handle.consumers() if op.type == "ReadVariableOp"}
    return next(op for op in value.graph.get_operations() if op in reads).outputs[0]
