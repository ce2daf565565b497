"""The end of a next-item model's export, which ranks all items in stock ops."""

from collections.abc import Callable, Mapping

import tensorflow as tf

from densedemo.arrays import Array, Nest, Tensor
from densedemo.data.renumbering import has_item_ids
from densedemo.data.schema import HISTORY, ITEM_IDS, Schema
from densedemo.data.texts import as_texts
from densedemo.layers.pointwise import unit_length
from densedemo.layers.sampled_softmax import SampledSoftmax
from densedemo.serving.preprocessing import requiring

# A small request must not fill the memory. These bound its attention weights, and its answers.
_MOST_PAIRS, _MOST_ANSWERS = 1 << 26, 1 << 22
_SCORES_AT_ONCE, _ROWS_AT_ONCE = 1 << 22, 1 << 14
_LEFT_OUT = float("-inf")

Find = Callable[[Tensor], tuple[Tensor, Tensor]]  # It gives keys' rows, and whether each has one.


class BestItems:
    """Gives each query's `k` best items, as `top_k` does.

    Attributes:
        keys: those that are ranked. It is empty for a growing table whose keys the data does not number.
        ids: the log's id for each key, if the data has such.
    """

    def __init__(
        self, layer: SampledSoftmax, schema: Schema | None, raw_ids: Mapping[str, Array], k: int
    ) -> None:
        self.layer, self._k = layer, k
        # As a variable, it is no part of the model's fingerprint, so an update need not repeat it.
        self._stored_k = tf.Variable(k, False, dtype=tf.int64)
        self.keys, self._longest = layer.table.fixed_keys, 0
        self.ids: tf.Variable | None = None
        if schema and schema.holds_sequences and schema.key_ranges:
            self.keys, self._longest = range(*schema.key_ranges[0]), schema.max_length
        if has_item_ids(raw_ids):
            self.ids = tf.Variable(as_texts(ITEM_IDS.texts_in(raw_ids)).to_pylist(), False)

    @property
    def safe_samples(self) -> int:
        """So many samples are within the limits of a request, however long they are."""
        return max(min(_MOST_PAIRS // max(self._longest, 1) ** 2, _MOST_ANSWERS // self._k), 1)

    def checked(self, x: Nest) -> Nest:
        """Returns the model's inputs, and fails a request that is too large."""
        if not (self._longest and isinstance(x, Mapping) and HISTORY in x):
            return x
        samples, lengths = x[HISTORY].nrows(), tf.pad(x[HISTORY].row_lengths(), [[0, 1]])
        fits = samples * tf.minimum(tf.reduce_max(lengths), self._longest) ** 2 <= _MOST_PAIRS
        with requiring(
            fits | (samples == 1),
            f"the request's samples times the square of its longest history are over {_MOST_PAIRS:,}",
        ):
            return tf.nest.map_structure(tf.identity, dict(x), expand_composites=True)

    def outputs(self, queries: Tensor, x: Nest, find: Find) -> dict[str, Tensor]:
        """Returns the best "items" and their "scores", of which each sample has `count`, and the "query"."""
        if not self.keys:
            return {"query": queries}
        samples = tf.shape(queries, tf.int64)[0]
        problem = f"the request asks for over {_MOST_ANSWERS:,} items in all"
        shape = tf.stack([samples, self._stored_k])
        with requiring(tf.reduce_prod(shape) <= _MOST_ANSWERS, problem):
            shape = tf.identity(shape)
        keys, scores = self._ranked(queries, self.layer.seen_in(x), find, shape)
        is_item = (scores > _LEFT_OUT) & tf.reduce_any(queries != 0, axis=1, keepdims=True)
        items = keys if self.ids is None else tf.gather(self.ids, keys)
        return {
            "items": tf.where(is_item, items, tf.zeros([], items.dtype)),
            "scores": tf.where(is_item, scores, 0.0),
            "count": tf.reduce_sum(tf.cast(is_item, tf.int64), axis=1),
            "query": queries,
        }

    def _ranked(
        self, queries: Tensor, seen: tf.RaggedTensor | None, find: Find, shape: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Goes through the keys in ascending blocks. TensorFlow's `top_k` gives a tie to the earlier one."""
        size = tf.clip_by_value(_SCORES_AT_ONCE // tf.maximum(shape[0], 1), 1, _ROWS_AT_ONCE)
        k = tf.cast(shape[1], tf.int32)

        def merge(first: Tensor, best_keys: Tensor, best: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            end = tf.minimum(first + size, self.keys.stop)
            rows, found = find(tf.range(first, end))
            rows = unit_length(rows) if self.layer.cosine else rows
            scores = tf.where(found, tf.matmul(queries, rows, transpose_b=True), _LEFT_OUT)
            if seen is not None:
                keys = tf.cast(seen.values, tf.int64)
                places = tf.stack([tf.cast(seen.value_rowids(), tf.int64), keys - first], axis=1)
                places = tf.boolean_mask(places, (keys >= first) & (keys < end))
                blanks = tf.fill(tf.shape(places)[:1], _LEFT_OUT)
                scores = tf.tensor_scatter_nd_update(scores, places, blanks)
            best, columns = tf.math.top_k(tf.concat([best, scores], 1), k)
            earlier = tf.gather(best_keys, tf.minimum(columns, k - 1), batch_dims=1)
            later = first + tf.cast(columns - k, tf.int64)
            return end, tf.where(columns < k, earlier, later), best

        start = tf.constant(self.keys.start, tf.int64)
        matrix = tf.TensorShape([None, None])
        empty = (tf.fill(shape, value) for value in (start, _LEFT_OUT))
        _, keys, scores = tf.while_loop(
            lambda first, *_: first < self.keys.stop,
            merge,
            (start, *empty),
            shape_invariants=(start.shape, matrix, matrix),
            parallel_iterations=1,
        )
        return keys, scores
