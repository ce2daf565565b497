"""Dropout whose masks do not depend on how a batch is divided among workers."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.errors import DenseDemoError
from densedemo.kernels.compiled.layers import FusedLayers
from densedemo.layers import draws
from densedemo.layers.fusion import is_wide, twin_of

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

    def draw(self, shape: Sequence[Tensor | int]) -> Tensor:
        """Returns new seeds for `dropped`. The shape's first axis counts this worker's rows of the batch."""
        return draws.for_batch(draws.next_bits(self.seed_generator), shape)

    def _drop(self, values: Tensor) -> Tensor:
        if values.shape.rank == 1:
            return self._drop(values[:, tf.newaxis])[:, 0]
        return dropped(values, seeds=self.draw(tf.unstack(tf.shape(values))[:-1]), rate=self.rate)

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {"rate": self.rate, "seed": self.seed}


@twin_of(FusedLayers.dropout, is_wide)
def dropped(values: Tensor, *, seeds: Tensor, rate: float) -> Tensor:
    """Returns the values after dropout, given a seed for each row."""
    bits = draws.column_bits(seeds, tf.shape(values)[-1])
    highest = tf.cast(tf.bitwise.right_shift(bits, tf.constant(32 - _BITS, tf.uint32)), tf.float32)
    is_kept = highest >= int(np.float32(rate) * 2**_BITS)
    return tf.where(is_kept, values / (1 - rate), tf.zeros([], values.dtype))
