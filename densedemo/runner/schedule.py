"""The runners' learning-rate schedules."""

import math
from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="densedemo")
class WarmUpAndDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Rises in a line to `rate` over `warmup_steps`, then falls to 0 over `decay_steps`.

    It begins when the optimizer has counted `start` updates, each of which takes `batches` steps.
    """

    def __init__(
        self,
        rate: float,
        shape: str,
        warmup_steps: int,
        decay_steps: int,
        start: int = 0,
        batches: int = 1,
    ) -> None:
        self.rate, self.shape, self.start, self.batches = rate, shape, start, batches
        self.warmup_steps, self.decay_steps = warmup_steps, decay_steps

    def __call__(self, step: Any) -> tf.Tensor:
        step = tf.cast((tf.cast(step, tf.int64) - self.start) * self.batches, tf.float32)
        rise = tf.minimum((step + 1) / max(self.warmup_steps, 1), 1.0)
        done = tf.clip_by_value((step - self.warmup_steps) / max(self.decay_steps, 1), 0.0, 1.0)
        if self.shape == "cosine":
            return self.rate * rise * (1 + tf.cos(math.pi * done)) / 2
        power = {"constant": 0, "linear": 1, "quadratic": 2}[self.shape]
        return self.rate * rise * (1 - done) ** power

    def get_config(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in ("rate", "shape", "warmup_steps", "decay_steps", "start", "batches")
        }
