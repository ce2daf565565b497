"""The blocks of SASRec and of HSTU. In both, an item sees only itself and the items before it."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from densedemo import limits
from densedemo.arrays import Tensor
from densedemo.errors import DenseDemoError
from densedemo.layers.dense import dense
from densedemo.layers.dropout import Dropout
from densedemo.layers.pointwise import silu, standardized
from densedemo.layers.self_attention import TIME_BUCKETS, hstu_attention, softmax_attention
from densedemo.layers.sequences import Masks, SequenceLayer, affine
from densedemo.layers.shapes import Shape, describe_shapes

_SMALL_WEIGHTS = 0.02  # the standard deviation with which HSTU's first layer and biases start


class _Block(SequenceLayer):
    """The base of a layer that takes a list whose first entry is sequences, and gives others like them."""

    def __init__(self, heads: int, dropout: float, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self._check_units([heads])
        self.heads = heads
        self.dropout = dropout

    def _width_of(self, shapes: Sequence[Shape], forms: Sequence[list[int]], wanted: str) -> int:
        """Returns the items' width. `forms` has the ranks that the inputs may have."""
        is_list = all(isinstance(shape, Sequence | tf.TensorShape) for shape in shapes)
        if not is_list or [len(shape) for shape in shapes] not in forms:
            given = describe_shapes(shapes) if is_list else "a lone tensor"
            raise DenseDemoError(
                f"layer {self.name!r} takes a list: {wanted}. It was given {given}."
            )
        width = shapes[0][-1]
        if not width or width % self.heads:
            raise DenseDemoError(
                f"layer {self.name!r} cannot divide a width of {width} among {self.heads} heads."
            )
        return width

    def compute_output_spec(
        self, inputs: Sequence[keras.KerasTensor], training: bool | None = None, mask: Masks = None
    ) -> keras.KerasTensor:
        return self.ragged_spec(inputs[0].shape[0], inputs[0].shape[-1])

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {"heads": self.heads, "dropout": self.dropout}


@keras.saving.register_keras_serializable(package="densedemo")
class SASRecBlock(_Block):
    """SASRec's causal Transformer block. It takes `[sequences]`, and gives ragged ones of the same shape.

    With `q = LayerNorm(x)` and `y = LayerNorm(q + Attention(q, x, x))`, the output is
    `y + dropout(dropout(ReLU(y W1 + b1)) W2 + b2)`. Dropout also applies to the attention's weights.

    Args:
        units: those of the ReLU layer. By default they are as many as the width.

    Example:
        states = densedemo.SASRecBlock(heads=2)([keras.Input((None, 64), ragged=True)])
    """

    def __init__(
        self, heads: int = 1, dropout: float = 0.2, units: int | None = None, **kwargs: object
    ) -> None:
        super().__init__(heads, dropout, **kwargs)
        self._check_units([1 if units is None else units])
        self.units = units
        self.of_weights, self.of_hidden, self.of_output = (Dropout(dropout) for _ in range(3))

    def build(self, shapes: Sequence[Shape]) -> None:
        width = self._width_of(shapes, [[3]], "sequences [samples, length, width]")
        self.projections = self.add_dense("projections", width, 3 * width)
        self.attended = self.add_dense("attended", width, width)
        self.hidden = self.add_dense("hidden", width, self.units or width)
        self.last = self.add_dense("last", self.units or width, width)

    @tf.autograph.experimental.do_not_convert
    def call(
        self, inputs: Sequence[Tensor], training: bool | None = None, mask: Masks = None
    ) -> tf.RaggedTensor:
        sequences = self.ragged(inputs, mask, 0)
        items, rate = sequences.values, self.dropout if training else 0.0
        normal = standardized(items)
        kernels, biases = (tf.split(weight, 3, axis=-1) for weight in self.projections)
        attended = softmax_attention(
            *map(affine, (normal, items, items), kernels, biases),
            layout=sequences,
            heads=self.heads,
            rate=rate,
            seeds=self.of_weights.draw([tf.shape(items)[0], self.heads]) if rate else None,
        )
        mixed = standardized(normal + affine(attended, *self.attended))
        hidden = self.of_hidden(dense(mixed, *self.hidden, activation="relu"), training=training)
        change = self.of_output(affine(hidden, *self.last), training=training)
        return sequences.with_values(mixed + tf.cast(change, mixed.dtype))

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {"units": self.units}


@keras.saving.register_keras_serializable(package="densedemo")
class HSTUBlock(_Block):
    """HSTU's block. It takes `[sequences]` or `[sequences, times]`, and gives ragged sequences.

    With `U, V, Q, K = split(SiLU(LayerNorm(x) W1))` and `A = SiLU(Q Kᵀ + bias) / max_length`, the output is
    `x + dropout(U * LayerNorm(A V)) W2 + b`. A bias is learnt for each distance between two items. With
    times, which are integers in any one unit, another is learnt for each of 128 logarithmic buckets of the
    time between them.

    Args:
        max_length: the number of distances that have a bias. Longer ones share the last.

    Example:
        items, times = keras.Input((None, 64), ragged=True), keras.Input((None,), dtype="int64", ragged=True)
        states = densedemo.HSTUBlock(max_length=200)([items, times])
    """

    def __init__(
        self, max_length: int, heads: int = 1, dropout: float = 0.2, **kwargs: object
    ) -> None:
        super().__init__(heads, dropout, **kwargs)
        limits.NNZ.check_count(max_length, "max_length")
        self.max_length = max_length
        self.of_gated = Dropout(dropout)

    def build(self, shapes: Sequence[Shape]) -> None:
        wanted = "sequences [samples, length, width], and perhaps their times [samples, length]"
        width = self._width_of(shapes, [[3], [3, 2]], wanted)

        def small(name: str, *shape: int) -> keras.Variable:
            initializer = keras.initializers.RandomNormal(0, _SMALL_WEIGHTS)
            return self.add_weight(shape, initializer, name=name)

        self.projections = small("projections", width, 4 * width)
        self.biases = [small("distance_bias", self.max_length)]
        if len(shapes) > 1:
            self.biases.append(small("time_bias", TIME_BUCKETS))
        self.last = self.add_dense("last", width, width)

    @tf.autograph.experimental.do_not_convert
    def call(
        self, inputs: Sequence[Tensor], training: bool | None = None, mask: Masks = None
    ) -> tf.RaggedTensor:
        sequences = self.ragged(inputs, mask, 0)
        items, times = sequences.values, None
        if len(inputs) != len(self.biases):
            raise DenseDemoError(f"layer {self.name!r} takes times in every call, or in none.")
        if len(inputs) > 1:
            times = self.integers_beside(sequences, inputs[1], mask and mask[0], "times")
        normal = standardized(items)
        gates, values, queries, keys = (
            silu(dense(normal, kernel, activation="linear"))
            for kernel in tf.split(self.projections, 4, axis=1)
        )
        attended = hstu_attention(
            queries, keys, values, *self.biases, layout=sequences, heads=self.heads, times=times
        )
        gated = self.of_gated(gates * standardized(attended), training=training)
        return sequences.with_values(items + affine(tf.cast(gated, items.dtype), *self.last))

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {"max_length": self.max_length}
