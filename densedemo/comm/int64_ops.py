"""Replacements for two ops that have no GPU kernel for int64, and would drag keys to the host."""

from collections.abc import Sequence

import tensorflow as tf


def split(
    values: tf.Tensor, sizes: tf.Tensor | Sequence[int], num: int, axis: int = 0
) -> list[tf.Tensor]:
    """Returns what `tf.split` does."""
    if values.dtype != tf.int64:
        return tf.split(values, sizes, axis, num)
    pieces = tf.split(tf.bitcast(values, tf.float64), sizes, axis, num)  # This only copies bits.
    return [tf.bitcast(piece, tf.int64) for piece in pieces]


def reduce_min(values: tf.Tensor, axis: int | None = None) -> tf.Tensor:
    """Returns what `tf.reduce_min` does."""
    return tf.bitwise.invert(tf.reduce_max(tf.bitwise.invert(values), axis))
