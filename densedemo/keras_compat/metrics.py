"""Sums the state of a model's metrics over the processes in every step, so that callbacks decide alike."""

import warnings
from collections.abc import Callable

import keras
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.comm.base import Communicator
from densedemo.keras_compat.losses import JobLoss, lacks_last_axis
from densedemo.layers.global_batch import seeing_all
from densedemo.training.step.reduction import sum_over_workers


class JobMetrics(keras.metrics.Metric):
    """Joins `model.metrics` for one step. Keras asks it last, and its results replace the others'.

    Args:
        loss: returns the step's `JobLoss`.
        global_batch: returns all workers' labels, outputs and sample weights, if the compiled metrics
            must be computed from those.
        is_stock_step: whether the step, and the way that it reports metrics, are Keras's own.

    Attributes:
        guards: the ops that raise if the step has failed, which no collective may overtake.
    """

    def __init__(
        self,
        comm: Communicator,
        model: keras.Model,
        samples: Tensor,
        loss: Callable[[], JobLoss],
        global_batch: Callable[[], Nest | None],
        is_stock_step: bool,
    ) -> None:
        super().__init__(name="~job")  # It must also come last where logs are sorted by name.
        self._comm = comm
        self._model = model
        self._samples = samples
        self._loss = loss
        self._global_batch = global_batch
        self._is_stock_step = is_stock_step
        self._calls = 0
        self.guards: list[tf.Operation] = []
        # Each variable's value before the step, and the value that this worker's changes start from.
        self._before = {id(v): v.value.read_value() for v in self._variables_of_model()}
        self._start = dict(self._before)
        self._recomputed: set[int] = set()  # The variables that have seen the global batch.
        # From zero, Keras's sums are this step's loss exactly, however large the epoch's have grown.
        if is_stock_step:
            for variable in self._loss_variables():
                self._start[id(variable)] = variable.assign(tf.zeros_like(variable))

    def update_state(self, *args: object, **kwargs: object) -> None:
        """Does nothing. It is there for a step of the user's own that updates all of `model.metrics`."""

    def forget_losses(self) -> None:
        """Takes this step's losses out of the logs again."""
        for variable in self._loss_variables():
            variable.assign(self._start.get(id(variable), 0.0))

    def log_loss(self, loss: Tensor) -> None:
        """Puts this loss into the logs."""
        for tracker in self._loss_trackers():
            if tracker.name == "loss":
                tracker.update_state(loss)

    def result(self) -> dict[str, Tensor]:
        """Returns the results of all other metrics, over all workers. It is a collective."""
        self._calls += 1
        if self._calls % sum(metric is self for metric in self._model.metrics):
            return {}  # Keras lists it for each Embedding layer, and for each layer around one.
        with tf.control_dependencies(self.guards):
            self._sum_over_workers()
        results = {}
        for metric in self._others():
            result = metric.result()
            results.update(result if isinstance(result, dict) else {metric.name: result})
        return results

    def __del__(self) -> None:
        if not (self._calls or self._is_stock_step):
            warnings.warn(
                "This model's own step does not report all of self.metrics, so its logs are each "
                "process's own, and callbacks may decide differently. Return "
                "self.get_metrics_result(), and let `metrics` include super().metrics.",
                stacklevel=1,
            )

    def _sum_over_workers(self) -> None:
        """Replaces this worker's changes of the metrics' variables with the sum of all workers'.

        Keras builds the compiled metrics during the first step, in which they start from zero.
        """
        comm = self._comm
        loss = self._loss()
        variables = self._variables_of_model()
        if not tf.executing_eagerly() and any(id(v) not in self._before for v in variables):
            # A tf.function whose first trace creates a variable traces anew for its later calls.
            with tf.control_dependencies(None):
                self._forces_retracing = tf.Variable(0.0, trainable=False)
        if (whole := self._global_batch()) is not None:
            self._recompute(whole)
        variables = [v for v in variables if id(v) not in self._recomputed]
        changes = {id(v): v.value.read_value() - self._start.get(id(v), 0) for v in variables}
        for tracker in self._loss_trackers():
            total, count = id(tracker.total), id(tracker.count)
            value = loss.to_log(changes[total] / changes[count], tracker.name == "loss")
            changes[count] = tf.where(changes[count] > 0, loss.logged_weight, 0.0)
            changes[total] = tf.math.multiply_no_nan(value, changes[count])
        shares = {"mean": 1 / comm.size, "only_first_replica": float(comm.is_first)}
        sent = [
            tf.math.multiply_no_nan(  # An empty batch may have made NaN.
                tf.cast(changes[id(v)], tf.float32),
                tf.sign(self._samples) * shares.get(v.aggregation, 1.0),
            )
            for v in variables
        ]
        for variable, change in zip(variables, sum_over_workers(comm, sent), strict=True):
            value = self._before.get(id(variable), 0) + tf.cast(change, variable.dtype)
            self._before[id(variable)] = self._start[id(variable)] = variable.assign(value)

    def _recompute(self, whole: Nest) -> None:
        """Repeats the latest update of the compiled metrics on the global batch."""
        compiled = _compiled_metrics(self._model)
        assert compiled is not None
        if all(id(v) in self._before for v in compiled.variables):
            for variable in compiled.variables:
                variable.assign(self._before[id(variable)])
        else:
            compiled.reset_state()
        with seeing_all():
            compiled.update_state(*whole)
        for variable in compiled.variables:
            self._before[id(variable)] = variable.value.read_value()
            self._recomputed.add(id(variable))

    def _others(self) -> list[keras.metrics.Metric]:
        return [metric for metric in self._model.metrics if not isinstance(metric, JobMetrics)]

    def _variables_of_model(self) -> list[keras.Variable]:
        return list({id(v): v for metric in self._others() for v in metric.variables}.values())

    def _loss_variables(self) -> list[keras.Variable]:
        return [variable for tracker in self._loss_trackers() for variable in tracker.variables]

    def _loss_trackers(self) -> list[keras.metrics.Mean]:
        """Returns the means that `compile` keeps of the loss, and of each output's."""
        of_layers = keras.Layer.metrics.fget(self._model)
        return [m for m in self._others() if type(m) is keras.metrics.Mean and m not in of_layers]


def are_sums_over_samples(model: keras.Model, labels: Nest, outputs: Nest) -> bool:
    """Returns whether the state of the compiled metrics is known to be the sum of the workers' states.

    It is for most of Keras's own metrics, unless an output has the shape `[samples]`. Those that average
    over the last axis, such as mae, then take a whole batch for one sample.
    """
    compiled = _compiled_metrics(model)
    if compiled is None or not compiled.metrics:
        return True
    return all(map(_is_by_sample, compiled.metrics)) and not lacks_last_axis(labels, outputs)


def _is_by_sample(metric: keras.metrics.Metric) -> bool:
    """Returns whether a metric is one of Keras's own, and is known not to reduce along the batch."""
    kind = type(metric)
    # The first wraps any function, and the second does not tell its axis.
    is_opaque = kind in (keras.metrics.MeanMetricWrapper, keras.metrics.CosineSimilarity)
    is_stock = kind.__module__.startswith("keras.")
    return is_stock and not is_opaque and getattr(metric, "axis", -1) == -1


def _compiled_metrics(model: keras.Model) -> keras.metrics.Metric | None:
    """Returns the one metric in which Keras keeps all those that were given to `compile`."""
    return next((m for m in model.metrics if m.name == "compile_metrics"), None)
