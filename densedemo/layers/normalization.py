"""Layers that use the statistics of the global batch, and so do not depend on the worker count."""

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.errors import DenseDemoError
from densedemo.layers.collectives import stack_over_workers
from densedemo.layers.shapes import Shape


@keras.saving.register_keras_serializable(package="densedemo")
class SyncBatchNormalization(keras.layers.Layer):
    """Batch normalisation of the last axis, by the mean and variance over all workers' samples.

    The arguments are those of Keras's layer. Masked positions count for nothing. The moving statistics
    begin as the plain mean of the batches so far, so they are right from the first step.

    Example:
        hidden = densedemo.SyncBatchNormalization()(keras.layers.Dense(200)(keras.Input((90,))))
    """

    def __init__(
        self,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.momentum = momentum
        self.epsilon = epsilon
        self.center = center
        self.scale = scale
        self.supports_masking = True
        self.supports_jit = False

    def build(self, shape: Shape) -> None:
        if len(shape) < 2 or not shape[-1]:
            raise DenseDemoError(f"layer {self.name!r} takes [samples, ..., width], not {shape}.")

        def add(
            name: str, start: str, trainable: bool = True, size: Shape = shape[-1:]
        ) -> keras.Variable:
            return self.add_weight(size, start, trainable=trainable, autocast=False, name=name)

        self.gamma = add("gamma", "ones") if self.scale else 1.0
        self.beta = add("beta", "zeros") if self.center else 0.0
        self.moving_mean = add("moving_mean", "zeros", trainable=False)
        self.moving_variance = add("moving_variance", "ones", trainable=False)
        self.moving_batches = add("moving_batches", "zeros", trainable=False, size=())

    def compute_output_shape(self, shape: Shape) -> Shape:
        return shape

    @tf.autograph.experimental.do_not_convert
    def call(
        self, inputs: Tensor, training: bool | None = None, mask: Tensor | None = None
    ) -> Tensor:
        x = tf.cast(inputs, tf.float32)
        mean, variance = map(tf.convert_to_tensor, (self.moving_mean, self.moving_variance))
        if training and self.trainable:
            rows = tf.reshape(x if mask is None else tf.boolean_mask(x, mask), [-1, x.shape[-1]])
            count, batch_mean, batch_variance = _moments(rows)
            seen = tf.convert_to_tensor(self.moving_batches)
            share = tf.sign(count) * tf.maximum(1 - self.momentum, 1 / (seen + 1))
            self.moving_mean.assign(mean + share * (batch_mean - mean))
            self.moving_variance.assign(variance + share * (batch_variance - variance))
            self.moving_batches.assign(seen + tf.sign(count))
            mean, variance = batch_mean, batch_variance
        factor = tf.math.rsqrt(variance + self.epsilon) * self.gamma
        return tf.cast((x - mean) * factor + self.beta, inputs.dtype)

    def get_config(self) -> dict[str, object]:
        names = ("momentum", "epsilon", "center", "scale")
        return super().get_config() | {name: getattr(self, name) for name in names}


@keras.saving.register_keras_serializable(package="densedemo")
class Dice(SyncBatchNormalization):
    """DIN's activation: a PReLU whose bend follows the mean of its input over the global batch.

    Example:
        hidden = densedemo.Dice()(keras.layers.Dense(200)(keras.Input((90,))))
    """

    def __init__(self, momentum: float = 0.99, epsilon: float = 1e-8, **kwargs: object) -> None:
        # A stored config has these two, as every SyncBatchNormalization's does.
        kwargs.pop("center", None)
        kwargs.pop("scale", None)
        super().__init__(momentum, epsilon, center=False, scale=False, **kwargs)

    def build(self, shape: Shape) -> None:
        super().build(shape)
        self.alpha = self.add_weight(shape[-1:], "zeros", name="alpha")

    @tf.autograph.experimental.do_not_convert
    def call(
        self, inputs: Tensor, training: bool | None = None, mask: Tensor | None = None
    ) -> Tensor:
        gate = tf.sigmoid(super().call(inputs, training, mask))
        return inputs * (gate + (1 - gate) * tf.cast(self.alpha, inputs.dtype))


def _moments(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the count, mean and variance of all workers' rows.

    Each worker centres its own rows first, so that no large sums cancel.
    """
    count = tf.cast(tf.shape(rows)[0], tf.float32)
    centre = tf.math.divide_no_nan(tf.reduce_sum(rows, axis=0), count)
    spread = tf.reduce_sum(tf.square(rows - centre), axis=0)
    parts = stack_over_workers(tf.stack([tf.fill(centre.shape, count), centre, spread]), count)
    counts, centres, spreads = tf.unstack(parts, axis=1)
    total = tf.reduce_sum(counts[:, 0])
    mean = tf.math.divide_no_nan(tf.reduce_sum(counts * centres, axis=0), total)
    squares = tf.reduce_sum(spreads + counts * tf.square(centres - mean), axis=0)
    return tf.stop_gradient(total), mean, tf.math.divide_no_nan(squares, total)
