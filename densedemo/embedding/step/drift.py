"""Stops a job whose processes no longer hold the same dense weights, or step at the same rates."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.errors import DivergedError

STEPS_BETWEEN_CHECKSUMS = 16
_CURE = ". Whatever sets them, such as a callback or a load, must do the same in every process."
_PROBLEMS = [
    checks.Problem("the workers' learning rates differ at step ", _CURE, DivergedError),
    checks.Problem("the workers' dense weights differ at step ", _CURE, DivergedError),
]


def fingerprints(
    comm: Communicator, rates: Sequence[tf.Tensor], weights: Sequence[Any], step: tf.Tensor
) -> tf.Tensor:
    """A matrix with this worker's row filled in. Summed over the workers, it is for `check`."""

    def checksums() -> tf.Tensor:
        """Each weight counts alike, however small. Both terms measure a relative change."""
        sums = tf.zeros([2])
        for weight in (tf.cast(weight, tf.float32) for weight in weights if all(weight.shape)):
            size = tf.sqrt(tf.reduce_mean(tf.square(weight))) + 1e-12
            sums += tf.stack([tf.math.log(size), tf.reduce_mean(weight) / size])
        return sums

    due = tf.equal(step % STEPS_BETWEEN_CHECKSUMS, 0)
    own = tf.concat([rates, tf.cond(due, checksums, lambda: tf.zeros([2]))], axis=0)
    return tf.pad(own[tf.newaxis], [[comm.rank(), comm.size - 1 - comm.rank()], [0, 0]])


def check(everyone: tf.Tensor, step: tf.Tensor) -> None:
    """Hosts with different processors round differently, and that much is allowed."""
    first = tf.abs(everyone[0])
    excess = tf.reduce_max(everyone, axis=0) - tf.reduce_min(everyone, axis=0) - 1e-5 * first
    failed = tf.stack([tf.reduce_any(excess[:-2] > 0), tf.reduce_any(excess[-2:] > 1e-3)])
    checks.report(failed, _PROBLEMS, tf.fill([2], tf.cast(step, tf.int64)))
