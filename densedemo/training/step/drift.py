"""Stops a job whose processes no longer hold the same dense weights, or step at the same rates."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.errors import DivergedError
from densedemo.training.step.rates import Rates

STEPS_BETWEEN_CHECKSUMS = 16
_CURE = ". Whatever sets them, such as a callback or a load, must do the same in every process."
_RATES = checks.Problem("the workers' learning rates differ at step ", _CURE, DivergedError)
_WEIGHTS = checks.Problem("the workers' dense weights differ at step ", _CURE, DivergedError)
_CHECKSUMS = 2


def fingerprints(
    comm: Communicator,
    rates: Rates,
    weights: Sequence[keras.Variable],
    step: keras.Variable,
) -> Tensor:
    """Returns a matrix of zeros in host memory, with this worker's rates and checksums in its row."""

    def checksums() -> Tensor:
        """Returns two sums that measure relative changes, so that each weight counts alike."""
        with tf.device(comm.devices.names[0]):
            sums = tf.zeros([_CHECKSUMS])
            for weight in (tf.cast(weight, tf.float32) for weight in weights if all(weight.shape)):
                size = tf.sqrt(tf.reduce_mean(tf.square(weight))) + 1e-12
                sums += tf.stack([tf.math.log(size), tf.reduce_mean(weight) / size])
            return sums

    with comm.on_host():
        due = tf.equal(step % STEPS_BETWEEN_CHECKSUMS, 0)
        sums = tf.cond(due, checksums, lambda: tf.zeros([_CHECKSUMS]))
        # A rate of 0 gives -inf. If all workers have it, their spread is NaN, which exceeds no bound.
        own = tf.concat([tf.math.log(tf.abs(rates.all())), sums], axis=0)
        return tf.pad(own[tf.newaxis], [[comm.rank(), comm.size - 1 - comm.rank()], [0, 0]])


def check(
    comm: Communicator, summary: Tensor, shape: tf.TensorShape, step: keras.Variable
) -> checks.Check:
    """Compares the workers, given a vector that ends with the sum of their fingerprints of this shape.

    Each fingerprint measures relative changes. Hosts with different processors round differently, and
    that much is allowed.
    """
    everyone = tf.reshape(summary[-shape.num_elements() :], shape)
    rates = shape[1] - _CHECKSUMS
    spread = tf.reduce_max(everyone, axis=0) - tf.reduce_min(everyone, axis=0)
    failed = spread > [1e-5] * rates + [1e-3] * _CHECKSUMS
    with comm.on_host():
        steps = tf.fill(shape[1:], tf.cast(step, tf.int64))
    return checks.Check(failed, steps, [_RATES] * rates + [_WEIGHTS] * _CHECKSUMS)
