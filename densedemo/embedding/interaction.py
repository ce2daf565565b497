"""DLRM's feature interaction. In stock ops it costs more than all of the model's lookups."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from densedemo.embedding import engine

_stock_only = ContextVar("stock_only", default=False)


@contextmanager
def stock_ops_only() -> Iterator[None]:
    """For tracing a graph that XLA will compile, or that is exported."""
    token = _stock_only.set(True)
    try:
        yield
    finally:
        _stock_only.reset(token)


@keras.saving.register_keras_serializable(package="densedemo")
class PairwiseDots(keras.layers.Layer):
    """From a list of n tensors `[samples, width]` to `[samples, n (n - 1) / 2]`.

    The columns are the dot products of the pairs (1, 0), (2, 0), (2, 1), (3, 0) and so on.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_jit = False

    def compute_output_shape(self, shapes: Sequence[Any]) -> tuple[int | None, int]:
        return shapes[0][0], len(shapes) * (len(shapes) - 1) // 2

    @tf.autograph.experimental.do_not_convert
    def call(self, vectors: Sequence[tf.Tensor]) -> tf.Tensor:
        native = engine.is_active() and not _stock_only.get() and engine.active_engine().native_ops
        fused = native and vectors[0].dtype == tf.float32
        dots = _native_dots(native, vectors) if fused else _portable_dots(vectors)
        dots.set_shape(self.compute_output_shape([vector.shape for vector in vectors]))
        return dots


def _native_dots(ops: Any, vectors: Sequence[tf.Tensor]) -> tf.Tensor:
    @tf.custom_gradient
    def dots(*inputs: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            gradients = ops.dense_demo_pair_dots_grad(list(inputs), upstream)
            for gradient, vector in zip(gradients, inputs, strict=True):
                gradient.set_shape(vector.shape)
            return gradients

        return ops.dense_demo_pair_dots(list(inputs)), backward

    return dots(*vectors)


def _portable_dots(vectors: Sequence[tf.Tensor]) -> tf.Tensor:
    """The gradient is one product with a symmetric matrix; TensorFlow's own takes two and transposes."""
    count = len(vectors)
    rows, columns = np.tril_indices(count, -1)
    pair_at = np.full((count, count), len(rows))  # the diagonal reads a column of zeros
    pair_at[rows, columns] = pair_at[columns, rows] = np.arange(len(rows))

    @tf.custom_gradient
    def dots(stacked: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def backward(upstream: tf.Tensor) -> tf.Tensor:
            return tf.gather(tf.pad(upstream, [[0, 0], [0, 1]]), pair_at, axis=1) @ stacked

        products = tf.reshape(tf.matmul(stacked, stacked, transpose_b=True), [-1, count * count])
        return tf.gather(products, rows * count + columns, axis=1), backward

    return dots(tf.reshape(tf.concat(list(vectors), axis=1), [-1, count, vectors[0].shape[1]]))
