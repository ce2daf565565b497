"""Layers on ragged sequences `[samples, None, width]`. Their cost follows the number of real items.

Each also takes padded sequences with Keras's mask, and drops the padding first.
"""

from collections.abc import Sequence
from itertools import chain, pairwise

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.embedding.lookup.sequences import PER_ITEM
from densedemo.errors import DenseDemoError
from densedemo.kernels.compiled.layers import FusedLayers
from densedemo.layers.collectives import report_anywhere
from densedemo.layers.dense import dense
from densedemo.layers.fusion import is_wide, stay_in_cache, twin_of
from densedemo.layers.shapes import describe_shapes, with_rows

Masks = Sequence[Tensor | None] | None  # Keras's mask of each input, if any has one


class SequenceLayer(keras.layers.Layer):
    """The base of layers that take a list of inputs. Their outputs are ragged or pooled, and have no mask."""

    def __init__(self, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.supports_jit = False

    def compute_mask(self, inputs: Sequence[Tensor], previous_mask: Masks = None) -> None:
        return None

    def ragged_spec(self, samples: int | None, width: int) -> keras.KerasTensor:
        return keras.KerasTensor((samples, None, width), self.compute_dtype, ragged=True)

    def ragged(self, inputs: Sequence[Tensor], masks: Masks, i: int) -> tf.RaggedTensor:
        """Returns input `i` as ragged sequences, without any padding."""
        sequences = inputs[i]
        if len(sequences.shape) != 3:
            raise DenseDemoError(
                f"input {i + 1} of layer {self.name!r} must be sequences [samples, length, width], not "
                f"{tuple(sequences.shape)}. Look its keys up without a combiner."
            )
        if not isinstance(sequences, tf.RaggedTensor):
            if masks and masks[i] is not None:
                sequences = tf.ragged.boolean_mask(sequences, masks[i])
            else:
                sequences = tf.RaggedTensor.from_tensor(sequences)
        return tf.cast(sequences.with_row_splits_dtype(tf.int64), self.compute_dtype)

    def _aligned(
        self, inputs: Sequence[Tensor], masks: Masks, problem: str
    ) -> list[tf.RaggedTensor]:
        """Returns all inputs as ragged sequences that go together item by item.

        A padded input with no mask takes the first's. Unequal lengths fail the step with `problem`,
        at its end.
        """
        masks = masks and [masks[0] if mask is None else mask for mask in masks]
        parts = [self.ragged(inputs, masks, i) for i in range(len(inputs))]
        first, *splits = (part.row_splits for part in parts)
        # All workers must check alike, and only a graph shares the same tensors on each of them.
        splits = [each for each in splits if each is not first or tf.executing_eagerly()]
        if splits:
            differ = [tf.reduce_any(tf.not_equal(each, first)) for each in splits]
            report_anywhere(tf.reduce_any(differ), problem)
        return parts

    def _item_by_item(self, inputs: Sequence[Tensor], masks: Masks) -> list[tf.RaggedTensor]:
        """Does what `_aligned` does. Until a failed step ends, all inputs have the first's lengths."""
        problem = "reads its inputs item by item, but a sample has them in different lengths."
        first, *others = self._aligned(inputs, masks, f"layer {self.name!r} {problem}")

        def fitted(part: tf.RaggedTensor) -> tf.RaggedTensor:
            if part.row_splits is first.row_splits:
                return part
            items = with_rows(part.values, tf.shape(first.values)[0])
            return first.with_values(tf.ensure_shape(items, [None, part.shape[-1]]))

        return [first, *map(fitted, others)]

    def integers_beside(
        self, sequences: tf.RaggedTensor, given: Tensor, mask: Tensor | None, what: str
    ) -> Tensor:
        """Returns an int64 for each item of the sequences. If `given` is padded, `mask` is the sequences'.

        Other lengths than theirs fail the step, at its end.
        """
        if not given.dtype.is_integer:
            raise DenseDemoError(
                f"the {what} of layer {self.name!r} must be integers, not {given.dtype.name}."
            )
        if not isinstance(given, tf.RaggedTensor):
            is_masked = mask is not None
            given = (
                tf.ragged.boolean_mask(given, mask)
                if is_masked
                else tf.RaggedTensor.from_tensor(given)
            )
        given = given.with_row_splits_dtype(tf.int64)
        if given.row_splits is not sequences.row_splits or tf.executing_eagerly():
            report_anywhere(
                tf.reduce_any(tf.not_equal(given.row_splits, sequences.row_splits)),
                f"the {what} of layer {self.name!r} are not as long as its sequences. Beside ragged "
                "sequences, such as a block gives, they must be ragged too.",
            )
        return with_rows(tf.cast(given.values, tf.int64), tf.shape(sequences.values)[0])

    def _check_units(self, units: Sequence[int]) -> None:
        if not units or min(units) < 1:
            raise DenseDemoError(
                f"layer {self.name!r} needs at least one unit in each of its layers."
            )

    def add_dense(
        self, name: str, inputs: int, units: int
    ) -> tuple[keras.Variable, keras.Variable]:
        kernel = self.add_weight((inputs, units), "glorot_uniform", name=f"{name}_kernel")
        return kernel, self.add_weight((units,), "zeros", name=f"{name}_bias")


def places_in(sequences: tf.RaggedTensor) -> Tensor:
    """Returns each item's place in its sequence, from 0."""
    samples = sequences.value_rowids()
    return tf.range(tf.size(samples, tf.int64)) - tf.gather(sequences.row_starts(), samples)


def unpadded(values: Tensor, layout: tf.RaggedTensor) -> Tensor:
    """Returns the entries of `[samples, length, ...]` that stand for items of the sequences `layout`."""
    return tf.gather_nd(values, tf.stack([layout.value_rowids(), places_in(layout)], axis=1))


def affine(rows: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Returns `rows @ kernel + bias`."""
    return dense(rows, kernel, bias, activation="linear")


def score(sums: Tensor, *weights: Tensor) -> Tensor:
    """Returns a float32 score `[items, 1]`, given the first layer's sums in a network of sigmoid units.

    The weights are each further layer's kernel and bias, and then the score's kernel as a vector.
    """
    hidden = tf.sigmoid(sums)
    for kernel, bias in zip(weights[:-1:2], weights[1::2], strict=True):
        hidden = tf.sigmoid(affine(hidden, kernel, bias))
    return tf.cast(tf.matmul(hidden, weights[-1][:, tf.newaxis]), tf.float32)


@twin_of(FusedLayers.sum_items, is_wide)
def sum_by_sample(items: Tensor, *, layout: tf.RaggedTensor) -> Tensor:
    """Returns each sample's sum of `items`, which has a row for each item of the sequences `layout`."""
    return tf.math.unsorted_segment_sum(items, layout.value_rowids(), layout.nrows())


@keras.saving.register_keras_serializable(package="densedemo")
class SequenceSum(SequenceLayer):
    """Takes `[sequences]`, and gives the sum of each sample's items.

    Example:
        total = densedemo.SequenceSum()([keras.Input((None, 16), ragged=True)])
    """

    def compute_output_spec(
        self, inputs: Sequence[keras.KerasTensor], mask: Masks = None
    ) -> keras.KerasTensor:
        return keras.KerasTensor((inputs[0].shape[0], inputs[0].shape[-1]), self.compute_dtype)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Sequence[Tensor], mask: Masks = None) -> Tensor:
        sequences = self.ragged(inputs, mask, 0)
        return sum_by_sample(sequences.values, layout=sequences)


@keras.saving.register_keras_serializable(package="densedemo")
class JoinSequences(SequenceLayer):
    """Puts the items of several sequences side by side, such as a history's items and their categories.

    Args:
        names: what the error calls the sequences, if a sample has them in different lengths.

    Example:
        seen, categories = keras.Input((None, 16), ragged=True), keras.Input((None, 8), ragged=True)
        joined = densedemo.JoinSequences()([seen, categories])
    """

    def __init__(self, names: Sequence[str] = (), **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.names = tuple(names)

    def compute_output_spec(
        self, inputs: Sequence[keras.KerasTensor], mask: Masks = None
    ) -> keras.KerasTensor:
        return self.ragged_spec(inputs[0].shape[0], sum(part.shape[-1] for part in inputs))

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Sequence[Tensor], mask: Masks = None) -> tf.RaggedTensor:
        names = " and ".join(self.names) or f"of layer {self.name}"
        first, *others = self._aligned(
            inputs,
            mask,
            f"the lists {names} are read item by item, but a sample has them in different lengths. "
            "If they do not belong together, name the history with --history.",
        )
        if not others:
            return first
        joined = _side_by_side(first.values, *(part.values for part in others))
        width = sum(part.shape[-1] for part in inputs)
        return first.with_values(tf.ensure_shape(joined, [None, width]))

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {"names": list(self.names)}


@twin_of(FusedLayers.join_items)
def _side_by_side(*lists: Tensor) -> Tensor:
    """Joins the rows of these matrices, which are first cut or padded to as many as the first has."""
    count = tf.shape(lists[0])[0]
    with tf.name_scope(PER_ITEM):
        return tf.concat([lists[0], *(with_rows(items, count) for items in lists[1:])], axis=1)


@keras.saving.register_keras_serializable(package="densedemo")
class TargetAttention(SequenceLayer):
    """DIN's attention: takes `[query, history]`, and gives a weighted sum of the history's items.

    Each item h is scored from `[q, h, q - h, q * h]` through layers of sigmoid `units`, and a softmax
    over its sample's items gives the weights. An empty history gives zeros.

    Args:
        return_weights: give the weights, as sequences of width 1, in place of the sum.

    Example:
        vectors = densedemo.Embedding([items, items], ragged=True)([item, history])
        interest = densedemo.TargetAttention()(vectors)
    """

    def __init__(
        self, units: Sequence[int] = (80, 40), return_weights: bool = False, **kwargs: object
    ) -> None:
        super().__init__(**kwargs)
        self._check_units(units)
        self.units = tuple(units)
        self.return_weights = return_weights

    def build(self, shapes: Sequence[tf.TensorShape]) -> None:
        if [len(shape) for shape in shapes] != [2, 3] or shapes[0][-1] != shapes[1][-1]:
            raise DenseDemoError(
                f"layer {self.name!r} takes a query [samples, width] and a history [samples, length, "
                f"width] of the same width, not {describe_shapes(shapes)}."
            )
        sizes = 4 * shapes[0][-1], *self.units
        self.hidden = [
            self.add_dense(f"hidden_{i}", *pair) for i, pair in enumerate(pairwise(sizes))
        ]
        self.score = self.add_weight((sizes[-1], 1), "glorot_uniform", name="score")

    def compute_output_spec(
        self, inputs: Sequence[keras.KerasTensor], mask: Masks = None
    ) -> keras.KerasTensor:
        if self.return_weights:
            return self.ragged_spec(inputs[0].shape[0], 1)
        return keras.KerasTensor(inputs[0].shape, self.compute_dtype)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Sequence[Tensor], mask: Masks = None) -> Tensor | tf.RaggedTensor:
        query = inputs[0]
        history = self.ragged(inputs, mask, 1)
        (kernel, bias), *further = self.hidden
        # The first layer is linear in q and in h, so the query's part is computed once a sample.
        of_q, of_h, of_difference, of_product = tf.split(kernel, 4)
        output = _attend(
            history.values,
            query,
            affine(query, of_q + of_difference, bias),
            of_h - of_difference,
            of_product,
            *chain(*further),
            tf.reshape(self.score, [-1]),
            layout=history,
            pools=not self.return_weights,
        )
        return history.with_values(output) if self.return_weights else output

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {
            "units": list(self.units),
            "return_weights": self.return_weights,
        }


def _is_small(
    items: Tensor, queries: Tensor, query_sums: Tensor, of_item: Tensor, *rest: Tensor
) -> bool:
    """The op goes through eight matrices of the size of `of_item` for each sample."""
    return stay_in_cache(*[of_item] * 8, *rest[1:])


@twin_of(FusedLayers.attention, _is_small)
def _attend(
    items: Tensor, queries: Tensor, *rest: Tensor, layout: tf.RaggedTensor, pools: bool
) -> Tensor:
    """Returns each sample's weighted sum of its items if it `pools`, or else each item's weight.

    The rest are each query's own sums in the first layer, that layer's kernels for h and for q * h, and
    the weights of `score`.
    """
    query_sums, of_item, of_product, *further = rest
    rows = layout.value_rowids()
    with tf.name_scope(PER_ITEM):
        pairs = tf.concat([items, items * tf.gather(queries, rows)], axis=1)
        item_sums = tf.matmul(pairs, tf.concat([of_item, of_product], axis=0))
        scores = score(item_sums + tf.gather(query_sums, rows), *further)
        highest = tf.math.unsorted_segment_max(tf.stop_gradient(scores), rows, layout.nrows())
        raised = tf.exp(scores - tf.gather(highest, rows))
        totals = tf.gather(sum_by_sample(raised, layout=layout), rows)
        weights = tf.cast(raised / totals, items.dtype)
    return sum_by_sample(items * weights, layout=layout) if pools else weights
