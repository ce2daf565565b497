"""Stand-ins for two ops that have no GPU kernel for int64, and would drag keys to the host."""

from typing import Any

import tensorflow as tf


def split(values: tf.Tensor, sizes: Any, num: int, axis: int = 0) -> list[tf.Tensor]:
    if values.dtype != tf.int64:
        return tf.split(values, sizes, axis, num)
    pieces = tf.split(tf.bitcast(values, tf.float64), sizes, axis, num)  # only copies bits
    return [tf.bitcast(piece, tf.int64) for piece in pieces]


def reduce_min(values: tf.Tensor, axis: int | None = None) -> tf.Tensor:
    return tf.bitwise.invert(tf.reduce_max(tf.bitwise.invert(values), axis))
