"""Layers on ragged sequences `[samples, None, width]`. They cost by the items that there are.

Each also takes padded sequences with Keras's mask, and drops the padding first.
"""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from densedemo.embedding.lookup.sequences import PER_ITEM
from densedemo.errors import DenseDemoError
from densedemo.layers.collectives import report_anywhere


class SequenceLayer(keras.layers.Layer):
    """Takes a list of inputs. Its outputs have no mask, as they are ragged or pooled."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_jit = False

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> None:
        return None

    def ragged_spec(self, samples: int | None, width: int) -> keras.KerasTensor:
        return keras.KerasTensor((samples, None, width), self.compute_dtype, ragged=True)

    def ragged(self, inputs: Sequence[Any], masks: Any, i: int) -> tf.RaggedTensor:
        """Input i, without any padding."""
        given, mask = inputs[i], masks[i] if masks else None
        if len(given.shape) != 3:
            raise DenseDemoError(
                f"input {i + 1} of layer {self.name!r} must be sequences [samples, length, width], not "
                f"{tuple(given.shape)}. Look its keys up without a combiner."
            )
        if not isinstance(given, tf.RaggedTensor):
            whole = mask is None
            given = (
                tf.RaggedTensor.from_tensor(given) if whole else tf.ragged.boolean_mask(given, mask)
            )
        return tf.cast(given.with_row_splits_dtype(tf.int64), self.compute_dtype)

    def add_dense(self, name: str, inputs: int, units: int) -> tuple[Any, Any]:
        kernel = self.add_weight((inputs, units), "glorot_uniform", name=f"{name}_kernel")
        return kernel, self.add_weight((units,), "zeros", name=f"{name}_bias")


def affine(rows: tf.Tensor, kernel: Any, bias: Any) -> tf.Tensor:
    """For rows whose number changes in each step.

    The added axis keeps TensorFlow from fusing the two ops, for which oneDNN holds memory by shape.
    """
    kernel, bias = (tf.cast(tf.convert_to_tensor(each), rows.dtype) for each in (kernel, bias))
    return tf.squeeze(tf.expand_dims(tf.matmul(rows, kernel), 1) + bias, 1)


def sum_by_sample(sequences: tf.RaggedTensor, items: tf.Tensor) -> tf.Tensor:
    """`items` has a row for each of theirs."""
    return tf.math.unsorted_segment_sum(items, sequences.value_rowids(), sequences.nrows())


@keras.saving.register_keras_serializable(package="densedemo")
class SequenceSum(SequenceLayer):
    """From `[sequences]` to the sum of each sample's items."""

    def compute_output_spec(self, inputs: Sequence[Any], mask: Any = None) -> keras.KerasTensor:
        return keras.KerasTensor((inputs[0].shape[0], inputs[0].shape[-1]), self.compute_dtype)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Sequence[Any], mask: Any = None) -> tf.Tensor:
        sequences = self.ragged(inputs, mask, 0)
        return sum_by_sample(sequences, sequences.values)


@keras.saving.register_keras_serializable(package="densedemo")
class JoinSequences(SequenceLayer):
    """Puts the items of several sequences side by side, such as a history's items and their categories.

    Args:
        names: of the sequences, for the error that unequal lengths give.
    """

    def __init__(self, names: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.names = tuple(names)

    def compute_output_spec(self, inputs: Sequence[Any], mask: Any = None) -> keras.KerasTensor:
        return self.ragged_spec(inputs[0].shape[0], sum(each.shape[-1] for each in inputs))

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Sequence[Any], mask: Any = None) -> tf.RaggedTensor:
        first, *others = (self.ragged(inputs, mask, i) for i in range(len(inputs)))
        if not others:
            return first
        differ = [tf.reduce_any(tf.not_equal(each.row_splits, first.row_splits)) for each in others]
        report_anywhere(
            tf.reduce_any(differ),
            f"the lists {' and '.join(self.names) or f'of layer {self.name}'} are read item by item, "
            "but a sample has them in different lengths. If they do not belong together, name the "
            "history with --history.",
        )
        count = tf.shape(first.values)[0]

        def as_many(items: tf.Tensor) -> tf.Tensor:
            """Until all workers know, the step goes on."""
            return tf.pad(items[:count], [[0, tf.maximum(count - tf.shape(items)[0], 0)], [0, 0]])

        with tf.name_scope(PER_ITEM):
            joined = tf.concat([first.values, *(as_many(each.values) for each in others)], axis=1)
        return first.with_values(tf.ensure_shape(joined, [None, sum(s.shape[-1] for s in inputs)]))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"names": list(self.names)}


@keras.saving.register_keras_serializable(package="densedemo")
class TargetAttention(SequenceLayer):
    """DIN's attention: from `[query, history]` to the sum of the history's items, weighed by the query.

    Each item h is scored from `[q, h, q - h, q * h]` through layers of sigmoid `units`, and a softmax
    over its sample's items gives the weights. An empty history gives zeros.

    Args:
        return_weights: give those, as sequences of width 1, in place of the sum.

    Example:
        vectors = densedemo.Embedding([items, items], ragged=True)([item, history])
        interest = densedemo.TargetAttention()(vectors)
    """

    def __init__(
        self, units: Sequence[int] = (80, 40), return_weights: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.units, self.return_weights = tuple(units), return_weights

    def build(self, shapes: Sequence[Any]) -> None:
        if [len(shape) for shape in shapes] != [2, 3] or shapes[0][-1] != shapes[1][-1]:
            raise DenseDemoError(
                f"layer {self.name!r} takes a query [samples, width] and a history [samples, length, "
                f"width] of the same width, not {', '.join(str(tuple(shape)) for shape in shapes)}."
            )
        sizes = 4 * shapes[0][-1], *self.units
        self.hidden = [
            self.add_dense(f"hidden_{i}", *sizes[i : i + 2]) for i in range(len(self.units))
        ]
        self.score = self.add_weight((sizes[-1], 1), "glorot_uniform", name="score")

    def compute_output_spec(self, inputs: Sequence[Any], mask: Any = None) -> keras.KerasTensor:
        if self.return_weights:
            return self.ragged_spec(inputs[0].shape[0], 1)
        return keras.KerasTensor(inputs[0].shape, self.compute_dtype)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Sequence[Any], mask: Any = None) -> Any:
        query, history = inputs[0], self.ragged(inputs, mask, 1)
        items, rows, (kernel, bias) = history.values, history.value_rowids(), self.hidden[0]
        # The first layer is linear in q and in h, so the query's part is computed once a sample.
        of_q, of_h, of_difference, of_product = tf.split(tf.cast(kernel, items.dtype), 4)
        by_sample = affine(query, of_q + of_difference, bias)
        with tf.name_scope(PER_ITEM):
            pairs = tf.concat([items, items * tf.gather(query, rows)], axis=1)
            by_item = tf.matmul(pairs, tf.concat([of_h - of_difference, of_product], axis=0))
            hidden = tf.sigmoid(by_item + tf.gather(by_sample, rows))
            for layer in self.hidden[1:]:
                hidden = tf.sigmoid(affine(hidden, *layer))
            scores = tf.cast(tf.matmul(hidden, tf.cast(self.score, items.dtype)), tf.float32)
            highest = tf.math.unsorted_segment_max(tf.stop_gradient(scores), rows, history.nrows())
            raised = tf.exp(scores - tf.gather(highest, rows))
            weights = tf.cast(raised / tf.gather(sum_by_sample(history, raised), rows), items.dtype)
        if self.return_weights:
            return history.with_values(weights)
        return sum_by_sample(history, items * weights)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "units": list(self.units),
            "return_weights": self.return_weights,
        }
