"""DLRM's feature interaction. In stock ops it costs more than all of the model's lookups."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf

from densedemo.embedding.context import current_or_none
from densedemo.embedding.gradients import custom_gradient
from densedemo.errors import DenseDemoError
from densedemo.kernels.portable.kernels import PortableKernels

_stock_only = ContextVar("stock_only", default=False)


@contextmanager
def stock_ops_only() -> Iterator[None]:
    """For tracing a graph that XLA will compile, or that is exported."""
    token = _stock_only.set(True)
    try:
        yield
    finally:
        _stock_only.reset(token)


def only_stock_ops() -> bool:
    return _stock_only.get()


@keras.saving.register_keras_serializable(package="densedemo")
class PairwiseDots(keras.layers.Layer):
    """From a list of n tensors `[samples, width]` to `[samples, n (n - 1) / 2]`.

    A tensor `[samples, k, width]` counts as k of them, and may stand alone. The columns are the dot
    products of the pairs (1, 0), (2, 0), (2, 1), (3, 0) and so on. On the native and CUDA kernels it is
    one fused op, in float32.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_jit = False

    def compute_output_shape(self, shapes: Sequence[Any]) -> tuple[int | None, int]:
        shapes = shapes if isinstance(shapes[-1], Sequence | tf.TensorShape) else [shapes]
        if not all(len(shape) == 2 or (len(shape) == 3 and shape[1]) for shape in shapes):
            raise DenseDemoError(
                "PairwiseDots takes a list of [samples, width] or [samples, k, width], with k known, "
                f"not {', '.join(str(tuple(shape)) for shape in shapes)}."
            )
        count = sum(shape[1] if len(shape) == 3 else 1 for shape in shapes)
        return shapes[0][0], count * (count - 1) // 2

    @tf.autograph.experimental.do_not_convert
    def call(self, vectors: Sequence[tf.Tensor] | tf.Tensor) -> tf.Tensor:
        vectors = tf.nest.flatten(vectors)
        if any(len({vector.shape[axis] for vector in vectors} - {None}) > 1 for axis in (0, -1)):
            shapes = ", ".join(str(vector.shape) for vector in vectors)
            raise DenseDemoError(
                f"PairwiseDots takes vectors of one width and as many samples, not {shapes}."
            )
        shape = self.compute_output_shape([vector.shape for vector in vectors])
        context = None if _stock_only.get() or vectors[0].dtype != tf.float32 else current_or_none()
        kernels = (context and context.engine.dense_kernels) or PortableKernels()

        @custom_gradient
        def dots(*inputs: tf.Tensor) -> tuple[tf.Tensor, Any]:
            return kernels.pairwise_dots(inputs)

        output = dots(*vectors)
        output.set_shape(shape)
        return output
