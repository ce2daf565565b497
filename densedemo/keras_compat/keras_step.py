"""Finds out what Keras is doing in the calling thread. No other module reads a stack frame.

Keras tells neither a layer nor an optimizer which model or batch it works for, and offers no hook. So
they are read from the frames of Keras's own functions. No frame is written, and none of a user's is read.
"""

import inspect
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf

from densedemo.arrays import Nest
from densedemo.embedding import checks
from densedemo.embedding.engine import Engine
from densedemo.keras_compat.job_step import JobStep, StockStep

_STOCK_STEPS = ("train_step", "test_step")
# Through this function, `fit` and its like call a step, also a user's own.
_STEP_RUNNER = "one_step_on_data"


@dataclass(frozen=True, eq=False)
class _DirectCall:
    """Stands for a program's own call of Keras's `train_step` or `test_step`."""

    frame: FrameType


class KerasFrames(threading.local):
    """The `KerasBridge`, with its state for each thread.

    A step must be told from the next, and must not keep its model alive. So it is filed, weakly, under
    the replica context that TensorFlow makes for each step that Keras runs. A direct call has no such
    context, so its frame is held instead, until the next question shows that the call has ended.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._steps: WeakKeyDictionary[object, JobStep] = WeakKeyDictionary()
        self._direct_call: _DirectCall | None = None

    @tf.autograph.experimental.do_not_convert
    def step(self) -> JobStep | None:
        if len(self._engine.comm.local_ranks) > 1:
            return None
        frames = _frames_of_step()
        if (call := self._identify(frames)) is None:
            return None
        model, data = frames[0].f_locals["self"], frames[0].f_locals["data"]
        tensors = [t for t in tf.nest.flatten(data, expand_composites=True) if hasattr(t, "shape")]
        if not tensors or getattr(tensors[0], "graph", None) is not checks.current_graph():
            return None
        if call not in self._steps:
            if len(list(_keras_frames(_STEP_RUNNER))) < 2:  # No other step is still running.
                self._steps.clear()
            training = _is_training(frames[-1])
            self._steps[call] = JobStep(
                self._engine, model, data, training, _stock_step, _metrics_batch
            )
        return self._steps[call]

    def step_metrics(self) -> list[keras.metrics.Metric]:
        call = self._identify(_frames_of_step())
        step = None if call is None else self._steps.get(call)
        return [step.metrics] if step and step.metrics else []

    def is_nested_in_step(self) -> bool:
        return bool(_frames_of_step()) and not self.step()

    def model_reading_data(self) -> keras.Model | None:
        owners = (f.f_locals.get("self") for f in _keras_frames("fit", "evaluate", "predict"))
        return next((owner for owner in owners if isinstance(owner, keras.Model)), None)

    def weights_being_counted(self) -> Sequence[keras.Variable] | None:
        frame = next(_keras_frames("count_params", "weight_memory_size"), None)
        if frame and frame.f_globals["__name__"].endswith(".utils.summary_utils"):
            return frame.f_locals["weights"]
        return None

    def _identify(self, frames: list[FrameType]) -> object:
        """Returns an object that stands for the running step. Outside one, it forgets those that ended."""
        if not frames:
            self._steps.clear()
            self._direct_call = None
            return None
        if frames[-1].f_code.co_name == _STEP_RUNNER:
            return tf.distribute.get_replica_context()
        if self._direct_call is None or self._direct_call.frame is not frames[-1]:
            self._direct_call = _DirectCall(frames[-1])
        return self._direct_call


def running_fits() -> Iterator[keras.callbacks.CallbackList]:
    """Yields the callback list of each `fit` that the calling code runs under, the innermost first."""
    for frame in _keras_frames("fit"):
        yield from (
            v for v in frame.f_locals.values() if isinstance(v, keras.callbacks.CallbackList)
        )


def _keras_frames(*names: str) -> Iterator[FrameType]:
    """Yields the calling thread's frames of Keras's functions with these names, the innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in names and frame.f_globals.get("__name__", "").startswith(
            "keras."
        ):
            yield frame


def _frames_of_step() -> list[FrameType]:
    """Returns the frames of Keras's own step and of its runner, where there are such, in that order."""
    frames = []
    for frame in _keras_frames(*_STOCK_STEPS, _STEP_RUNNER):
        if frame.f_code.co_name in _STOCK_STEPS:
            frames.append(frame)
        elif "step_function" in frame.f_code.co_freevars:  # `predict` has a namesake without it.
            return [*frames, frame]
    return frames


def _is_training(frame: FrameType) -> bool:
    if frame.f_code.co_name in _STOCK_STEPS:
        return frame.f_code.co_name == "train_step"
    return bool(frame.f_locals["step_function"] == frame.f_locals["self"].train_step)


def _stock_step() -> StockStep | None:
    frames = _frames_of_step()
    if not frames or frames[0].f_code.co_name not in _STOCK_STEPS:
        return None
    return StockStep(frames[0].f_locals.get("y_pred"), frames[0].f_locals.get("loss"))


def _metrics_batch(model: keras.Model) -> Nest | None:
    frame = next(_keras_frames("compute_metrics"), None)
    if frame is None or frame.f_locals["self"] is not model:
        return None
    return tuple(frame.f_locals[name] for name in ("y", "y_pred", "sample_weight"))
