"""DIEN's auxiliary task: telling each next item of a history from a sampled one."""

from collections.abc import Sequence
from itertools import chain, pairwise

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.embedding.lookup.sequences import PER_ITEM
from densedemo.embedding.placeholder import current_placeholder
from densedemo.hashing import GOLDEN, MIX_1, signed
from densedemo.kernels.compiled.layers import FusedLayers
from densedemo.layers.collectives import all_gather, global_mean
from densedemo.layers.fusion import stay_in_cache, twin_of
from densedemo.layers.sequences import Masks, SequenceLayer, affine, places_in, score, sum_by_sample
from densedemo.layers.shapes import with_rows


@keras.saving.register_keras_serializable(package="densedemo")
class SampledItems(SequenceLayer):
    """Replaces each item of a history by one that is drawn from the global batch.

    It takes a list of ragged keys that belong together item by item, such as items and their categories,
    and gives a list of the same shapes. The draw is a hash of the batch, so neither the worker count nor a
    resume changes it. Outside training the keys stay as they are.

    Example:
        (sampled,) = densedemo.SampledItems()([keras.Input((None,), dtype="int64", ragged=True)])
    """

    def compute_output_spec(
        self, lists: Sequence[keras.KerasTensor], training: bool | None = None
    ) -> list[keras.KerasTensor]:
        return [keras.KerasTensor(keys.shape, keys.dtype, ragged=True) for keys in lists]

    @tf.autograph.experimental.do_not_convert
    def call(
        self, lists: Sequence[tf.RaggedTensor], training: bool | None = None
    ) -> list[tf.RaggedTensor]:
        if not training or current_placeholder():
            return [keys.with_values(tf.identity(keys.values)) for keys in lists]
        # Lists of unequal lengths are reported later, by the layer that joins them.
        sizes = [tf.size(keys.values, tf.int64) for keys in lists]
        items = tf.stack([with_rows(keys.values, sizes[0]) for keys in lists], axis=1)
        all_items, start = all_gather(items, return_start=True)
        bits = ((start + tf.range(sizes[0]) + 1) * signed(GOLDEN) + items[:, 0]) * signed(MIX_1)
        choices = tf.maximum(tf.shape(all_items, tf.int64)[0], 1)
        drawn = tf.gather(all_items, bits // 2**24 % choices)
        return [keys.with_values(with_rows(drawn[:, i], sizes[i])) for i, keys in enumerate(lists)]


@keras.saving.register_keras_serializable(package="densedemo")
class NextItemLoss(SequenceLayer):
    """Takes `[states, items, sampled items]`, adds the loss to the model's in training, and gives the states.

    Each state but a sample's last goes with the next item, and with the sampled one, through layers of
    sigmoid `units` to a logit. The loss is the sum of their two cross-entropies, averaged over a sample's
    states and then over the samples.

    Example:
        states, items, sampled = (keras.Input((None, 16), ragged=True) for _ in range(3))
        states = densedemo.NextItemLoss(weight=0.5)([states, items, sampled])
    """

    def __init__(
        self, units: Sequence[int] = (100, 50), weight: float = 1.0, **kwargs: object
    ) -> None:
        super().__init__(**kwargs)
        self._check_units([*units, 1])
        self.units = tuple(units)
        self.weight = weight

    def build(self, shapes: Sequence[tf.TensorShape]) -> None:
        sizes = shapes[0][-1] + shapes[1][-1], *self.units, 1
        self.stack = [self.add_dense(f"layer_{i}", *pair) for i, pair in enumerate(pairwise(sizes))]

    def compute_output_spec(
        self, inputs: Sequence[keras.KerasTensor], training: bool | None = None, mask: Masks = None
    ) -> keras.KerasTensor:
        return self.ragged_spec(inputs[0].shape[0], inputs[0].shape[-1])

    @tf.autograph.experimental.do_not_convert
    def call(
        self, inputs: Sequence[Tensor], training: bool | None = None, mask: Masks = None
    ) -> tf.RaggedTensor:
        states, items, sampled = self._item_by_item(inputs, mask)
        if training:
            self.add_loss(self.weight * global_mean(self._sample_losses(states, items, sampled)))
        return states.with_values(tf.identity(states.values))

    def _sample_losses(
        self, states: tf.RaggedTensor, items: tf.RaggedTensor, sampled: tf.RaggedTensor
    ) -> Tensor:
        """Returns each sample's loss."""
        (kernel, bias), *further = self.stack
        of_state, of_item = kernel[: states.shape[-1]], kernel[states.shape[-1] :]
        if not further:  # The first layer gives the logit.
            earlier = affine(tf.roll(states.values, 1, axis=0), of_state, bias)
            hit, miss = (earlier + tf.matmul(part.values, of_item) for part in (items, sampled))
            return _mean_losses(tf.cast(hit, tf.float32), tf.cast(miss, tf.float32), states)
        *hidden, (last_kernel, last_bias) = further
        return _next_item_losses(
            *(part.values for part in (states, items, sampled)),
            *(last_bias, of_state, of_item, bias),
            *chain(*hidden),
            tf.reshape(last_kernel, [-1]),
            layout=states,
        )

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {"units": list(self.units), "weight": self.weight}


@twin_of(
    FusedLayers.next_item_loss,
    lambda *operands: stay_in_cache(*operands[3:]),
    output_type=tf.float32,
)
def _next_item_losses(*operands: Tensor, layout: tf.RaggedTensor) -> Tensor:
    """Returns each sample's loss, `[samples, 1]`.

    `offset` is the logit's bias. `of_state`, `of_item` and `bias` are the first layer, and `further` has
    the weights of `score`.
    """
    states, items, sampled, offset, of_state, of_item, bias, *further = operands
    with tf.name_scope(PER_ITEM):
        earlier = affine(tf.roll(states, 1, axis=0), of_state, bias)
        hit, miss = (
            score(earlier + tf.matmul(each, of_item), *further) + tf.cast(offset, tf.float32)
            for each in (items, sampled)
        )
    return _mean_losses(hit, miss, layout)


def _mean_losses(hit: Tensor, miss: Tensor, layout: tf.RaggedTensor) -> Tensor:
    """Returns each sample's mean loss, given the logits of each item and of its sampled one.

    Each item goes with the state before it. A sample's first has none, and counts for nothing.
    """
    counts = tf.cast(places_in(layout) > 0, tf.float32)[:, tf.newaxis]
    losses = sum_by_sample(counts * (tf.nn.softplus(-hit) + tf.nn.softplus(miss)), layout=layout)
    return tf.math.divide_no_nan(losses, sum_by_sample(counts, layout=layout))
