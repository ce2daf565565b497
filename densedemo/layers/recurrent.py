"""DIEN's two GRUs, on ragged sequences.

Samples are sorted by length and their items laid out step by step, so that each step works on those samples
alone that still have an item. Only the state's own chain is a loop: all else is one product for all items.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from densedemo.embedding.gradients import custom_gradient
from densedemo.embedding.lookup.sequences import PER_ITEM
from densedemo.layers.sequences import SequenceLayer, affine


@keras.saving.register_keras_serializable(package="densedemo")
class SequenceGRU(SequenceLayer):
    """From `[sequences]` to the state after each item.

    With `[sequences, attention]`, where the second has a weight for each item, that weight scales the
    update gate, as in DIEN's AUGRU.

    Args:
        return_sequences: or else give each sample's last state, and zeros if it has no item.

    Example:
        seen = densedemo.Embedding(items, ragged=True)(history)
        states = densedemo.SequenceGRU(36)([seen])
    """

    def __init__(self, units: int, return_sequences: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units, self.return_sequences = units, return_sequences

    def build(self, shapes: Sequence[Any]) -> None:
        """The columns are those of the update gate, the reset gate and the candidate."""
        self.kernel, self.bias = self.add_dense("input", shapes[0][-1], 3 * self.units)
        shape = self.units, 3 * self.units
        self.recurrent_kernel = self.add_weight(shape, "glorot_uniform", name="recurrent_kernel")

    def compute_output_spec(self, inputs: Sequence[Any], mask: Any = None) -> keras.KerasTensor:
        if self.return_sequences:
            return self.ragged_spec(inputs[0].shape[0], self.units)
        return keras.KerasTensor((inputs[0].shape[0], self.units), self.compute_dtype)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Sequence[Any], mask: Any = None) -> Any:
        sequences = self.ragged(inputs, mask, 0)
        steps, items = _Steps.of(sequences), sequences.values
        attention = (
            self.ragged(inputs, mask, 1).values if inputs[1:] else tf.ones_like(items[:, :1])
        )
        with tf.name_scope(PER_ITEM):
            terms = affine(_permuted(items, steps.items, steps.places), self.kernel, self.bias)
            attention = _permuted(attention, steps.items, steps.places)
            given = (terms, attention, tf.convert_to_tensor(self.recurrent_kernel))
            states = _recur(steps, *(tf.cast(each, tf.float32) for each in given))
            states = tf.cast(states, self.compute_dtype)
            if self.return_sequences:
                return sequences.with_values(_permuted(states, steps.places, steps.items))
        has_items = tf.where(sequences.row_lengths() > 0)
        last = tf.gather(steps.places, tf.gather_nd(sequences.row_limits(), has_items) - 1)
        return tf.scatter_nd(has_items, tf.gather(states, last), [sequences.nrows(), self.units])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "units": self.units,
            "return_sequences": self.return_sequences,
        }


@dataclass(frozen=True)
class _Steps:
    """The layout step by step. Within a step, the longest sequences come first."""

    active: tf.Tensor  # [steps + 1]: how many samples have an item in each
    starts: tf.Tensor  # of each step
    places: tf.Tensor  # of each item of the ragged tensor
    items: tf.Tensor  # the reverse
    before: tf.Tensor  # for each place, 1 + that of its sample's last item; 0 if there is none

    @classmethod
    def of(cls, sequences: tf.RaggedTensor) -> "_Steps":
        lengths, rows, firsts = (
            tf.cast(each, tf.int32)
            for each in (sequences.row_lengths(), sequences.value_rowids(), sequences.row_starts())
        )
        ranks = tf.math.invert_permutation(tf.argsort(lengths, direction="DESCENDING", stable=True))
        step = tf.range(tf.size(rows)) - tf.gather(firsts, rows)
        longest = tf.reduce_max(tf.pad(lengths, [[0, 1]]))
        active = tf.math.unsorted_segment_sum(tf.ones_like(step), step, longest + 1)
        starts = tf.cumsum(active, exclusive=True)
        places = tf.gather(starts, step) + tf.gather(ranks, rows)
        items = tf.math.invert_permutation(places)
        before = tf.where(step > 0, tf.pad(places + 1, [[1, 0]])[:-1], 0)
        return cls(active, starts, places, items, tf.gather(before, items))

    def loop(self, body: Any, width: int, backwards: bool = False) -> tf.Tensor:
        """`body(rows of a step, carry)` gives that step's result and the next carry."""
        count = tf.size(self.active) - 1
        sizes, starts = (
            tf.stack([each, tf.zeros_like(each)], 1) for each in (self.active, self.starts)
        )
        sizes -= [0, 1]  # all columns
        results = tf.TensorArray(
            tf.float32, count + 1, element_shape=[None, width], infer_shape=False
        )

        def turn(i: tf.Tensor, carry: tf.Tensor, results: tf.TensorArray) -> Any:
            step = count - 1 - i if backwards else i
            start, size = tf.gather(starts, step), tf.gather(sizes, step)
            if backwards:  # samples join in
                carry = tf.pad(carry, [[0, size[0] - tf.shape(carry)[0]], [0, 0]])
            else:
                carry = tf.slice(carry, [0, 0], size)
            result, carry = body(lambda rows: tf.slice(rows, start, size), carry)
            return i + 1, tf.ensure_shape(carry, [None, width]), results.write(step, result)

        start = 0, tf.zeros([0 if backwards else self.active[0], width]), results
        shapes = tf.TensorShape([]), tf.TensorShape([None, width]), tf.TensorShape(None)
        *_, results = tf.while_loop(
            lambda i, *_: i < count, turn, start, shapes, parallel_iterations=1
        )
        return results.write(count, tf.zeros([0, width])).concat()


def _permuted(rows: tf.Tensor, order: tf.Tensor, inverse: tf.Tensor) -> tf.Tensor:
    @custom_gradient
    def permute(values: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return tf.gather(values, order), lambda upstream: tf.gather(upstream, inverse)

    return permute(rows)


def _gates(terms: tf.Tensor, recurrent_terms: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """The update gate, the reset gate, the candidate, and the state's term in the candidate."""
    (update, reset, new), (of_update, of_reset, of_new) = (
        tf.split(each, 3, axis=1) for each in (terms, recurrent_terms)
    )
    reset = tf.sigmoid(reset + of_reset)
    return tf.sigmoid(update + of_update), reset, tf.tanh(new + reset * of_new), of_new


def _recur(steps: _Steps, terms: tf.Tensor, attention: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """The state after each item. TensorFlow's own gradient would keep every tensor of every step."""
    units = kernel.shape[0]

    @custom_gradient
    def states_of(
        terms: tf.Tensor, attention: tf.Tensor, kernel: tf.Tensor
    ) -> tuple[tf.Tensor, Any]:
        terms, attention, kernel = map(tf.stop_gradient, (terms, attention, kernel))

        def forward(own: Any, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            update, _, new, _ = _gates(own(terms), tf.matmul(state, kernel))
            state += own(attention) * update * (new - state)
            return state, state

        states = steps.loop(forward, units)

        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            upstream = tf.convert_to_tensor(upstream)
            earlier = tf.gather(tf.pad(states, [[1, 0], [0, 0]]), steps.before)
            update, reset, new, of_new = _gates(terms, tf.matmul(earlier, kernel))
            taken, change = attention * update, new - earlier
            # How a state moves with the sums inside its three gates.
            by_update, by_new = taken * change * (1 - update), taken * (1 - new * new)
            by_reset = by_new * of_new * reset * (1 - reset)
            by_recurrent, kept = tf.concat([by_update, by_reset, by_new * reset], axis=1), 1 - taken

            def backward(own: Any, later: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                slope = own(upstream) + later
                through_gates = tf.tile(slope, [1, 3]) * own(by_recurrent)
                return slope, slope * own(kept) + tf.matmul(through_gates, kernel, transpose_b=True)

            slopes = steps.loop(backward, units, backwards=True)
            thrice = tf.tile(slopes, [1, 3])
            return (
                thrice * tf.concat([by_update, by_reset, by_new], axis=1),
                tf.reduce_sum(slopes * update * change, axis=1, keepdims=True),
                tf.matmul(earlier, thrice * by_recurrent, transpose_a=True),
            )

        return states, gradient

    return tf.ensure_shape(states_of(terms, attention, kernel), [None, units])
