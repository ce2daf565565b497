"""Dropout whose masks do not depend on how a batch is divided among workers."""

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.errors import DenseDemoError
from densedemo.hashing import GOLDEN, signed
from densedemo.kernels.portable.shard import mix
from densedemo.layers.collectives import first_row

_BITS = 24  # of each random number


@keras.saving.register_keras_serializable(package="densedemo")
class Dropout(keras.layers.Layer):
    """In training, sets a share `rate` of its inputs to zero, and scales up the rest.

    The mask follows the seed, the step and each sample's place in the global batch, so any worker count gives
    one answer. Inputs are dense or ragged. By default the seed follows that of `densedemo.init`.

    Example:
        hidden = densedemo.Dropout(0.2)(keras.layers.Dense(64)(keras.Input((90,))))
    """

    draws_for_global_batch = True  # All workers keep the same seed for it; see seeds.py.

    def __init__(self, rate: float, seed: int | None = None, **kwargs: object) -> None:
        if not 0 <= rate < 1:
            raise DenseDemoError(f"a dropout rate must lie in [0, 1), not {rate}.")
        super().__init__(**kwargs)
        self.rate = rate
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.supports_masking = True
        self.supports_jit = False
        self.built = True

    def compute_output_spec(
        self, inputs: keras.KerasTensor, training: bool | None = None
    ) -> keras.KerasTensor:
        kind = {"ragged": True} if getattr(inputs, "ragged", False) else {}
        return keras.KerasTensor(inputs.shape, inputs.dtype, **kind)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if not (training and self.rate):
            return inputs
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(self._drop(inputs.flat_values))
        return self._drop(inputs)

    def _drop(self, values: Tensor) -> Tensor:
        """Applies a new mask, which is a hash of each value's indices.

        Each axis is hashed by itself, so padding a sequence further changes no earlier position's mask.
        """
        seed, draw = tf.unstack(tf.cast(self.seed_generator.next(), tf.int64))
        indices = [tf.range(size) for size in tf.unstack(tf.shape(values, tf.int64))]
        indices[0] += first_row(tf.shape(values)[0])
        bits = mix(seed * 2**32 + draw)
        for along_axis in indices:
            bits = mix(bits[..., tf.newaxis] + (along_axis + 1) * signed(GOLDEN))
        is_kept = tf.bitwise.bitwise_and(bits, 2**_BITS - 1) >= round(self.rate * 2**_BITS)
        return tf.where(is_kept, values / (1 - self.rate), tf.zeros_like(values))

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {"rate": self.rate, "seed": self.seed}
