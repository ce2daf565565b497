"""Dynamic loss scaling, which keeps float16 gradients from vanishing."""

import tensorflow as tf

from densedemo.arrays import Tensor

_FIRST = 4.0  # On a summed loss, this equals Keras's 2^15 on the mean of 8,192 samples.
_LEAST, _MOST = 2.0**-24, 2.0**24
_STEPS_BEFORE_DOUBLING = 2000


class LossScale:
    """A factor that halves when gradients overflow, and doubles if they long do not. Create it eagerly."""

    def __init__(self) -> None:
        self.factor = tf.Variable(_FIRST, trainable=False)
        self.skipped_steps = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.good_steps = tf.Variable(0, dtype=tf.int64, trainable=False)

    def state_variables(self) -> dict[str, tf.Variable]:
        """Returns its variables, under their names in a checkpoint."""
        return {
            "loss_scale/factor": self.factor,
            "loss_scale/skipped_steps": self.skipped_steps,
            "loss_scale/good_steps": self.good_steps,
        }

    def can_shrink(self) -> Tensor:
        """Returns whether a smaller factor could still cure an overflow."""
        return self.factor > _LEAST

    def adapt(self, overflowed: Tensor) -> None:
        """Adjusts the factor and the counters after a step."""
        good = tf.where(overflowed, tf.zeros_like(self.good_steps), self.good_steps + 1)
        grows = good >= _STEPS_BEFORE_DOUBLING
        change = tf.where(overflowed, 0.5, tf.where(grows, 2.0, 1.0))
        self.factor.assign(tf.minimum(self.factor * change, _MOST))
        self.good_steps.assign(tf.where(grows, tf.zeros_like(good), good))
        self.skipped_steps.assign_add(tf.cast(overflowed, tf.int64))
