"""The top of a next-item model: a softmax over each position's own item and some of a table's others."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from densedemo import limits
from densedemo.arrays import Nest, Tensor
from densedemo.embedding.context import current
from densedemo.embedding.layer import Embedding
from densedemo.embedding.placeholder import current_placeholder
from densedemo.embedding.store.key_ring import SAMPLED_KEYS
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError, SharedError
from densedemo.kernels.compiled.layers import FusedLayers
from densedemo.layers import draws
from densedemo.layers.collectives import all_gather, global_mean, keras_step, refuse_accumulation
from densedemo.layers.fusion import twin_of
from densedemo.layers.pointwise import unit_length
from densedemo.layers.preprocessing import layers_in
from densedemo.layers.retrieval import DECAY, LOG_PROBABILITY, RetrievalLoss, count_items
from densedemo.layers.sequences import Masks, SequenceLayer, sum_by_sample
from densedemo.layers.shapes import Shape, describe_shapes, with_rows

SAMPLINGS = ("uniform", "frequency")
_COUNTERS = 4_194_301  # for a growing table; it is a prime
_NO_SHARE = float("-inf")  # the logit of a negative that does not count


@keras.saving.register_keras_serializable(package="densedemo")
class SampledSoftmax(SequenceLayer):
    """Takes `[queries, positives]`, and learns to tell each query's own item from a table's other keys.

    The queries are sequences `[samples, length, width]` with a positive key for each position, or
    `[samples, width]` with one for each sample. The output is a dict. Its "query" is each sample's last
    query, for `top_k`. In training, the mean of its "log_probability" over the global batch's samples is
    that of the positives over its positions; otherwise it is NaN. `SampledSoftmaxLoss` takes the dict.

    A step looks up one pool of up to 8,192 keys, which is the whole of a smaller table, and each position
    picks its negatives from that. They follow the seed, the step and the position's place in the global
    batch. A copy of its positive never counts.

    Args:
        negatives: how many each position picks, with replacement.
        temperature, cosine: a logit is the cosine, or else the dot product, over the temperature.
        sampling: "uniform" draws from the keys that have rows. "frequency" draws from the global batch's
            positives, and lowers each logit by the logarithm of how often its item has come up (log-Q).
        shared: give all positions the same negatives, which is faster, and learns less in a step.
        seen: the model's input that has each sample's seen keys. Evaluation, `predict` and an export leave
            those out when they rank the table.
        counters: how many counters "frequency" hashes the keys into: by default one for each row of a fixed
            table, and else about four million. Items that share one seem more frequent than they are.

    Example:
        states = keras.Input((None, 32), ragged=True)
        following = keras.Input((None,), dtype="int64", ragged=True)
        outputs = densedemo.SampledSoftmax(items, negatives=128)([states, following])
    """

    draws_for_global_batch = True  # All workers keep the same seed for it; see seeds.py.

    def __init__(
        self,
        table: Table,
        negatives: int = 128,
        temperature: float = 0.05,
        *,
        cosine: bool = True,
        sampling: str = "uniform",
        shared: bool = False,
        seen: str | None = None,
        counters: int | None = None,
        seed: int | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        _check_arguments(table, negatives, temperature, sampling)
        self.table = table
        self.negatives = negatives
        self.temperature = temperature
        self.cosine = cosine
        self.sampling = sampling
        self.shared = shared
        self.seen = seen
        self.counters = counters
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.lookup = Embedding(table, name=f"{self.name}_items", dtype="float32")

    def build(self, shapes: Sequence[Shape]) -> None:
        is_pair = len(shapes) == 2 and isinstance(shapes[0], Sequence | tf.TensorShape)
        ranks = [len(shape) for shape in shapes] if is_pair else []
        is_column = ranks == [2, 2] and shapes[1][1] == 1
        if not (is_column or ranks in ([3, 2], [2, 1])) or shapes[0][-1] != self.table.width:
            raise DenseDemoError(
                f"layer {self.name!r} takes a list of queries of width {self.table.width}, and a key "
                f"for each, not {describe_shapes(shapes) if is_pair else shapes}."
            )
        if self.sampling == "frequency":
            counters = self.counters or self.table.rows or _COUNTERS
            self.counts = self.add_weight((counters,), "zeros", trainable=False, name="counts")

    def compute_output_spec(
        self, inputs: Sequence[keras.KerasTensor], training: bool | None = None, mask: Masks = None
    ) -> dict[str, keras.KerasTensor]:
        samples = inputs[0].shape[0]
        shapes = {"query": (samples, self.table.width), LOG_PROBABILITY: (samples, 1)}
        return {name: keras.KerasTensor(shape, "float32") for name, shape in shapes.items()}

    @tf.autograph.experimental.do_not_convert
    def call(
        self, inputs: Sequence[Tensor], training: bool | None = None, mask: Masks = None
    ) -> dict[str, Tensor]:
        given, positives = inputs
        is_one_each = len(given.shape) == 2
        if is_one_each:
            splits = tf.range(tf.shape(given, tf.int64)[0] + 1)
            given = tf.RaggedTensor.from_row_splits(given, splits, validate=False)
            positives = given.with_values(tf.reshape(positives, [-1]))
        queries = self.ragged([given], mask, 0)
        last = self._scaled(_last_of_each(queries))
        if not training:
            if keras_step():
                raise DenseDemoError(
                    "a SampledSoftmax has a loss only in training, so Keras cannot validate the model. "
                    "Use densedemo.Trainer.evaluate, which ranks each sample's held-out item."
                )
            return {"query": last, LOG_PROBABILITY: last[:, :1] * float("nan")}
        keys = self.integers_beside(queries, positives, mask and mask[0], "positives")
        sums = sum_by_sample(self._by_position(queries.values, keys), layout=queries)
        if not is_one_each:
            refuse_accumulation("the mean over all positions")
            sums = tf.math.divide_no_nan(sums, global_mean(queries.row_lengths()))
        return {"query": last, LOG_PROBABILITY: -sums}

    def seen_in(self, x: Nest) -> tf.RaggedTensor | None:
        """Returns the keys to leave out when the table is ranked for these inputs of the model."""
        if self.seen is None:
            return None
        keys = x.get(self.seen) if isinstance(x, Mapping) else None
        if not (
            isinstance(keys, tf.RaggedTensor) and keys.shape.rank == 2 and keys.dtype.is_integer
        ):
            raise SharedError(
                f"layer {self.name!r} has seen={self.seen!r}, so the model's inputs must be a dict that "
                "has ragged integer keys under that name."
            )
        return keys

    def _scaled(self, vectors: Tensor) -> Tensor:
        return unit_length(vectors) if self.cosine else vectors

    def _by_position(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Returns the cross-entropy of each position, `[positions, 1]`."""
        step = draws.next_bits(self.seed_generator)
        pool, biases, own_biases = self._pool(step, keys)
        vectors = self._scaled(self.lookup(tf.concat([keys, pool], 0), training=True))
        positives, rows = tf.split(vectors, [tf.size(keys), tf.size(pool)])
        # An empty pool gets an entry that counts for nothing, and that no table is asked for.
        count = tf.maximum(tf.size(pool), 1)
        biases = tf.where(tf.size(pool) > 0, with_rows(biases, count), _NO_SHARE)
        pool, rows = with_rows(pool, count), with_rows(rows, count)
        scaled = self._scaled(queries) / self.temperature
        operands = scaled, positives, own_biases[:, tf.newaxis], rows, biases[:, tf.newaxis]
        if self.shared:
            return _cross_entropies(*operands, keys=keys, pool=pool)
        seeds = draws.for_batch(~step, [tf.size(keys)])
        return _picked(*operands, count=self.negatives, seeds=seeds, keys=keys, pool=pool)

    def _pool(self, step: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the keys to pick negatives from, their logits' biases, and those of the positives."""
        table, size = self.table, self.negatives if self.shared else SAMPLED_KEYS
        bits = draws.along_axis(step, size)

        def drawn_from(source: Tensor) -> Tensor:
            """Returns `size` of these keys, or none if there are none."""
            count = tf.size(source, tf.int64)
            return tf.gather(source, draws.below(bits[: count * size], tf.maximum(count, 1)))

        if self.sampling == "frequency":
            positives = all_gather(keys)
            pool, log_count = drawn_from(positives), count_items(self.counts, positives, DECAY)
            return pool, -log_count(pool), -log_count(keys)
        if not table.rows:
            pool = drawn_from(self._some_keys(step)) if self.shared else self._some_keys(step)
        elif self.shared or table.rows > SAMPLED_KEYS:
            pool = table.first_key + draws.below(bits, table.rows)
        else:
            pool = tf.constant(np.array(table.fixed_keys))
        return pool, tf.zeros_like(pool, tf.float32), tf.zeros_like(keys, tf.float32)

    def _some_keys(self, step: Tensor) -> Tensor:
        """Returns a growing table's keys, or a random part of them. While a model is built it has none."""
        if current_placeholder():
            return tf.zeros([0], tf.int64)
        sample_keys = current().engine.sample_keys
        assert sample_keys, "an engine with growing tables can sample their keys"
        return sample_keys(self.table, step)

    def get_config(self) -> dict[str, object]:
        names = (
            "negatives",
            "temperature",
            "cosine",
            "sampling",
            "shared",
            "seen",
            "counters",
            "seed",
        )
        settings = {name: getattr(self, name) for name in names}
        return super().get_config() | settings | {"lookup": self.lookup.get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SampledSoftmax":
        config = dict(config)
        return cls(Embedding.from_config(config.pop("lookup")).tables[0], **config)


@keras.saving.register_keras_serializable(package="densedemo")
class SampledSoftmaxLoss(RetrievalLoss):
    """The loss for the outputs of `SampledSoftmax`: the mean over the global batch's positions.

    Training ignores the label. In evaluation it is the key of each sample's held-out item, which is ranked
    among the whole table. Under `model.fit`, compile the loss as `{"log_probability": loss}`.

    Example:
        losses = {"log_probability": densedemo.SampledSoftmaxLoss()}
    """

    kind = "next_item"

    def call(self, y_true: Tensor, y_pred: Tensor | dict[str, Tensor]) -> Tensor:
        return -(y_pred[LOG_PROBABILITY] if isinstance(y_pred, dict) else y_pred)[:, 0]


def sampled_softmax_of(model: keras.Model) -> SampledSoftmax | None:
    """Returns the `SampledSoftmax` that says what to rank, or None if it is no next-item model."""
    layers = [layer for layer in layers_in(model) if isinstance(layer, SampledSoftmax)]
    if len({(layer.table, layer.cosine, layer.seen) for layer in layers}) > 1:
        raise SharedError(
            f"the layers {', '.join(layer.name for layer in layers)} rank in different ways, and it is "
            "not known whose query the model gives. Make a keras.Model with only that layer's output."
        )
    return next(iter(layers), None)


def _check_arguments(table: Table, negatives: int, temperature: float, sampling: str) -> None:
    if not isinstance(table, Table):
        raise DenseDemoError(f"SampledSoftmax takes the items' densedemo.Table, not {table!r}.")
    limits.NEGATIVES.check_count(negatives, "negatives")
    if not 0 < temperature < math.inf:
        raise DenseDemoError(f"a temperature must be above 0, not {temperature}.")
    if sampling not in SAMPLINGS:
        raise DenseDemoError(f"sampling must be uniform or frequency, not {sampling!r}.")
    if sampling == "uniform" and table.has_lifetimes:
        raise DenseDemoError(
            f"table {table.name!r} admits or drops keys by how they are looked up, and uniform negatives "
            "would look all of them up. Draw by frequency (--sequence_sampling frequency)."
        )


def _last_of_each(sequences: tf.RaggedTensor) -> Tensor:
    """Returns each sample's last item, or zeros if it has none."""
    places = tf.where(sequences.row_lengths() > 0, sequences.row_limits(), tf.zeros([], tf.int64))
    return tf.gather(tf.pad(sequences.values, [[1, 0], [0, 0]]), places)


@twin_of(FusedLayers.sampled_softmax)
def _picked(*operands: Tensor, count: int, seeds: Tensor, keys: Tensor, pool: Tensor) -> Tensor:
    """Returns `_cross_entropies` with `count` negatives for each position, which its seed picks."""
    picks = tf.cast(draws.column_bits(seeds, count), tf.int64) * tf.size(pool, tf.int64) // 2**32
    return _cross_entropies(*operands, keys=keys, pool=pool, picks=picks)


def _cross_entropies(
    *operands: Tensor, keys: Tensor, pool: Tensor, picks: Tensor | None = None
) -> Tensor:
    """Returns each position's loss against the whole pool, or against its own `picks` of it.

    The biases are columns. `keys` are those of the positives.
    """
    queries, positives, own_biases, rows, biases = operands
    logits, biases = tf.matmul(queries, rows, transpose_b=True), biases[:, 0]
    if picks is not None:
        logits = tf.gather(logits, picks, batch_dims=1)
        biases, pool = tf.gather(biases, picks), tf.gather(pool, picks)
    others = tf.where(tf.equal(keys[:, tf.newaxis], pool), _NO_SHARE, logits + biases)
    own = tf.reduce_sum(queries * positives, axis=1, keepdims=True) + own_biases
    return -tf.nn.log_softmax(tf.concat([own, others], 1))[:, :1]
