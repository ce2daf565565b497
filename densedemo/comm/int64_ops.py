"""Replacements for two ops that have no GPU kernel for int64, and would drag keys to the host."""

from collections.abc import Sequence

import tensorflow as tf

from densedemo.arrays import Tensor


def split(values: Tensor, sizes: Tensor | Sequence[int], num: int, axis: int = 0) -> list[Tensor]:
    """Returns what `tf.split` does."""
    if values.dtype != tf.int64:
        return tf.split(values, sizes, axis, num)
    pieces = tf.split(tf.bitcast(values, tf.float64), sizes, axis, num)  # This only copies bits.
    return [tf.bitcast(piece, tf.int64) for piece in pieces]


def reduce_min(values: Tensor, axis: int | None = None) -> Tensor:
    """Returns what `tf.reduce_min` does."""
    return tf.bitwise.invert(tf.reduce_max(tf.bitwise.invert(values), axis))
