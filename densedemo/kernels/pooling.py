"""Pools the vectors of bags, and gives the gradients of that, in stock TensorFlow ops."""

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm import int64_ops
from densedemo.kernels.requests import AnyRequest, Request
from densedemo.kernels.tables import TableT


def unpack(request: AnyRequest[TableT], gradient: Tensor) -> list[tuple[Request[TableT], Tensor]]:
    """Returns a request for each feature, with its columns of the output's gradient."""
    if isinstance(request, Request):
        return [(request, gradient)]
    bags, sizes = tf.shape(gradient)[0], request.bag_sizes
    keys = int64_ops.split(tf.reshape(request.keys, [-1]), bags * list(sizes), len(sizes))
    columns = tf.split(gradient, [table.width for table in request.tables], axis=1)
    return [
        (Request(table, own, even_splits(bags, size), None, request.combiner, size), part)
        for table, own, size, part in zip(request.tables, keys, sizes, columns, strict=True)
    ]


def even_splits(bags: Tensor, size: Tensor | int) -> Tensor:
    """Returns the splits of so many bags of one size."""
    return tf.cast(tf.range(bags + 1) * size, tf.int64)


def bag_of_key(request: Request) -> Tensor:
    """Returns the number of each key's bag."""
    numbers = tf.range(tf.cast(tf.size(request.keys), tf.int64))
    return tf.searchsorted(request.splits, numbers, side="right", out_type=tf.int64) - 1


def bag_factors(request: Request) -> Tensor:
    """Returns what "mean" or "sqrtn" multiplies each bag's sum by, or 0 if its weights add up to 0."""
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


def combine(sums: Tensor, request: Request) -> Tensor:
    """Applies the combiner to the bags' weighted sums. It is also its own gradient."""
    return sums if request.combiner == "sum" else sums * bag_factors(request)[:, tf.newaxis]


def weighted(rows: Tensor, request: Request) -> Tensor:
    """Multiplies each key's row by its weight, if the request has weights."""
    return rows if request.weights is None else rows * request.weights[:, tf.newaxis]


def pool(rows: Tensor, request: Request) -> Tensor:
    """Returns the request's output, given a vector for each key."""
    if request.splits is None:
        return rows
    bags = tf.RaggedTensor.from_row_splits(weighted(rows, request), request.splits, validate=False)
    return combine(tf.reduce_sum(bags, 1), request)


def unpool(gradient: Tensor, request: Request) -> Tensor:
    """Returns a gradient for each key, given the output's. It is the gradient of `pool`."""
    if request.splits is None:
        return gradient
    gradient = combine(gradient, request)
    rows = tf.gather(gradient, tf.ragged.row_splits_to_segment_ids(request.splits))
    return weighted(rows, request)


def weight_gradient(
    request: Request,
    vectors: Tensor,
    output: Tensor,
    gradient: Tensor,
    factors: Tensor | None,
) -> Tensor:
    """Returns the gradient of a request's weights.

    It takes each key's vector, the bags' output and its gradient, and the combiner's factors, if any.
    """
    bags = bag_of_key(request)
    slopes = tf.reduce_sum(vectors * tf.gather(gradient, bags), axis=1)
    if factors is None:
        return slopes
    # A weight also counts in the total that its bag is divided by.
    factor = tf.gather(factors, bags)
    of_total = 1.0 if request.combiner == "mean" else request.weights * factor
    return factor * (slopes - of_total * tf.gather(tf.reduce_sum(output * gradient, axis=1), bags))
