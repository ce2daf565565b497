"""Finds the rows with the highest scores for some queries, a piece of a table at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.data.samples import ranges
from densedemo.kernels.shard import ShardRows
from densedemo.runtime import watchdog

# The scores of one block of rows. A CPU should keep them in its cache, and a GPU needs more to be busy.
_SCORES_ON_A_CPU, _SCORES_ON_A_GPU = 1 << 22, 1 << 25
_GROUP = 256  # So many of a query's scores are first examined by their maximum alone.
MATCH = np.dtype([("query", "i4"), ("score", "f4"), ("key", "i8")])


class Search(NamedTuple):
    """What is asked of each owner.

    Attributes:
        seen_keys, seen_by: the keys to leave out, and the query that each is for.
        cosine: whether to scale the rows to a length of 1. The queries have it already.
    """

    queries: Array
    k: int
    seen_keys: Array
    seen_by: Array
    cosine: bool


def best_rows(pieces: Iterable[ShardRows], search: Search) -> Array:
    """Returns each query's best rows among these, as `best_matches` does.

    A query's k-th best score so far is a floor. Soon few groups of scores reach it, and only those leave the
    device, so a block costs little more than its product.
    """
    count, k = len(search.queries), search.k
    scores_at_once = _SCORES_ON_A_GPU if tf.config.get_visible_devices("GPU") else _SCORES_ON_A_CPU
    queries, is_seen = tf.constant(search.queries), _seen_test(search)
    floor = np.zeros(count, MATCH)
    floor["score"], floor["key"] = -np.inf, np.iinfo(np.int64).max
    found, unsorted = [np.zeros(0, MATCH)], 0
    for keys, rows in _blocks(pieces, max(scores_at_once // count // _GROUP, 1) * _GROUP):
        matches = _above(floor, queries, keys, unit_rows(rows) if search.cosine else rows)
        found.append(matches[~is_seen(matches)])
        unsorted += len(found[-1])
        if unsorted >= count * k // 2:
            found, unsorted = [best_matches(found, k)], 0
            kth = found[0][_places(found[0]) == k - 1]
            floor[kth["query"]] = kth
    return best_matches(found, k)


def unit_rows(rows: Array) -> Array:
    """Returns the rows at a length of 1. A row of zeros stays one."""
    return rows * (1 / np.sqrt(np.einsum("ij,ij->i", rows, rows) + 1e-12))[:, np.newaxis]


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


def _blocks(pieces: Iterable[ShardRows], largest: int) -> Iterator[tuple[Array, Array]]:
    """Yields keys with their rows. The first blocks are small, because no floor holds their scores back."""
    size = _GROUP
    for keys, (values, *_), _ in pieces:
        start = 0
        while start < len(keys):
            yield keys[start : start + size], values[start : start + size]
            start, size = start + size, min(2 * size, largest)
        watchdog.progressed()


def _above(floor: Array, queries: Tensor, keys: Array, rows: Array) -> Array:
    """Returns the matches of a block that beat their query's floor."""
    whole_groups = np.pad(rows, [(0, -len(rows) % _GROUP), (0, 0)]) if len(rows) % _GROUP else rows
    groups = tf.reshape(tf.matmul(queries, whole_groups, transpose_b=True), [-1, _GROUP])
    highest = tf.reduce_max(groups, 1).numpy().reshape(len(floor), -1)
    reached = np.flatnonzero(highest >= floor["score"][:, np.newaxis])
    scores, (askers, numbers) = (
        tf.gather(groups, reached).numpy(),
        np.divmod(reached, highest.shape[1]),
    )
    passed = np.flatnonzero(scores >= floor["score"][askers, np.newaxis])
    places = numbers[passed // _GROUP] * _GROUP + passed % _GROUP
    passed, places = passed[places < len(keys)], places[places < len(keys)]
    matches = np.empty(len(passed), MATCH)
    matches["query"], matches["key"] = askers[passed // _GROUP], keys[places]
    matches["score"] = scores.ravel()[passed]
    beaten = floor[matches["query"]]
    return matches[(matches["score"] > beaten["score"]) | (matches["key"] <= beaten["key"])]


def _seen_test(search: Search) -> Callable[[Array], Array]:
    """Returns a function that tells which matches are to be left out."""
    count = len(search.queries)
    keys, numbers = np.unique(search.seen_keys, return_inverse=True)
    pairs = np.sort(numbers * count + search.seen_by)

    def is_seen(matches: Array) -> Array:
        if not len(keys):
            return np.zeros(len(matches), bool)
        places = np.searchsorted(keys[:-1], matches["key"])
        codes = places * count + matches["query"]
        return (keys[places] == matches["key"]) & (
            pairs[np.searchsorted(pairs[:-1], codes)] == codes
        )

    return is_seen
