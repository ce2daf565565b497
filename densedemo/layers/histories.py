"""What a next-item model does to a history before its blocks."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from densedemo import limits
from densedemo.arrays import Tensor
from densedemo.errors import DenseDemoError
from densedemo.layers.collectives import report_anywhere
from densedemo.layers.sequences import Masks, SequenceLayer, places_in
from densedemo.layers.shapes import Shape


@keras.saving.register_keras_serializable(package="densedemo")
class ShiftedHistory(SequenceLayer):
    """Takes `[history]`, which is ragged keys, and gives `[past, following]`, which are equally long.

    In training, `following` has the newest `max_length` items that have one before them, and `past` has the
    item before each. Otherwise both have the newest `max_length` items. Further lists of integers, such as
    times, are cut as `past` is, and come after `following`.

    Example:
        history = keras.Input((None,), dtype="int64", ragged=True)
        past, following = densedemo.ShiftedHistory(200)([history])
    """

    def __init__(self, max_length: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        limits.NNZ.check_count(max_length, "max_length")
        self.max_length = max_length

    def compute_output_spec(
        self, lists: Sequence[keras.KerasTensor], training: bool | None = None
    ) -> list[keras.KerasTensor]:
        if not isinstance(lists, Sequence) or any(len(each.shape) != 2 for each in lists):
            raise DenseDemoError(f"layer {self.name!r} takes a list of ragged [samples, length].")
        shape = lists[0].shape[0], None
        return [keras.KerasTensor(shape, "int64", ragged=True) for _ in range(len(lists) + 1)]

    @tf.autograph.experimental.do_not_convert
    def call(self, lists: Sequence[Tensor], training: bool | None = None) -> list[tf.RaggedTensor]:
        history, shift = lists[0], int(bool(training))
        if not isinstance(history, tf.RaggedTensor):
            raise DenseDemoError(
                f"layer {self.name!r} takes ragged histories. tf.RaggedTensor.from_tensor(keys, "
                "padding=0) makes them of padded ones."
            )
        history = history.with_row_splits_dtype(tf.int64)
        ends = history.row_limits() - shift
        lengths = tf.clip_by_value(history.row_lengths() - shift, 0, self.max_length)
        past = tf.ragged.range(ends - lengths, ends)
        keys = tf.cast(history.values, tf.int64)
        columns = [tf.gather(keys, past.values), tf.gather(keys, past.values + shift)]
        for further in lists[1:]:
            values = self.integers_beside(history, further, None, "further lists")
            columns.append(tf.gather(values, past.values))
        return list(map(past.with_values, columns))

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {"max_length": self.max_length}


@keras.saving.register_keras_serializable(package="densedemo")
class AddPositions(SequenceLayer):
    """Takes `[sequences]`, multiplies each item by the root of the width, and adds its position's vector.

    Positions count from a sequence's first item. A sequence of over `max_length` items fails the step.

    Example:
        items = densedemo.AddPositions(200)([keras.Input((None, 64), ragged=True)])
    """

    def __init__(self, max_length: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        limits.NNZ.check_count(max_length, "max_length")
        self.max_length = max_length

    def build(self, shapes: Sequence[Shape]) -> None:
        if not isinstance(shapes[0], Sequence | tf.TensorShape) or not (width := shapes[0][-1]):
            raise DenseDemoError(f"layer {self.name!r} takes a list: [samples, length, width].")
        initializer = keras.initializers.TruncatedNormal(0, width**-0.5)
        self.positions = self.add_weight((self.max_length, width), initializer, name="positions")

    def compute_output_spec(
        self, inputs: Sequence[keras.KerasTensor], mask: Masks = None
    ) -> keras.KerasTensor:
        return self.ragged_spec(inputs[0].shape[0], inputs[0].shape[-1])

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Sequence[Tensor], mask: Masks = None) -> tf.RaggedTensor:
        sequences = self.ragged(inputs, mask, 0)
        places = places_in(sequences)
        report_anywhere(
            tf.reduce_any(places >= self.max_length),
            f"layer {self.name!r} has {self.max_length} positions, and a sequence is longer. Cut the "
            "histories with densedemo.ShiftedHistory.",
        )
        positions = tf.convert_to_tensor(self.positions)
        added = tf.gather(positions, tf.minimum(places, self.max_length - 1))
        return sequences.with_values(sequences.values * positions.shape[1] ** 0.5 + added)

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {"max_length": self.max_length}
