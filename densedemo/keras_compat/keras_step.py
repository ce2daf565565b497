"""The call of a Keras model's `train_step` or `test_step` that is under way.

Keras tells neither a layer nor an optimizer which model or batch it works for. So they are read from
the frames of Keras's own functions, never from a user's. What is known of the step is kept in the
outermost of those frames, and ends with it.
"""

from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.errors import DenseDemoError
from densedemo.keras_compat import losses
from densedemo.keras_compat.losses import JobLoss, Terms
from densedemo.keras_compat.metrics import JobMetrics
from densedemo.layers import global_batch
from densedemo.runtime import stack
from densedemo.training.step.statistics import Statistics

_NOTE = "densedemo step"  # among the frame's locals, and no name that code can have
_STOCK_STEPS = (keras.Model.train_step.__code__, keras.Model.test_step.__code__)


def running_fits() -> Iterator[keras.callbacks.CallbackList]:
    """Yields the callback list of each `fit` that the calling code runs under, the innermost first."""
    for frame in stack.callers("fit"):
        yield from (
            v for v in frame.f_locals.values() if isinstance(v, keras.callbacks.CallbackList)
        )


class KerasStep:
    """Created by the step's first lookup.

    Attributes:
        checks: those of the lookups, if the optimizer is sure to come and raise them.
        is_weighed: whether the loss has been through `Optimizer.scale_loss`.
    """

    def __init__(self, comm: Communicator, model: keras.Model, data: Any, name: str) -> None:
        self._comm, self.model, self.training = comm, model, name == "train_step"
        self._batch = keras.utils.unpack_x_y_sample_weight(data)
        first = next(each for each in tf.nest.flatten(self._batch) if each is not None)
        shape = tf.shape(first)
        with comm.on_host():
            self.samples = tf.cast(shape[0], tf.float32)
        is_stock = _is_stock(model, name)
        updates = is_stock and self.training and bool(model.trainable_weights)
        is_ours = hasattr(getattr(model, "optimizer", None), "update_on")
        if updates and not is_ours and comm.process_count > 1:
            raise DenseDemoError(
                "a stock Keras optimizer would train another model in each process. Use "
                "densedemo.Optimizer, which takes a Keras optimizer for the dense weights as `dense`."
            )
        if updates and is_ours and isinstance(model, keras.Function | keras.Sequential):
            model.optimizer.share_weights(comm, model)  # other models may lack weights as yet
        self.checks: list[checks.Check] | None = [] if updates and is_ours else None
        self.statistics = Statistics(comm, model, late=True) if self.training else None
        self.is_weighed = False
        self.metrics: JobMetrics | None = None
        self._loss: JobLoss | None = None
        if comm.process_count > 1 and model.compiled:
            is_stock &= type(model).metrics is keras.Model.metrics
            is_stock &= _is_stock(model, "compute_metrics")
            self.metrics = JobMetrics(comm, model, self.samples, _loss_of_current_step, is_stock)

    def weigh(self, loss: tf.Tensor) -> tf.Tensor:
        """Returns what this worker must take the gradients of, given the loss that the step computed."""
        if not self._has_compiled_loss():
            losses.check_own_loss(self._comm, self.model, loss, self.micro_batches > 1)
        self.is_weighed = True
        return self.loss().to_minimise(loss, self.micro_batches)

    def loss(self) -> JobLoss:
        """Returns how this step's loss is weighed. Call it after `compute_loss`."""
        if self._loss is None:
            terms, frame = Terms(), _frame_of_stock_step()
            if frame and self._has_compiled_loss():
                outputs, accumulates = frame.f_locals["y_pred"], self.micro_batches > 1
                anew = partial(self._loss_of_global_batch, outputs)
                terms = losses.compiled_terms(
                    self._comm, self.model, self._batch, outputs, self.samples, accumulates, anew
                )
            elif frame and not self.is_weighed:
                losses.check_own_loss(self._comm, self.model, frame.f_locals["loss"], False)
            self._loss = JobLoss(self._comm, terms, self.samples)
        return self._loss

    @property
    def micro_batches(self) -> int:
        return getattr(self.model.optimizer, "micro_batches", 1) if self.training else 1

    def _has_compiled_loss(self) -> bool:
        """Whether Keras's own step is at work, with its own `compute_loss`."""
        return bool(_frame_of_stock_step()) and _is_stock(self.model, "compute_loss")

    def _loss_of_global_batch(self, outputs: Any) -> tf.Tensor:
        """The logs get it too, in place of the loss of this worker's part."""
        x, y, weights = self._batch
        whole, _ = global_batch.gather(self._comm, (y, outputs, weights), self.samples)
        assert self.metrics
        self.metrics.forget_losses()
        with global_batch.seeing_all():
            loss = self.model.compute_loss(x, *whole)
        self.metrics.log_loss(loss)
        return loss


class Bridge:
    """The `KerasBridge` that `startup` puts on the context."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def step(self) -> KerasStep | None:
        return begin(self._comm)

    def step_metrics(self) -> list[keras.metrics.Metric]:
        step = under_way()
        return [step.metrics] if step and step.metrics else []

    def model_reading_data(self) -> keras.Model | None:
        return model_reading_data()

    def weights_being_counted(self) -> list[keras.Variable] | None:
        frame = next(stack.callers("count_params", "weight_memory_size"), None)
        if not (frame and frame.f_globals.get("__name__", "").endswith(".utils.summary_utils")):
            return None
        return list(stack.arguments(frame)[0])


def begin(comm: Communicator) -> KerasStep | None:
    """The step, which is created if need be. None outside one, and in a graph nested within one."""
    if len(comm.local_ranks) > 1 or not (frames := _frames()):
        return None
    model, data = frames[0].f_locals["self"], frames[0].f_locals["data"]
    tensors = [t for t in tf.nest.flatten(data, expand_composites=True) if hasattr(t, "shape")]
    if not tensors or getattr(tensors[0], "graph", None) is not checks.current_graph():
        return None
    notes = frames[-1].f_locals
    if _NOTE not in notes:
        notes[_NOTE] = KerasStep(comm, model, data, _name_of_step(frames[-1]))
    return notes[_NOTE]


def under_way() -> KerasStep | None:
    """The step, if it has been created."""
    frames = _frames()
    return frames[-1].f_locals.get(_NOTE) if frames else None


def is_nested_in_a_step(comm: Communicator) -> bool:
    """Whether the caller is in a `tf.function` of its own, which a step of `fit` calls."""
    return bool(_frames()) and not begin(comm)


def model_reading_data() -> keras.Model | None:
    """Returns the model whose `fit`, `evaluate` or `predict` of Keras's own is under way, if any."""
    for frame in stack.callers("fit", "evaluate", "predict"):
        is_keras = frame.f_globals.get("__name__", "").startswith("keras.")
        if is_keras and isinstance(model := frame.f_locals.get("self"), keras.Model):
            return model
    return None


def _loss_of_current_step() -> JobLoss:
    step = under_way()
    assert step
    return step.loss()


def _is_stock(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is getattr(keras.Model, method)


def _frames() -> list[FrameType]:
    """The frames of Keras's own step and of its caller of any step, from the innermost outward."""
    return [
        frame
        for frame in stack.callers("train_step", "test_step", "one_step_on_data")
        if frame.f_code in _STOCK_STEPS or "step_function" in frame.f_code.co_freevars
    ]


def _frame_of_stock_step() -> FrameType | None:
    return next((frame for frame in _frames() if frame.f_code in _STOCK_STEPS), None)


def _name_of_step(frame: FrameType) -> str:
    if frame.f_code in _STOCK_STEPS:
        return frame.f_code.co_name
    called, model = frame.f_locals["step_function"], frame.f_locals["self"]
    return "train_step" if called == model.train_step else "test_step"
