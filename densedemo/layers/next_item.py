"""DIEN's auxiliary task: telling each next item of a history from a sampled one."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from densedemo.embedding.lookup.sequences import PER_ITEM
from densedemo.embedding.placeholder import current_placeholder
from densedemo.hashing import GOLDEN, MIX_1, signed
from densedemo.layers.collectives import all_gather, global_mean
from densedemo.layers.sequences import SequenceLayer, affine, sum_by_sample


@keras.saving.register_keras_serializable(package="densedemo")
class SampledItems(SequenceLayer):
    """From a list of ragged keys that belong together, item by item, to as many drawn from the global batch.

    The draw is a hash of the batch, so neither the worker count nor a resume changes it. Outside
    training the keys stay as they are.
    """

    def compute_output_spec(self, lists: Sequence[Any], training: Any = None) -> list[Any]:
        return [keras.KerasTensor(each.shape, each.dtype, ragged=True) for each in lists]

    @tf.autograph.experimental.do_not_convert
    def call(self, lists: Sequence[tf.RaggedTensor], training: bool | None = None) -> list[Any]:
        if not training or current_placeholder():
            return [each.with_values(tf.identity(each.values)) for each in lists]
        count = tf.size(lists[0].values, tf.int64)
        sizes = [tf.size(each.values, tf.int64) for each in lists]

        def as_many(keys: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
            """Lists of unequal lengths are reported once they are joined."""
            return tf.pad(keys[:wanted], [[0, tf.maximum(wanted - tf.size(keys, tf.int64), 0)]])

        own = tf.stack([as_many(each.values, count) for each in lists], axis=1)
        everyone, start = all_gather(own, return_start=True)
        bits = ((start + tf.range(count) + 1) * signed(GOLDEN) + own[:, 0]) * signed(MIX_1)
        drawn = tf.gather(everyone, bits // 2**24 % tf.maximum(tf.shape(everyone, tf.int64)[0], 1))
        return [each.with_values(as_many(drawn[:, i], sizes[i])) for i, each in enumerate(lists)]


@keras.saving.register_keras_serializable(package="densedemo")
class NextItemLoss(SequenceLayer):
    """Takes `[states, items, sampled items]`, adds the loss to the model's in training, and gives the states.

    Each state but a sample's last goes with the next item, and with the sampled one, through layers of
    sigmoid `units` to a logit. The loss is the sum of their two cross-entropies, averaged over a sample's
    states and then over the samples.
    """

    def __init__(
        self, units: Sequence[int] = (100, 50), weight: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.units, self.weight = tuple(units), weight

    def build(self, shapes: Sequence[Any]) -> None:
        sizes = shapes[0][-1] + shapes[1][-1], *self.units, 1
        self.stack = [
            self.add_dense(f"layer_{i}", *sizes[i : i + 2]) for i in range(len(sizes) - 1)
        ]

    def compute_output_spec(
        self, inputs: Sequence[Any], training: Any = None, mask: Any = None
    ) -> Any:
        return self.ragged_spec(inputs[0].shape[0], inputs[0].shape[-1])

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Sequence[Any], training: bool | None = None, mask: Any = None) -> Any:
        states, items, sampled = (self.ragged(inputs, mask, i) for i in range(3))
        if training:
            (kernel, bias), width = self.stack[0], states.shape[-1]
            kernel, rows = tf.cast(kernel, states.dtype), states.value_rowids()
            with tf.name_scope(PER_ITEM):
                # Each item goes with the state before it. A sample's first has none, and counts for nothing.
                earlier = affine(tf.roll(states.values, 1, axis=0), kernel[:width], bias)
                hit, miss = (
                    self._logits(earlier + tf.matmul(each.values, kernel[width:]))
                    for each in (items, sampled)
                )
            counts = tf.cast(
                tf.range(tf.size(rows, tf.int64)) > tf.gather(states.row_starts(), rows), tf.float32
            )
            losses = sum_by_sample(states, counts * (tf.nn.softplus(-hit) + tf.nn.softplus(miss)))
            means = tf.math.divide_no_nan(losses, sum_by_sample(states, counts))
            self.add_loss(self.weight * global_mean(means))
        return states.with_values(tf.identity(states.values))

    def _logits(self, hidden: tf.Tensor) -> tf.Tensor:
        for layer in self.stack[1:]:
            hidden = affine(tf.sigmoid(hidden), *layer)
        return tf.cast(tf.squeeze(hidden, 1), tf.float32)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": list(self.units), "weight": self.weight}
