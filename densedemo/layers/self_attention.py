"""Causal self-attention over ragged sequences.

The fused ops, on a CPU and in CUDA, keep no matrix of length by length. Their twins pad the sequences to the
batch's longest, and keep one for each sample.
"""

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.embedding.lookup.sequences import padded
from densedemo.kernels.compiled.layers import FusedLayers
from densedemo.layers.dropout import dropped
from densedemo.layers.fusion import twin_of
from densedemo.layers.sequences import unpadded

TIME_BUCKETS = 128
# Where each bucket of elapsed time but the first begins. Each power of two has two: 1, 2, 3, 4, 6, 8, 12...
_BUCKET_EDGES = (1, *(half << power for power in range(62) for half in (2, 3)))


@twin_of(FusedLayers.softmax_attention, has_cuda_kernel=True)
def softmax_attention(
    *operands: Tensor,
    layout: tf.RaggedTensor,
    heads: int,
    rate: float,
    seeds: Tensor | None,
) -> Tensor:
    """Returns for each item a mean of the values up to its own, weighed by a softmax.

    The queries, keys and values are `[items, heads * width]`. With a `rate`, dropout applies to the weights,
    and `seeds` is `[items, heads]`.
    """
    queries, keys, values = operands
    scores = tf.cast(_products(queries, keys, layout, heads), tf.float32)
    scores *= (queries.shape[1] // heads) ** -0.5
    weights = tf.nn.softmax(tf.where(_distances(scores) >= 0, scores, float("-inf")))
    if rate:
        by_head = tf.transpose(padded(layout.with_values(seeds)), [0, 2, 1])
        weights = dropped(weights, seeds=by_head, rate=rate)
    return _weighted_sums(weights, values, layout)


@twin_of(FusedLayers.hstu_attention, has_cuda_kernel=True)
def hstu_attention(
    *operands: Tensor,
    layout: tf.RaggedTensor,
    heads: int,
    times: Tensor | None,
) -> Tensor:
    """Returns for each item the sum of `SiLU(query · key + biases) / N` times the values up to its own.

    `of_distance` has N biases, the last of which also serves any longer distance. With the items' `times`,
    `of_time` has one for each bucket of the time between two items.
    """
    queries, keys, values, of_distance, *of_time = operands
    scores = _products(queries, keys, layout, heads)
    distances, longest = _distances(scores), of_distance.shape[0]
    scores += tf.gather(of_distance, tf.clip_by_value(distances, 0, longest - 1))
    if of_time:
        moments = padded(layout.with_values(times))[:, tf.newaxis]
        elapsed = tf.abs(moments[..., tf.newaxis] - moments[:, :, tf.newaxis])
        edges = tf.constant(_BUCKET_EDGES, tf.int64)
        buckets = tf.searchsorted(edges, tf.reshape(elapsed, [-1]), "right")
        scores += tf.reshape(tf.gather(of_time[0], buckets), tf.shape(elapsed))
    weights = tf.where(distances >= 0, scores * tf.sigmoid(scores), tf.zeros([], scores.dtype))
    return _weighted_sums(weights, values, layout) / longest


def _by_head(rows: Tensor, layout: tf.RaggedTensor, heads: int) -> Tensor:
    """Returns `[samples, heads, length, width]`."""
    split = tf.reshape(rows, [-1, heads, rows.shape[1] // heads])
    return tf.transpose(padded(layout.with_values(split)), [0, 2, 1, 3])


def _products(queries: Tensor, keys: Tensor, layout: tf.RaggedTensor, heads: int) -> Tensor:
    return tf.matmul(*(_by_head(rows, layout, heads) for rows in (queries, keys)), transpose_b=True)


def _distances(scores: Tensor) -> Tensor:
    """Returns how far each query comes after each key."""
    places = tf.range(tf.shape(scores)[-1])
    return places[:, tf.newaxis] - places


def _weighted_sums(weights: Tensor, values: Tensor, layout: tf.RaggedTensor) -> Tensor:
    sums = tf.matmul(tf.cast(weights, values.dtype), _by_head(values, layout, weights.shape[1]))
    return tf.reshape(unpadded(tf.transpose(sums, [0, 2, 1, 3]), layout), [-1, values.shape[1]])
