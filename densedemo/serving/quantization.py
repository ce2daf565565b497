"""The forms in which a SavedModel stores rows."""

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array
from densedemo.errors import DenseDemoError

_LEVELS = 255


def encode(values: Array, kind: str | None, table: str) -> list[Array]:
    """Returns the matrices that store these rows. With "int8", each row has its own minimum and scale."""
    if kind == "fp16":
        if (largest := np.abs(values).max(initial=0)) > np.finfo(np.float16).max:
            raise DenseDemoError(
                f"table {table!r} has values up to {largest:g}, too large for fp16. Use int8."
            )
        return [values.astype(np.float16)]
    if kind == "int8":
        lowest = values.min(axis=1, keepdims=True)
        scale = (values.max(axis=1, keepdims=True) - lowest) / np.float32(_LEVELS)
        levels = np.rint((values - lowest) / np.where(scale > 0, scale, 1))
        return [levels.clip(0, _LEVELS).astype(np.uint8), np.hstack([lowest, scale])]
    return [values]


def decode(stored: tf.Tensor, ranges: tf.Tensor | None = None) -> tf.Tensor:
    """Returns float32 rows from the matrices that `encode` gave."""
    values = tf.cast(stored, tf.float32)
    return values if ranges is None else ranges[:, :1] + ranges[:, 1:] * values
