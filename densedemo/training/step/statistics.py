"""What a forward pass changes in a model: moving statistics, and the seeds of dropout and its like."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm.base import Communicator
from densedemo.layers.seeds import seeds_of

_AVERAGED = ("moving_", "renorm_")  # The names of batch normalisation's weights begin so.


def is_averaged(weight: keras.Variable) -> bool:
    """Returns whether this is a moving statistic, which is averaged over the workers."""
    return bool(weight.name.startswith(_AVERAGED))


class Statistics:
    """Keeps a step's changes if it succeeds, and averages moving statistics over the workers.

    Create it before the forward pass, or else say with `late` that the pass has begun already.
    """

    def __init__(self, comm: Communicator, model: keras.Model, late: bool = False) -> None:
        self._comm = comm
        floats = [w for w in model.non_trainable_weights if "float" in w.dtype and w.ndim < 2]
        self._variables = [*floats, *seeds_of(model)]
        self._averaged = [w for w in floats if comm.size > 1 and is_averaged(w)]
        read = _first_read if late else lambda copy: copy.read_value()
        self._before = {id(v): list(map(read, comm.copies(v))) for v in self._variables}
        self._knows_start = not (late and tf.executing_eagerly())

    def changes(self, samples: Tensor) -> dict[str, Tensor]:
        """Returns the calling worker's part of the average. An empty batch, which makes NaN, has none."""
        worker = self._comm.local_index()
        changes = {"samples": samples} if self._averaged else {}
        for number, weight in enumerate(self._averaged):
            change = self._comm.copies(weight)[worker].read_value() - self._origin(weight, worker)
            changes[str(number)] = tf.math.multiply_no_nan(tf.cast(change, tf.float32), samples)
        return changes

    def keep_or_restore(self, summed: Mapping[str, Tensor], keep: Tensor) -> None:
        """Ends the step, given the sums of all workers' `changes` and whether it has succeeded."""
        means = {id(w): summed[str(n)] / summed["samples"] for n, w in enumerate(self._averaged)}
        for variable in self._variables:
            for worker, copy in enumerate(self._comm.copies(variable)):
                value = copy.read_value()
                if id(variable) in means:
                    origin = self._origin(variable, worker)
                    value = origin + tf.cast(means[id(variable)], value.dtype)
                is_kept = keep & tf.math.is_finite(value) if value.dtype.is_floating else keep
                copy.assign(tf.where(is_kept, value, self._before[id(variable)][worker]))

    def restore(self) -> None:
        """Undoes all that the forward pass has changed."""
        for variable in self._variables:
            for copy, value in zip(
                self._comm.copies(variable), self._before[id(variable)], strict=True
            ):
                copy.assign(value)

    def _origin(self, weight: keras.Variable, worker: int) -> Tensor:
        """Returns what changes are measured from: the value before the step, if that is known.

        Averaging changes rather than values leaves the statistics of a frozen layer exact.
        """
        before = self._before[id(weight)][worker]
        return before if self._knows_start else tf.zeros_like(before)


def _first_read(variable: tf.Variable) -> Tensor:
    """Returns, in a graph, the value that the variable had before any layer of this step changed it."""
    value = variable.read_value()
    if tf.executing_eagerly():
        return value
    handle = tf.convert_to_tensor(variable.handle)
    reads = {op for op in handle.consumers() if op.type == "ReadVariableOp"}
    return next(op for op in value.graph.get_operations() if op in reads).outputs[0]
