"""The feature interactions of DLRM and DeepFM. In stock ops each costs more than all of a model's lookups."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.embedding.gradients import custom_gradient
from densedemo.errors import DenseDemoError
from densedemo.kernels.compiled.layers import FusedLayers
from densedemo.kernels.portable.kernels import PortableKernels
from densedemo.layers.fusion import compiled_kernels, is_wide, twin_of
from densedemo.layers.shapes import Shape, describe_shapes


@keras.saving.register_keras_serializable(package="densedemo")
class PairwiseDots(keras.layers.Layer):
    """Takes a list of n tensors `[samples, width]`, and gives the dot product of each pair of them.

    The output is `[samples, n (n - 1) / 2]`, for the pairs (1, 0), (2, 0), (2, 1), (3, 0) and so on. A tensor
    `[samples, k, width]` counts as k inputs, and may stand alone. On the native and CUDA kernels the layer
    is one fused op, in float32.

    Example:
        dots = densedemo.PairwiseDots()([keras.Input((16,)), keras.Input((26, 16))])
    """

    def __init__(self, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.supports_jit = False

    def compute_output_shape(self, shapes: Sequence[Shape]) -> Shape:
        if not isinstance(shapes[-1], Sequence | tf.TensorShape):  # It is a lone tensor's shape.
            return self.compute_output_shape([tf.TensorShape(shapes).as_list()])
        counts = [
            1 if len(shape) == 2 else shape[1] or 0 for shape in shapes if len(shape) in (2, 3)
        ]
        if len(counts) < len(shapes) or 0 in counts:
            raise DenseDemoError(
                "PairwiseDots takes a list of [samples, width] or [samples, k, width], with k known, "
                f"not {describe_shapes(shapes)}."
            )
        count = sum(counts)
        return shapes[0][0], count * (count - 1) // 2

    @tf.autograph.experimental.do_not_convert
    def call(self, vectors: Sequence[Tensor] | Tensor) -> Tensor:
        vectors = tf.nest.flatten(vectors)
        samples = {vector.shape[0] for vector in vectors} - {None}
        widths = {vector.shape[-1] for vector in vectors} - {None}
        if len(samples) > 1 or len(widths) > 1:
            shapes = ", ".join(str(vector.shape) for vector in vectors)
            raise DenseDemoError(
                f"PairwiseDots takes vectors of one width and as many samples, not {shapes}."
            )
        shape = self.compute_output_shape([vector.shape for vector in vectors])
        fused = compiled_kernels() if vectors[0].dtype == tf.float32 else None
        kernels = fused or PortableKernels()

        @custom_gradient
        def dots(*inputs: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
            return kernels.pairwise_dots(inputs)

        output = dots(*vectors)
        output.set_shape(shape)
        return output


@keras.saving.register_keras_serializable(package="densedemo")
class FactorizationMachine(keras.layers.Layer):
    """Takes `[samples, n, width]`, and gives the sum of the dot products of all pairs, as `[samples, 1]`.

    Example:
        logit = densedemo.FactorizationMachine()(keras.Input((26, 16)))
    """

    def compute_output_shape(self, shape: Shape) -> Shape:
        if len(shape) != 3 or not isinstance(shape[1], int) or not shape[1]:
            raise DenseDemoError(
                "FactorizationMachine takes one tensor [samples, n, width], with n known, "
                f"not {tuple(shape)}."
            )
        return shape[0], 1

    @tf.autograph.experimental.do_not_convert
    def call(self, vectors: Tensor) -> Tensor:
        self.compute_output_shape(keras.tree.map_structure(lambda each: each.shape, vectors))
        return _sum_of_pairs(vectors)


@twin_of(FusedLayers.factorization, is_wide)
def _sum_of_pairs(vectors: Tensor) -> Tensor:
    twice = tf.square(tf.reduce_sum(vectors, axis=1)) - tf.reduce_sum(tf.square(vectors), axis=1)
    return tf.reduce_sum(twice, axis=1, keepdims=True) / 2
