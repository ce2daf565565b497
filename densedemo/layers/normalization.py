"""Layers that use the statistics of the global batch, and so do not depend on the worker count."""

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.errors import DenseDemoError
from densedemo.kernels.compiled.layers import FusedLayers
from densedemo.layers.collectives import stack_over_workers
from densedemo.layers.fusion import is_wide, twin_of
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

        self.gamma = add("gamma", "ones") if self.scale else None
        self.beta = add("beta", "zeros") if self.center else None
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
        moving = self.moving_mean, self.moving_variance
        statistics = tf.stack([_float32(each) for each in moving])
        if training and self.trainable:
            rows = x if mask is None else tf.boolean_mask(x, mask)
            rows = rows if rows.shape.rank == 2 else tf.reshape(rows, [-1, x.shape[-1]])
            by_worker = stack_over_workers(_moments(rows), tf.shape(rows)[0])
            of_batch = _pooled(by_worker)
            self._move(statistics, of_batch, tf.sign(tf.reduce_sum(by_worker[:, 0, 0])))
            statistics = of_batch
        normal = _normalized(x, statistics, *self._output_weights(), epsilon=self.epsilon)
        return tf.cast(normal, inputs.dtype)

    def _output_weights(self) -> list[Tensor]:
        """Returns the weights of `_normalized`."""
        ones = tf.ones(self.moving_mean.shape)
        return [self.gamma if self.scale else ones, self.beta if self.center else 0 * ones]

    def _move(self, moving: Tensor, of_batch: Tensor, batches: Tensor) -> None:
        """Moves the moving statistics towards a batch's. An empty one counts as 0 `batches`."""
        seen = _float32(self.moving_batches)
        share = batches * tf.maximum(1 - self.momentum, 1 / (seen + 1))
        mean, variance = tf.unstack(moving + share * (of_batch - moving))
        self.moving_mean.assign(mean)
        self.moving_variance.assign(variance)
        self.moving_batches.assign(seen + batches)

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

    def _output_weights(self) -> list[Tensor]:
        return [*super()._output_weights(), self.alpha]


def _float32(weight: keras.Variable) -> Tensor:
    return tf.cast(tf.convert_to_tensor(weight), tf.float32)


@twin_of(FusedLayers.moments, is_wide)
def _moments(rows: Tensor) -> Tensor:
    """Returns three rows: the count of a worker's rows, their mean, and their squared distances from it.

    Each worker centres its own rows first, so that no large sums cancel.
    """
    count = tf.cast(tf.shape(rows)[0], tf.float32)
    centre = tf.math.divide_no_nan(tf.reduce_sum(rows, axis=0), count)
    spread = tf.reduce_sum(tf.square(rows - centre), axis=0)
    return tf.stack([tf.fill(centre.shape, count), centre, spread])


@twin_of(FusedLayers.pool_moments)
def _pooled(by_worker: Tensor) -> Tensor:
    """Returns two rows, the mean and the variance of the global batch, given each worker's `_moments`."""
    counts, centres, spreads = tf.unstack(by_worker, axis=1)
    counts = tf.stop_gradient(counts)
    total = tf.reduce_sum(counts[:, 0])
    mean = tf.math.divide_no_nan(tf.reduce_sum(counts * centres, axis=0), total)
    squares = tf.reduce_sum(spreads + counts * tf.square(centres - mean), axis=0)
    return tf.stack([mean, tf.math.divide_no_nan(squares, total)])


@twin_of(FusedLayers.normalize, is_wide)
def _normalized(inputs: Tensor, *rest: Tensor, epsilon: float) -> Tensor:
    """Normalises by the rows of `_pooled`, gamma and beta. With an alpha after those, it gives Dice."""
    statistics, gamma, beta, *alpha = rest
    mean, variance = tf.unstack(statistics)
    normal = (inputs - mean) * (tf.math.rsqrt(variance + epsilon) * gamma) + beta
    if not alpha:
        return normal
    gate = tf.sigmoid(normal)
    return inputs * (gate + (1 - gate) * alpha[0])
