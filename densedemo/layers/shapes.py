"""What the layers share for handling their inputs' shapes and sizes."""

from collections.abc import Iterable

import tensorflow as tf

from densedemo.arrays import Tensor

Shape = tuple[int | None, ...]


def describe_shapes(shapes: Iterable[Shape]) -> str:
    """Returns shapes as an error message lists them."""
    return ", ".join(str(tuple(shape)) for shape in shapes)


def with_rows(values: Tensor, count: Tensor) -> Tensor:
    """Cuts a tensor, or pads it with zeros, to `count` rows.

    Lists of unequal lengths fail a step on all workers together, at its end. This keeps it going until then.
    """
    missing = tf.maximum(count - tf.shape(values, count.dtype)[0], 0)
    return tf.pad(values[:count], [[0, missing]] + [[0, 0]] * (values.shape.rank - 1))
