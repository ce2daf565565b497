"""The learning-rate schedule of the runners."""

import math
from dataclasses import asdict, dataclass

import keras
import tensorflow as tf

from densedemo.arrays import Tensor

_POWERS = {"constant": 0, "linear": 1, "quadratic": 2}


@keras.saving.register_keras_serializable(package="densedemo")
@dataclass(eq=False)
class WarmUpAndDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Rises in a line to `rate` over `warmup_steps`, then falls to 0 over `decay_steps`.

    Attributes:
        shape: that of the fall: "constant" for none, "linear", "quadratic" or "cosine".
        start: the optimizer's count of updates at which the schedule begins.
        batches: the steps that make one update, under gradient accumulation.
    """

    rate: float
    shape: str
    warmup_steps: int
    decay_steps: int
    start: int = 0
    batches: int = 1

    def __call__(self, step: Tensor | int) -> Tensor:
        steps = tf.cast((tf.cast(step, tf.int64) - self.start) * self.batches, tf.float32)
        rise = tf.minimum((steps + 1) / max(self.warmup_steps, 1), 1.0)
        done = tf.clip_by_value((steps - self.warmup_steps) / max(self.decay_steps, 1), 0.0, 1.0)
        if self.shape == "cosine":
            return self.rate * rise * (1 + tf.cos(math.pi * done)) / 2
        return self.rate * rise * (1 - done) ** _POWERS[self.shape]

    def get_config(self) -> dict[str, object]:
        return asdict(self)
