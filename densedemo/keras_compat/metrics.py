"""Sums the state of a model's metrics over the processes in every step, so that callbacks decide alike."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.keras_compat.losses import JobLoss
from densedemo.training.step.reduction import sum_over_workers


class JobMetrics(keras.metrics.Metric):
    """Joins `model.metrics` for one step. Keras asks it last, and its results replace the others'.

    Attributes:
        guards: the ops that raise if the step has failed, which no collective may overtake.
    """

    def __init__(
        self,
        comm: Communicator,
        model: keras.Model,
        samples: tf.Tensor,
        loss: Callable[[], JobLoss],
        is_stock_step: bool,
    ) -> None:
        super().__init__(name="~job")  # it must also come last where logs are sorted by name
        self._comm, self._model, self._samples, self._loss = comm, model, samples, loss
        self._calls, self._is_stock_step = 0, is_stock_step
        self.guards: list[Any] = []
        self._before = {id(v): v.value.read_value() for v in self._variables_of_model()}
        self._start = dict(self._before)
        # From zero, Keras's sums are this step's loss exactly, however large the epoch's have grown.
        for tracker in self._loss_trackers() if is_stock_step else []:
            for variable in tracker.variables:
                self._start[id(variable)] = variable.assign(tf.zeros_like(variable))

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """A step of the user's own may update all of `model.metrics`."""

    def forget_losses(self) -> None:
        """Takes this step's losses out of the logs again."""
        for variable in (v for tracker in self._loss_trackers() for v in tracker.variables):
            variable.assign(self._start.get(id(variable), 0.0))

    def log_loss(self, loss: tf.Tensor) -> None:
        for tracker in self._loss_trackers():
            if tracker.name == "loss":
                tracker.update_state(loss)

    def result(self) -> dict[str, Any]:
        self._calls += 1
        if self._calls % sum(metric is self for metric in self._model.metrics):
            return {}  # Keras lists it for each Embedding layer, and each layer around one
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
        """Keras builds the compiled metrics during the first step, in which they start from zero."""
        loss, variables, comm = self._loss(), self._variables_of_model(), self._comm
        if not tf.executing_eagerly() and any(id(v) not in self._before for v in variables):
            # A tf.function whose first trace creates a variable traces anew for its later calls.
            with tf.control_dependencies(None):
                self._forces_retracing = tf.Variable(0.0, trainable=False)
        changes = {id(v): v.value.read_value() - self._start.get(id(v), 0) for v in variables}
        for tracker in self._loss_trackers():
            total, count = id(tracker.total), id(tracker.count)
            value = loss.to_log(changes[total] / changes[count], tracker.name == "loss")
            changes[count] = tf.where(changes[count] > 0, loss.logged_weight, 0.0)
            changes[total] = tf.math.multiply_no_nan(value, changes[count])
        shares = {"mean": 1 / comm.size, "only_first_replica": float(comm.is_first)}
        own = [
            tf.math.multiply_no_nan(  # an empty batch may have made NaN
                tf.cast(changes[id(v)], tf.float32),
                tf.sign(self._samples) * shares.get(v.aggregation, 1.0),
            )
            for v in variables
        ]
        for variable, change in zip(variables, sum_over_workers(comm, own), strict=True):
            value = self._before.get(id(variable), 0) + tf.cast(change, variable.dtype)
            self._before[id(variable)] = self._start[id(variable)] = variable.assign(value)

    def _others(self) -> list[Any]:
        return [metric for metric in self._model.metrics if not isinstance(metric, JobMetrics)]

    def _variables_of_model(self) -> list[Any]:
        return list({id(v): v for metric in self._others() for v in metric.variables}.values())

    def _loss_trackers(self) -> list[Any]:
        """The means that `compile` keeps of the loss, and of each output's."""
        of_layers = keras.Layer.metrics.fget(self._model)
        return [m for m in self._others() if type(m) is keras.metrics.Mean and m not in of_layers]
