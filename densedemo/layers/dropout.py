"""Dropout whose masks do not depend on how a batch is divided among workers."""

from typing import Any

import keras
import tensorflow as tf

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

    draws_for_global_batch = True

    def __init__(self, rate: float, seed: int | None = None, **kwargs: Any) -> None:
        if not 0 <= rate < 1:
            raise DenseDemoError(f"a dropout rate must lie in [0, 1), not {rate}.")
        super().__init__(**kwargs)
        self.rate, self.seed = rate, seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.supports_masking, self.supports_jit, self.built = True, False, True

    def compute_output_spec(self, inputs: Any, training: Any = None) -> Any:
        kind = {"ragged": True} if getattr(inputs, "ragged", False) else {}
        return keras.KerasTensor(inputs.shape, inputs.dtype, **kind)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if not (training and self.rate):
            return inputs
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(self._dropped(inputs.flat_values))
        return self._dropped(inputs)

    def _dropped(self, values: tf.Tensor) -> tf.Tensor:
        """Each axis is hashed by itself, so padding a sequence further changes no earlier position's mask."""
        seed, draw = tf.unstack(tf.cast(self.seed_generator.next(), tf.int64))
        places = [tf.range(size) for size in tf.unstack(tf.shape(values, tf.int64))]
        places[0] += first_row(tf.shape(values)[0])
        bits = mix(seed * 2**32 + draw)
        for along_axis in places:
            bits = mix(bits[..., tf.newaxis] + (along_axis + 1) * signed(GOLDEN))
        is_kept = tf.bitwise.bitwise_and(bits, 2**_BITS - 1) >= round(self.rate * 2**_BITS)
        return tf.where(is_kept, values / (1 - self.rate), tf.zeros_like(values))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"rate": self.rate, "seed": self.seed}
