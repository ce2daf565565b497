"""DIEN's two GRUs, on ragged sequences.

In stock ops, samples are sorted by length and their items laid out step by step, so that each step works on
those samples alone that still have an item. Only the state's own chain is a loop: all else is one product
for all items.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.embedding.gradients import custom_gradient
from densedemo.embedding.lookup.sequences import PER_ITEM
from densedemo.errors import DenseDemoError
from densedemo.kernels.compiled.layers import FusedLayers
from densedemo.layers.fusion import stay_in_cache, twin_of
from densedemo.layers.sequences import Masks, SequenceLayer, affine
from densedemo.layers.shapes import describe_shapes
from densedemo.runtime.devices import HOST

# Takes a tensor with a row for each item, and gives the rows of the current step.
_StepRows = Callable[[Tensor], Tensor]


@keras.saving.register_keras_serializable(package="densedemo")
class SequenceGRU(SequenceLayer):
    """Takes `[sequences]`, and gives a GRU's state after each item.

    With `[sequences, attention]`, where the second has a weight for each item, that weight scales the
    update gate, as in DIEN's AUGRU.

    Args:
        return_sequences: or else give each sample's last state, and zeros if it has no item.

    Example:
        seen = densedemo.Embedding(items, ragged=True)(history)
        states = densedemo.SequenceGRU(36)([seen])
    """

    def __init__(self, units: int, return_sequences: bool = True, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self._check_units([units])
        self.units = units
        self.return_sequences = return_sequences

    def build(self, shapes: Sequence[tf.TensorShape]) -> None:
        if [shape[-1] for shape in shapes[1:]] not in ([], [1]):
            raise DenseDemoError(
                f"layer {self.name!r} takes sequences, and perhaps one weight for each of their items, "
                f"not {describe_shapes(shapes)}."
            )
        # The columns are those of the update gate, the reset gate and the candidate.
        self.kernel, self.bias = self.add_dense("input", shapes[0][-1], 3 * self.units)
        shape = self.units, 3 * self.units
        self.recurrent_kernel = self.add_weight(shape, "glorot_uniform", name="recurrent_kernel")

    def compute_output_spec(
        self, inputs: Sequence[keras.KerasTensor], mask: Masks = None
    ) -> keras.KerasTensor:
        if self.return_sequences:
            return self.ragged_spec(inputs[0].shape[0], self.units)
        return keras.KerasTensor((inputs[0].shape[0], self.units), self.compute_dtype)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Sequence[Tensor], mask: Masks = None) -> Tensor | tf.RaggedTensor:
        sequences, *attention = self._item_by_item(inputs, mask)
        weights = self.kernel, self.bias, self.recurrent_kernel
        states = _gru(
            sequences.values,
            *weights,
            *(each.values for each in attention),
            layout=sequences,
            returns_all=self.return_sequences,
        )
        return sequences.with_values(states) if self.return_sequences else states

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {
            "units": self.units,
            "return_sequences": self.return_sequences,
        }


@twin_of(FusedLayers.gru, lambda items, *rest: stay_in_cache(*rest[:3]))
def _gru(
    items: Tensor, kernel: Tensor, *rest: Tensor, layout: tf.RaggedTensor, returns_all: bool
) -> Tensor:
    """Returns the state after each item, or each sample's last.

    The rest are the bias, the recurrent kernel, and perhaps each item's attention.
    """
    bias, recurrent_kernel, *given = rest
    steps = _Steps.of(layout)
    attention = given[0] if given else tf.ones_like(items[:, :1])
    with tf.name_scope(PER_ITEM):
        terms = affine(_permuted(items, steps.items, steps.places), kernel, bias)
        operands = terms, _permuted(attention, steps.items, steps.places), recurrent_kernel
        states = _gru_states(steps, *(tf.cast(operand, tf.float32) for operand in operands))
        states = tf.cast(states, items.dtype)
        if returns_all:
            return _permuted(states, steps.places, steps.items)
    has_items = tf.where(layout.row_lengths() > 0)
    last = tf.gather(steps.places, tf.gather_nd(layout.row_limits(), has_items) - 1)
    return tf.scatter_nd(has_items, tf.gather(states, last), [layout.nrows(), states.shape[1]])


@dataclass(frozen=True)
class _Steps:
    """The items of ragged sequences, laid out step by step. In a step, the longest sequences come first.

    Attributes:
        active: how many samples have an item in each step, and a 0 after the last.
        starts: the first place of each step.
        places: for each item of the ragged tensor, its place in this layout.
        items: for each place, its item of the ragged tensor.
        before: for each place, 1 + the place of its sample's previous item, or 0 if there is none.
    """

    active: Tensor
    starts: Tensor
    places: Tensor
    items: Tensor
    before: Tensor

    @classmethod
    def of(cls, sequences: tf.RaggedTensor) -> "_Steps":
        lengths = tf.cast(sequences.row_lengths(), tf.int32)
        rows = tf.cast(sequences.value_rowids(), tf.int32)
        firsts = tf.cast(sequences.row_starts(), tf.int32)
        ranks = tf.math.invert_permutation(tf.argsort(lengths, direction="DESCENDING", stable=True))
        step = tf.range(tf.size(rows)) - tf.gather(firsts, rows)
        longest = tf.reduce_max(tf.pad(lengths, [[0, 1]]))
        active = tf.math.unsorted_segment_sum(tf.ones_like(step), step, longest + 1)
        starts = tf.cumsum(active, exclusive=True)
        places = tf.gather(starts, step) + tf.gather(ranks, rows)
        items = tf.math.invert_permutation(places)
        before = tf.where(step > 0, tf.pad(places + 1, [[1, 0]])[:-1], 0)
        return cls(active, starts, places, items, tf.gather(before, items))

    def loop(
        self,
        body: Callable[[_StepRows, Tensor], tuple[Tensor, Tensor]],
        width: int,
        backwards: bool = False,
    ) -> Tensor:
        """Runs `body` for each step, and returns its results in this layout.

        `body` takes a function that picks the step's rows, and the carry. It gives a result and a new carry.
        """
        count = tf.size(self.active) - 1
        with tf.device(HOST):  # A slice's bounds are read there, so a GPU would stall at each step.
            zeros = tf.zeros_like(self.active)
            sizes = tf.stack([self.active, zeros - 1], 1)  # A size of -1 takes all columns.
            starts = tf.stack([self.starts, zeros], 1)
        results = tf.TensorArray(
            tf.float32, count + 1, element_shape=[None, width], infer_shape=False
        )

        def run_step(i: Tensor, carry: Tensor, results: tf.TensorArray) -> tuple[Tensor, ...]:
            step = count - 1 - i if backwards else i
            with tf.device(HOST):
                start, size = starts[step], sizes[step]
            if backwards:  # Shorter sequences join in.
                carry = tf.pad(carry, [[0, size[0] - tf.shape(carry)[0]], [0, 0]])
            else:
                carry = tf.slice(carry, [0, 0], size)
            result, carry = body(lambda rows: tf.slice(rows, start, size), carry)
            return i + 1, tf.ensure_shape(carry, [None, width]), results.write(step, result)

        start = 0, tf.zeros([0 if backwards else self.active[0], width]), results
        shapes = tf.TensorShape([]), tf.TensorShape([None, width]), tf.TensorShape(None)
        *_, results = tf.while_loop(
            lambda i, *_: i < count, run_step, start, shapes, parallel_iterations=1
        )
        return results.write(count, tf.zeros([0, width])).concat()


def _permuted(rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """Returns the rows in this order. The gradient is a gather too, where TensorFlow's would be a sum."""

    @custom_gradient
    def permute(values: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return tf.gather(values, order), lambda upstream: tf.gather(upstream, inverse)

    return permute(rows)


def _gates(terms: Tensor, recurrent_terms: Tensor) -> tuple[Tensor, ...]:
    """Returns the update gate, the reset gate, the candidate, and the state's term in the candidate."""
    update, reset, new = tf.split(terms, 3, axis=1)
    of_update, of_reset, of_new = tf.split(recurrent_terms, 3, axis=1)
    reset = tf.sigmoid(reset + of_reset)
    return tf.sigmoid(update + of_update), reset, tf.tanh(new + reset * of_new), of_new


def _gru_states(steps: _Steps, terms: Tensor, attention: Tensor, kernel: Tensor) -> Tensor:
    """Returns the state after each item, given the inputs' `terms` in the three gates.

    The gradient is written out, because TensorFlow's own would keep every tensor of every step.
    """
    units = kernel.shape[0]

    @custom_gradient
    def states_of(*operands: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, ...]]]:
        # No tape is to record the forward loop. The gradient reads the outer tensors, and so has one itself.
        own_terms, own_attention, own_kernel = map(tf.stop_gradient, operands)

        def forward(in_step: _StepRows, state: Tensor) -> tuple[Tensor, Tensor]:
            update, _, new, _ = _gates(in_step(own_terms), tf.matmul(state, own_kernel))
            state += in_step(own_attention) * update * (new - state)
            return state, state

        def gradient(upstream: Tensor) -> tuple[Tensor, ...]:
            upstream = tf.convert_to_tensor(upstream)
            earlier = tf.gather(tf.pad(states, [[1, 0], [0, 0]]), steps.before)
            update, reset, new, of_new = _gates(terms, tf.matmul(earlier, kernel))
            taken = attention * update
            change = new - earlier
            # These are a state's derivatives by the sums inside its three gates.
            by_update = taken * change * (1 - update)
            by_new = taken * (1 - new * new)
            by_reset = by_new * of_new * reset * (1 - reset)
            by_recurrent = tf.concat([by_update, by_reset, by_new * reset], axis=1)
            kept = 1 - taken

            def backward(in_step: _StepRows, later: Tensor) -> tuple[Tensor, Tensor]:
                slope = in_step(upstream) + later
                through_gates = tf.tile(slope, [1, 3]) * in_step(by_recurrent)
                return slope, slope * in_step(kept) + tf.matmul(
                    through_gates, kernel, transpose_b=True
                )

            slopes = steps.loop(backward, units, backwards=True)
            thrice = tf.tile(slopes, [1, 3])
            return (
                thrice * tf.concat([by_update, by_reset, by_new], axis=1),
                tf.reduce_sum(slopes * update * change, axis=1, keepdims=True),
                tf.matmul(earlier, thrice * by_recurrent, transpose_a=True),
            )

        return steps.loop(forward, units), gradient

    states = tf.ensure_shape(states_of(terms, attention, kernel), [None, units])
    return states
