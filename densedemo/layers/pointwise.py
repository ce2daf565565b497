"""Functions of each row by itself, which are one op each on the native kernels."""

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.kernels.compiled.layers import FusedLayers
from densedemo.layers.fusion import is_wide, twin_of


@twin_of(FusedLayers.silu, is_wide)
def silu(rows: Tensor) -> Tensor:
    return rows * tf.sigmoid(rows)


def standardized(rows: Tensor) -> Tensor:
    """Returns rows with a mean of 0 and a variance of 1. It is layer normalisation without weights."""
    return _normalized(rows, centres=True)


def unit_length(rows: Tensor) -> Tensor:
    """Returns rows of length 1. A row of zeros stays one."""
    return _normalized(rows, centres=False)


@twin_of(FusedLayers.normalize_rows, is_wide)
def _normalized(rows: Tensor, *, centres: bool) -> Tensor:
    exact = tf.cast(rows, tf.float32) if rows.dtype.size < 4 else rows
    share = 1 / rows.shape[-1] if centres else 1
    if centres:  # The gradient of `reduce_mean` would make the host wait for a GPU.
        exact -= share * tf.reduce_sum(exact, axis=-1, keepdims=True)
    squares = share * tf.reduce_sum(tf.square(exact), axis=-1, keepdims=True)
    return tf.cast(exact * tf.math.rsqrt(squares + (1e-6 if centres else 1e-12)), rows.dtype)
