"""Finds the rows with the highest scores for some queries, a piece of a table at a time."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.data.samples import ranges, slices
from densedemo.kernels.shard import ShardRows
from densedemo.runtime import watchdog

# The scores of one block of rows. A CPU should keep them in its cache, and a GPU needs more to be busy.
_SCORES_ON_A_CPU, _SCORES_ON_A_GPU = 1 << 20, 1 << 25
MATCH = np.dtype([("query", "i4"), ("score", "f4"), ("key", "i8")])


class Search(NamedTuple):
    """What is asked of each owner.

    Attributes:
        seen_keys, seen_by: the keys to leave out, in ascending order, and the query that each is for.
        cosine: whether to scale the rows to a length of 1. The queries have it already.
    """

    queries: Array
    k: int
    seen_keys: Array
    seen_by: Array
    cosine: bool


def best_rows(pieces: Iterable[ShardRows], search: Search) -> Array:
    """Returns each query's best rows among these, as `best_matches` does.

    A query's k-th best score so far is a floor. Soon few blocks have a score that reaches it, and a block
    then costs little more than its product.
    """
    count, k = len(search.queries), search.k
    scores_at_once = _SCORES_ON_A_GPU if tf.config.get_visible_devices("GPU") else _SCORES_ON_A_CPU
    queries, cosine = tf.constant(search.queries), tf.constant(search.cosine)
    floor = np.zeros(count, MATCH)
    floor["score"], floor["key"] = np.finfo(np.float32).min, np.iinfo(np.int64).max
    found, unsorted = [np.zeros(0, MATCH)], 0
    for keys, (values, *_), _ in pieces:
        for rows in slices(0, len(keys), max(scores_at_once // count, 1)):
            lowest = np.ascontiguousarray(floor["score"])
            reached, scores = _promising(queries, values[rows], lowest, cosine)
            found.append(_above(floor, reached.numpy(), scores.numpy(), keys[rows], search))
            unsorted += len(found[-1])
            if unsorted >= count * k:
                found, unsorted = [best_matches(found, k)], 0
                kth = found[0][_places(found[0]) == k - 1]
                floor[kth["query"]] = kth
        watchdog.progressed()
    return best_matches(found, k)


def best_matches(parts: Iterable[Array], k: int) -> Array:
    """Returns each query's `k` best matches, by query and then from the best on. The lower key wins a tie."""
    matches = np.concatenate(list(parts))
    # These integers are in the order of the queries, and then in the opposite one to the scores'.
    bits = (np.float32(0) - matches["score"]).view(np.int32).astype(np.int64)
    ranks = (matches["query"].astype(np.int64) << 32) + np.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    order = np.argsort(ranks)
    is_tied = np.diff(ranks[order]) == 0
    tied = np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))
    order[tied] = order[tied][np.lexsort((matches["key"][order[tied]], ranks[order[tied]]))]
    matches = matches[order]
    return matches[_places(matches) < k]


def as_matrices(matches: Array, queries: int, k: int) -> tuple[Array, Array]:
    """Returns the keys and the scores of `best_matches`. An empty place has the score minus infinity."""
    keys, scores = np.zeros((queries, k), np.int64), np.full((queries, k), -np.inf, np.float32)
    places = matches["query"], _places(matches)
    keys[places], scores[places] = matches["key"], matches["score"]
    return keys, scores


def _places(matches: Array) -> Array:
    """Returns each match's place among those of its query."""
    counts = np.bincount(matches["query"])
    return ranges(np.zeros_like(counts), counts)


@tf.function(
    input_signature=[
        *[tf.TensorSpec([None, None])] * 2,
        tf.TensorSpec([None]),
        tf.TensorSpec([], tf.bool),
    ],
    autograph=False,
)
def _promising(
    queries: Tensor, rows: Tensor, floor: Tensor, cosine: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the queries for which some row reaches the floor, and all scores of those."""
    squares = tf.reduce_sum(tf.square(rows), axis=1, keepdims=True)
    scaled = rows * tf.where(cosine, tf.math.rsqrt(squares + 1e-12), 1.0)
    scores = tf.matmul(queries, scaled, transpose_b=True)
    reached = tf.where(tf.reduce_max(scores, axis=1) >= floor)[:, 0]
    return reached, tf.gather(scores, reached)


def _above(floor: Array, queries: Array, scores: Array, keys: Array, search: Search) -> Array:
    """Returns the matches of a block that are unseen, and beat their query's floor."""
    first, end = (np.searchsorted(search.seen_keys, keys, side) for side in ("left", "right"))
    seen_by = search.seen_by[ranges(first, end - first)]
    is_here = np.isin(seen_by, queries)
    columns = np.repeat(np.arange(len(keys)), end - first)
    scores[np.searchsorted(queries, seen_by[is_here]), columns[is_here]] = -np.inf
    lowest = floor["score"][queries]
    passes = scores >= lowest[:, np.newaxis]
    if np.count_nonzero(passes) > 2 * search.k * len(queries):
        lowest = np.maximum(lowest, np.partition(scores, -search.k)[:, -search.k])
        passes = scores >= lowest[:, np.newaxis]
    rows, columns = np.divmod(np.flatnonzero(passes), len(keys))
    matches = np.empty(len(rows), MATCH)
    matches["query"], matches["key"] = queries[rows], keys[columns]
    matches["score"] = scores[rows, columns]
    beaten = floor[matches["query"]]
    return matches[(matches["score"] > beaten["score"]) | (matches["key"] < beaten["key"])]
