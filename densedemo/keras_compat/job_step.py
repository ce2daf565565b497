"""Turns one call of a model's `train_step` or `test_step` into a step of the whole job."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import keras
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.embedding import checks
from densedemo.embedding.engine import Engine
from densedemo.embedding.keras_bridge import deferring_checks
from densedemo.errors import DenseDemoError
from densedemo.keras_compat import losses
from densedemo.keras_compat.losses import JobLoss, Terms
from densedemo.keras_compat.metrics import JobMetrics, are_sums_over_samples
from densedemo.layers import global_batch
from densedemo.runtime.scopes import outside_scopes
from densedemo.training.optimizer import Optimizer
from densedemo.training.step.external_tape import finish_step
from densedemo.training.step.gradients import TapeGradients
from densedemo.training.step.statistics import Statistics
from densedemo.training.unknown_labels import check_compiled_metrics
from densedemo.training.weight_sharing import share_first_weights


@dataclass(frozen=True)
class StockStep:
    """What Keras's own `train_step` or `test_step` has computed so far."""

    outputs: Nest
    loss: Tensor | None


class JobStep:
    """A `KerasStep`. The step's first lookup creates it.

    Args:
        data: the step's batch.
        stock_step: returns the state of Keras's own step, or None if that is not running.
        metrics_batch: returns the labels, outputs and sample weights with which Keras's own
            `compute_metrics` is running for a model, or None if it is not.

    Attributes:
        metrics: what sums the model's metrics over the processes, if there are several.
    """

    def __init__(
        self,
        engine: Engine,
        model: keras.Model,
        data: Nest,
        training: bool,
        stock_step: Callable[[], StockStep | None],
        metrics_batch: Callable[[keras.Model], Nest | None],
    ) -> None:
        self._engine = engine
        self._comm = comm = engine.comm
        self._model = model
        self._batch = keras.utils.unpack_x_y_sample_weight(data)
        self._stock_step = stock_step
        self._metrics_batch = metrics_batch
        self._is_weighed = False  # Whether the loss has been through `Optimizer.scale_loss`.
        self._loss: JobLoss | None = None
        shape = tf.shape(next(t for t in tf.nest.flatten(self._batch) if t is not None))
        with comm.on_host():
            self.samples = tf.cast(shape[0], tf.float32)

        check_compiled_metrics(model)
        optimizer = getattr(model, "optimizer", None)
        self.micro_batches = getattr(optimizer, "micro_batches", 1) if training else 1
        self.checks: list[checks.Check] | None = None
        is_stock = _is_stock(model, "train_step" if training else "test_step")
        if is_stock and training and model.trainable_weights:
            self._expect_update_by(optimizer)
        self._statistics = Statistics(comm, model, late=True) if training else None

        self.metrics: JobMetrics | None = None
        if comm.process_count > 1 and model.compiled:
            is_stock &= type(model).metrics is keras.Model.metrics
            is_stock &= _is_stock(model, "compute_metrics")
            step = weakref.proxy(self)  # The metrics must end with the step, and so need no cycle.
            self.metrics = JobMetrics(
                comm,
                model,
                self.samples,
                lambda: step.loss(),
                lambda: step.batch_for_metrics(),
                is_stock,
            )

    def weigh(self, loss: Tensor) -> Tensor:
        if not self._model.compiled:
            return loss
        if not self._has_compiled_loss():
            losses.check_own_loss(self._comm, self._model, loss, self.micro_batches > 1)
        self._is_weighed = True
        return self.loss().to_minimise(loss, self.micro_batches)

    def apply(
        self,
        optimizer: Optimizer,
        gradients: Sequence[Tensor | None],
        variables: Sequence[keras.Variable],
    ) -> None:
        taped = TapeGradients.of(self._engine, gradients, variables)
        weight = self._weight_of_batch(optimizer)
        self._share_weights(optimizer)
        update = optimizer.update_on(self._engine)
        guards = finish_step(
            update, taped, weight, self._statistics, self.samples, self.checks or ()
        )
        self.checks = None  # Later ones must raise by themselves.
        if self.metrics:
            self.metrics.guards += guards

    def loss(self) -> JobLoss:
        """Returns how this step's loss is weighed among the workers. Call it after `compute_loss`."""
        if self._loss is None:
            with deferring_checks(self):
                self._loss = JobLoss(self._comm, self._terms_of_loss(), self.samples)
        return self._loss

    def batch_for_metrics(self) -> Nest | None:
        """Returns all workers' labels, outputs and weights, if the compiled metrics need them."""
        if (batch := self._metrics_batch(self._model)) is None:
            return None
        labels, outputs, _ = batch
        if are_sums_over_samples(self._model, labels, outputs):
            return None
        return global_batch.gather(self._comm, batch, self.samples)[0]

    def _expect_update_by(self, optimizer: keras.optimizers.Optimizer | None) -> None:
        """Prepares for Keras's own `train_step`, which is sure to call this optimizer."""
        if isinstance(optimizer, Optimizer):
            self.checks = []
            if isinstance(self._model, keras.Function | keras.Sequential):
                self._share_weights(optimizer)  # Other models may still lack some weights.
        elif self._comm.process_count > 1:
            raise DenseDemoError(
                "a stock Keras optimizer would train another model in each process. Use "
                "densedemo.Optimizer, which takes a Keras optimizer for the dense weights as `dense`."
            )

    def _share_weights(self, optimizer: Optimizer) -> None:
        """Gives every process the first one's weights, in an optimizer's first step."""
        if not optimizer.has_shared_weights:
            # Run eagerly, the forward pass may have changed the moving statistics by now.
            statistics = not tf.executing_eagerly()
            outside_scopes(lambda: share_first_weights(self._comm, self._model, statistics))
            optimizer.has_shared_weights = True

    def _weight_of_batch(self, optimizer: Optimizer) -> Tensor:
        """Returns what this worker's gradients count for in the mean, which is usually its samples."""
        is_joined = self._comm.size > 1 or optimizer.micro_batches > 1
        if not (is_joined and self._model.compiled):
            return self.samples
        if self._comm.size > 1 and not self._is_weighed:
            raise DenseDemoError(
                "on several workers, a train_step of your own must take the gradients of "
                "self.optimizer.scale_loss(loss), with a loss of the global batch, such as "
                "self.compute_loss(x, *densedemo.all_gather((y, y_pred, sample_weight)))."
            )
        return self.loss().weight

    def _terms_of_loss(self) -> Terms:
        """Returns the terms of the compiled loss. Any other must be the same on every worker."""
        comm, model = self._comm, self._model
        if not (stock := self._stock_step()):
            return Terms()
        if self._has_compiled_loss():
            accumulates = self.micro_batches > 1
            on_global_batch = partial(self._loss_of_global_batch, stock.outputs)
            return losses.compiled_terms(
                comm, model, self._batch, stock.outputs, self.samples, accumulates, on_global_batch
            )
        if not self._is_weighed:
            losses.check_own_loss(comm, model, stock.loss, accumulates=False)
        return Terms()

    def _has_compiled_loss(self) -> bool:
        """Returns whether Keras's own step is at work, with its own `compute_loss`."""
        return self._stock_step() is not None and _is_stock(self._model, "compute_loss")

    def _loss_of_global_batch(self, outputs: Nest) -> Tensor:
        """Returns the loss of all workers' samples, and logs it in place of that of this worker's."""
        x, y, weights = self._batch
        whole, _ = global_batch.gather(self._comm, (y, outputs, weights), self.samples)
        assert self.metrics
        self.metrics.forget_losses()
        with global_batch.seeing_all():
            loss = self._model.compute_loss(x, *whole)
        self.metrics.log_loss(loss)
        return loss


def _is_stock(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is getattr(keras.Model, method)
