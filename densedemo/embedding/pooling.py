"""The combiners, and packed requests taken apart, in stock TensorFlow ops."""

import tensorflow as tf

from densedemo.comm import int64_ops
from densedemo.embedding.request import AnyRequest, Request


def unpack(request: AnyRequest, gradient: tf.Tensor) -> list[tuple[Request, tf.Tensor]]:
    """A request for each feature, with its columns of the output's gradient."""
    if isinstance(request, Request):
        return [(request, gradient)]
    bags, sizes = tf.shape(gradient)[0], request.bag_sizes
    keys = int64_ops.split(tf.reshape(request.keys, [-1]), bags * list(sizes), len(sizes))
    columns = tf.split(gradient, [table.width for table in request.tables], axis=1)
    return [
        (Request(table, own, even_splits(bags, size), None, request.combiner, size), part)
        for table, own, size, part in zip(request.tables, keys, sizes, columns, strict=True)
    ]


def even_splits(bags: tf.Tensor, size: tf.Tensor | int) -> tf.Tensor:
    return tf.cast(tf.range(bags + 1) * size, tf.int64)


def bag_of_key(request: Request) -> tf.Tensor:
    numbers = tf.range(tf.cast(tf.size(request.keys), tf.int64))
    return tf.searchsorted(request.splits, numbers, side="right", out_type=tf.int64) - 1


def bag_factors(request: Request) -> tf.Tensor:
    """What "mean" or "sqrtn" multiplies each bag's sum by. A bag whose weights come to nothing gets 0."""
    splits, weights, mean = request.splits, request.weights, request.combiner == "mean"
    assert splits is not None
    if weights is None:
        totals = tf.cast(splits[1:] - splits[:-1], tf.float32)
    else:
        terms = weights if mean else tf.square(weights)
        totals = tf.math.unsorted_segment_sum(terms, bag_of_key(request), tf.size(splits) - 1)
    empty = tf.equal(totals, 0)
    totals = tf.where(empty, 1.0, totals)
    return tf.where(empty, 0.0, 1 / (totals if mean else tf.sqrt(totals)))


def combine(sums: tf.Tensor, request: Request) -> tf.Tensor:
    """Applies the combiner to the bags' weighted sums. It is also its own gradient."""
    return sums if request.combiner == "sum" else sums * bag_factors(request)[:, tf.newaxis]


def pool(rows: tf.Tensor, request: Request) -> tf.Tensor:
    """From a vector for each key to the request's output."""
    if request.splits is None:
        return rows
    rows = rows if request.weights is None else rows * request.weights[:, tf.newaxis]
    bags = tf.RaggedTensor.from_row_splits(rows, request.splits, validate=False)
    return combine(tf.reduce_sum(bags, 1), request)


def unpool(gradient: tf.Tensor, request: Request) -> tf.Tensor:
    """The gradient of `pool`."""
    if request.splits is None:
        return gradient
    gradient = combine(gradient, request)
    rows = tf.gather(gradient, tf.ragged.row_splits_to_segment_ids(request.splits))
    return rows if request.weights is None else rows * request.weights[:, tf.newaxis]


def weight_gradient(
    request: Request,
    vectors: tf.Tensor,
    output: tf.Tensor,
    gradient: tf.Tensor,
    factors: tf.Tensor | None,
) -> tf.Tensor:
    """Takes each key's vector, the bags' output and its gradient, and the factors in that output."""
    bags = bag_of_key(request)
    slopes = tf.reduce_sum(vectors * tf.gather(gradient, bags), axis=1)
    if factors is None:
        return slopes
    # A weight also counts in the total that its bag is divided by.
    factor = tf.gather(factors, bags)
    of_total = 1.0 if request.combiner == "mean" else request.weights * factor
    return factor * (slopes - of_total * tf.gather(tf.reduce_sum(output * gradient, axis=1), bags))
