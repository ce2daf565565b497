"""Keras's dense layer, as one fused op on a CPU."""

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.kernels.compiled.layers import ACTIVATIONS, FusedLayers
from densedemo.layers.fusion import fused_layers, twin_of
from densedemo.runtime.host import onednn

_FEWEST_INPUTS = 8  # With fewer, copying the rows into blocks costs more than the product.


@keras.saving.register_keras_serializable(package="densedemo")
class Dense(keras.layers.Dense):
    """Keras's `Dense`, with the same arguments and weights. On the native kernels it is fused.

    There the product, the bias and an activation of "relu" or "tanh" are one op, and so are
    their gradients. Everywhere else, and in an export, it is Keras's own layer.

    Example:
        hidden = densedemo.Dense(200, "relu")(keras.Input((90,)))
    """

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if not self._can_fuse(inputs):
            return super().call(inputs, training)
        name = next((n for n in ACTIVATIONS if self.activation is keras.activations.get(n)), None)
        is_matrix = inputs.shape.rank == 2
        kernel = self.kernel  # With LoRA, each read computes a product.
        rows = inputs if is_matrix else tf.reshape(inputs, [-1, kernel.shape[0]])
        weights = [kernel] if self.bias is None else [kernel, self.bias]
        outputs = dense(rows, *weights, activation=name or "linear")
        if not is_matrix:
            outputs = tf.reshape(outputs, tf.concat([tf.shape(inputs)[:-1], [self.units]], 0))
            outputs.set_shape([*inputs.shape[:-1], self.units])
        return outputs if name else self.activation(outputs)

    def quantize(self, mode: str | None = None, type_check: bool = True, **kwargs: object) -> None:
        """Quantizes the layer as Keras does, which would pass over any class but its own."""
        super().quantize(mode, type_check and type(self) is not Dense, **kwargs)

    def _can_fuse(self, inputs: Tensor) -> bool:
        is_plain = isinstance(inputs, tf.Tensor) and inputs.dtype == self.compute_dtype
        if not (is_plain and inputs.shape.rank and fused_layers(inputs.dtype)):
            return False
        # The op computes in float32, which a CPU with bfloat16 instructions can beat.
        return inputs.dtype != tf.bfloat16 or not onednn.has_bfloat16()


@twin_of(FusedLayers.dense, lambda rows, kernel, *_: kernel.shape[0] >= _FEWEST_INPUTS)
def dense(rows: Tensor, kernel: Tensor, *bias: Tensor, activation: str) -> Tensor:
    """Returns `activation(rows @ kernel + bias)`, for rows whose number may change in each step.

    The added axis keeps TensorFlow from fusing its ops, for which oneDNN holds memory by shape.
    """
    sums = tf.matmul(rows, kernel)
    if bias:
        sums = tf.squeeze(tf.expand_dims(sums, 1) + bias[0], 1)
    return keras.activations.get(activation)(sums)
